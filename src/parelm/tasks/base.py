"""What each task provides. Scoring, reports, export checks and the commands know a task only through this."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from torch import Tensor

from parelm.core.errors import UserError
from parelm.data.batch import asking_everywhere, probe_rows
from parelm.data.readers.options import ReadOptions
from parelm.data.task_spec import TaskSpec
from parelm.evaluation.task_scores import AnyScores
from parelm.inference.generate import Sampling
from parelm.models.native.electra import Electra
from parelm.runtimes.base import Runtime

if TYPE_CHECKING:
    from parelm.tasks.scorer import Scorer

OF_SAMPLING = frozenset({"temperature", "top_k", "top_p", "repetition_penalty"})
OF_SEARCH = frozenset({"beams", "length_penalty"})
HELD_OUT = ("valid", "test")
WITH_RECOVERY = ("before_recovery", *HELD_OUT)


class Quality(NamedTuple):
    """The one score by which a task's models are compared."""

    key: str
    name: str
    better: str
    is_share: bool = False  # If so, it also chooses the best model in validation, in place of the loss.


class Column(NamedTuple):
    """A score in a report's table."""

    key: str
    title: str
    style: str
    splits: tuple[str, ...] = HELD_OUT
    agreement_title: str | None = None  # Its title where the labels are the original model's.


class Sample(NamedTuple):
    prompt: str
    continuation: str


class Prediction:
    """Of one row, sentence or dialogue."""

    text: str  # In the input's format. All of them end to end make a file.

    def __init__(self, text: str, examples: Iterable[dict[str, Any]]) -> None:
        self.text = text
        self._examples = examples

    @cached_property
    def examples(self) -> list[dict[str, Any]]:
        """The same as values: one, or one for each predicate or passage. They are made when first asked for."""
        return list(self._examples)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Prediction) and (self.text, self.examples) == (other.text, other.examples)

    def __reduce__(self) -> tuple[Any, ...]:
        return Prediction, (self.text, self.examples)

    def __repr__(self) -> str:
        return f"Prediction(text={self.text!r}, examples={self.examples!r})"


class Task(TaskSpec, ABC):
    """The layers below see only its `TaskSpec`."""

    pipeline_tag: ClassVar[str | None] = None  # The hub's name for it.
    quality: ClassVar[Quality]
    columns: ClassVar[tuple[Column, ...]]
    decoding_options: ClassVar[frozenset[str]] = frozenset()  # Those of `Sampling` that it has a use for.
    # Of its log-probabilities, when an export's error is set against them.
    least_spread: ClassVar[float] = 1e-6

    @abstractmethod
    def score(self, scorer: "Scorer", runtime: Runtime, electra: Electra | None) -> AnyScores:
        """A discriminator in a file needs the `electra` model whose generator replaces tokens."""

    @abstractmethod
    def sample(self, runtime: Runtime, scorer: "Scorer", electra: Electra | None = None) -> Sample:
        """The model at work on the start of some held-out data, for a person to read."""

    def answer(self, runtime: Runtime, prompt: str, options: Sampling) -> Iterator[str]:
        """What the model makes of a prompt: a continuation, a target, a reply, labels or filled masks."""
        changed = set(options.model_dump(exclude_defaults=True)) - (
            set() if options.temperature else {"temperature"}
        )
        if useless := changed & ((OF_SAMPLING | OF_SEARCH) - self.decoding_options):
            raise UserError(f"This is {self.noun}, which has no use for {min(useless)}. Leave it out.")
        if self.name != "causal" and not prompt.strip():
            raise UserError(f"This is {self.noun}, which needs text to work on. Give --prompt.")
        return self._answer(runtime, prompt, options)

    @abstractmethod
    def _answer(self, runtime: Runtime, prompt: str, options: Sampling) -> Iterator[str]: ...

    def predict(
        self, runtime: Runtime, data: str, options: ReadOptions, prompt_name: str | None = None
    ) -> Iterator[Prediction]:
        raise UserError(
            f"This is {self.noun}, which has no labels to predict. Use `parelm generate`, or "
            "give it a head, as in: parelm train classify --model MODEL"
        )

    def probe(self, runtime: Runtime, ids: Sequence[int]) -> Tensor:
        """Logits by which an export is compared with its model. An encoder's are those of every position."""
        return runtime.predictions(asking_everywhere(self.name, *probe_rows(ids)))
