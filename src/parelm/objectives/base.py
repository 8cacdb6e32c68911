"""An objective maps a model, a batch and carried state to named sums, which the loop divides by counts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

import torch
from pydantic import BeforeValidator, SerializeAsAny
from torch import Tensor

from parelm.core.clock import Clock
from parelm.core.registry import PartConfig, Registry
from parelm.data.batch import Batch, TaskName
from parelm.data.stores.examples import Store
from parelm.data.task_spec import task_specs
from parelm.data.tokenizers.base import Tokenizer
from parelm.models.base import LanguageModel, Output
from parelm.models.io.folder import Bundle
from parelm.optim.groups import ParameterGroup


class Term(NamedTuple):
    """A sum over one batch. It is divided by the whole step's count, so how the step is split is moot."""

    total: Tensor
    per: str = "tokens"  # A key of `Objective.counts`. A term that is only logged may name another term.
    weight: float = 1.0  # Its share in the loss. A term of weight 0 is only logged.


@dataclass(frozen=True)
class Result:
    terms: dict[str, Term]
    output: Output  # Its state is carried into the next batch, if that continues this one.


@dataclass(frozen=True)
class ObjectiveSetting:
    """What an objective may use as it is built."""

    clock: Clock
    device: torch.device
    tokenizer: Tokenizer
    train: Store
    context: int
    load_model: Callable[[str], Bundle]  # Opens one of the config's `models()`.
    work_folder: Path  # For files worth keeping between resumes and stages.
    task: TaskName = "causal"  # The model's.


class Objective(ABC):
    untaught: ClassVar[tuple[str, ...]] = ()  # The terms whose place a teacher cannot take.

    @abstractmethod
    def __call__(self, model: LanguageModel, batch: Batch, state: Any) -> Result: ...

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        """The divisors of the terms, known before the forward pass."""
        return {"tokens": batch.scored_tokens}

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        return {}

    def metrics(self) -> dict[str, float]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        pass


class ObjectiveConfig(PartConfig):
    tasks: ClassVar[tuple[TaskName, ...]] = ()  # Of the models that it can train. With none, any.

    def build(self, setting: ObjectiveSetting) -> Objective:
        raise NotImplementedError

    def works_in_episodes(self) -> bool:
        """Whether it can work under meta-learning, whose batches come from each task's own store."""
        return True

    def needs_labels(self) -> bool:
        """Whether a task's examples must have them."""
        return True

    def uses_unlabeled(self) -> bool:
        """Whether it also learns from `data.unlabeled`."""
        return False

    def rehearse(self, tokenizer: Tokenizer, train: Store) -> None:
        """Before any training: raise UserError if the objective cannot work on this text."""

    def check_models(self, model: LanguageModel, others: Mapping[str, LanguageModel]) -> None:
        """Before any training: raise UserError if the model does not fit those that `models` names."""

    def models(self) -> list[str]:
        """Other models that it reads. They must share the run's tokenizer."""
        return []


class PlainObjectiveConfig(ObjectiveConfig):
    """Trains the tasks that name it as their `objective`."""

    @property
    def tasks(self) -> tuple[TaskName, ...]:  # type: ignore[override]
        return tuple(name for name, spec in task_specs().items() if spec.objective == self.kind)


OBJECTIVES = Registry("objective", ObjectiveConfig, package="parelm.objectives", group="parelm.objectives")
AnyObjective = Annotated[SerializeAsAny[ObjectiveConfig], BeforeValidator(OBJECTIVES.parse)]
