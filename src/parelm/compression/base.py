"""A method changes a model during training through a few hooks. It never sees the trainer."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import torch
from pydantic import AfterValidator, BeforeValidator, SerializeAsAny
from torch import Tensor, nn

from parelm.core.clock import Clock, Deadline, Span
from parelm.core.config import OneOrMany
from parelm.core.registry import PartConfig, Registry
from parelm.data.batch import Batch
from parelm.formats.base import NumberFormat
from parelm.optim.groups import ParameterGroup


class Phase(IntEnum):
    """The order in which methods must come. Each would undo the work of a later one."""

    UPDATE = 0  # Moves weights freely.
    RESTRUCTURE = 1  # Changes layers and shapes.
    MASK = 2  # Sets weights to zero.
    QUANTIZE = 3  # Puts weights on a grid.


@dataclass(frozen=True)
class MethodSetting:
    """What a method may use besides the model."""

    clock: Clock
    # Held-out batches in reading order, for methods that search. Never the test split.
    validation_batches: Callable[[], Iterator[Batch]] | None = None
    # Random windows of training text that hold about so many tokens, the same on every call.
    calibration_batches: Callable[[int], Iterator[Batch]] | None = None
    # A folder in which `gptq` saves its progress, if it is all of its stage.
    checkpoints: Path | None = None
    # Rows of about so many ids, which a causal model writes itself.
    generate_rows: Callable[[int], Tensor] | None = None
    deadline: Deadline | None = None  # For a calibration, which drops batches to keep to it.
    # A labeled task's held-out examples, or an even sample of very many.
    validation_examples: Callable[[], Iterator[Batch]] | None = None


class Needs(NamedTuple):
    """The least that a method can do with, in bytes, so that a refusal is never a false alarm."""

    memory: int
    activations: int  # In memory too, unless they are large enough to be cached on disk.
    result: int  # On disk.
    before: int = 0  # In memory, for work that has ended when the rest begins.


class Method:
    """The hooks, in the order in which they run. Building a method attaches it to its model."""

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        """Parameters that need an optimizer of their own. The main optimizer leaves them out."""
        return {}

    def late_starters(self) -> dict[nn.Parameter, Span]:
        """Parameters of the main optimizer whose schedule, with its warm-up, should begin later."""
        return {}

    def observe(self, hidden: Tensor, targets: Tensor) -> None:
        """After each forward pass of a language model, with its detached hidden states."""

    @property
    def observes(self) -> bool:
        """If so, `observe` is shown the rows of all processes, so that they make one and the same update."""
        return type(self).observe is not Method.observe

    def penalty(self) -> Tensor | None:
        """Added to the loss, once a step."""
        return None

    def mask_gradients(self) -> None:
        """After the backward pass and before clipping."""

    def before_step(self) -> None:
        """Before the optimizer's step, in reverse order, so that it can undo `after_step`."""

    def after_step(self) -> None:
        """After the optimizer's step, which the clock has already counted."""

    def skip_step(self) -> None:
        """In place of the two hooks above, when a non-finite gradient cancels the update."""

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Surrounds validation."""
        yield

    @property
    def replaces_weights(self) -> bool:
        """Whether `evaluating` and `finalize` put other weights in place, such as an average."""
        return False

    def reimpose(self) -> None:
        """In validation, once an earlier method has replaced the weights: make those obey its constraint too."""

    def finalize(self) -> None:
        """Reach the goal at once if the schedule has not, leave ordinary modules, and record the result."""

    @property
    def settled(self) -> bool:
        """Whether the goal is reached. Until it is, no model counts as best and patience does not run."""
        return True

    def metrics(self) -> dict[str, float]:
        return {}

    def histograms(self) -> dict[str, Tensor]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Tensors and JSON values: all that resuming needs beyond the model's own state dict."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class MethodConfig(PartConfig):
    phase: ClassVar[Phase] = Phase.UPDATE
    needs_new_model: ClassVar[bool] = False
    acts_at_once: ClassVar[bool] = False  # If so, the model is compressed before the first step.
    # If so, and alone in a stage with no steps, it holds one block at a time.
    streams_blocks: ClassVar[bool] = False
    adds_adapters: ClassVar[bool] = False
    changes_weights: ClassVar[bool] = True  # If not, it can train adapters on a frozen base.
    reshapes_at_end: ClassVar[bool] = False  # If so, no method can follow it in its stage.

    def apply(self, model: nn.Module, setting: MethodSetting) -> None:
        """A one-shot method's work, which is done before any step."""

    def build(self, model: nn.Module, setting: MethodSetting) -> Method:
        """What it does during the steps. It is built after `apply`."""
        return Method()

    def needs(self, model: nn.Module, device: torch.device) -> Needs:
        """Of a method that `streams_blocks`."""
        raise NotImplementedError

    def works_sharded(self) -> bool:
        """Whether it can work under FSDP, where each parameter is a DTensor."""
        return False

    def works_in_episodes(self) -> bool:
        """Whether it can work under meta-learning, which has no ordinary forward pass to observe."""
        return True

    def expand(self) -> list["MethodConfig"]:
        """The methods that this entry stands for. A recipe holds those, and so no longer needs its file."""
        return [self]

    def for_trained_model(self) -> Self:
        """With the defaults that suit a model which has something to lose, for the keys that were left out."""
        return self

    def formats(self, model: nn.Module) -> Mapping[str, NumberFormat]:
        """The parameters that it quantizes."""
        return {}

    def timing(self, clock: Clock) -> tuple[int, int] | None:
        """The steps at which its schedule starts and ends, if it has one."""
        return None

    def rehearse(self, model: nn.Module) -> None:
        """Before any training, on a scratch model: raise UserError if the method cannot apply to it.

        A method that renames or reshapes parameters does so here too, for the sake of later checks.
        """


METHODS = Registry("method", MethodConfig, package="parelm.compression", group="parelm.compression")
AnyMethod = Annotated[SerializeAsAny[MethodConfig], BeforeValidator(METHODS.parse)]


def _expand(configs: list[MethodConfig]) -> list[MethodConfig]:
    return [part for config in configs for part in config.expand()]


MethodList = Annotated[list[AnyMethod], OneOrMany, AfterValidator(_expand)]
