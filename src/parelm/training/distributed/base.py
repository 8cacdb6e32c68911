"""How several processes share the steps of a stage. `batch_size` is always that of all of them together."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from parelm.core.clock import Clock
from parelm.core.config import Count, KindConfig
from parelm.core.group import ALONE, Group
from parelm.data.batch import Batch
from parelm.models.base import LanguageModel

T = TypeVar("T")


class ParallelConfig(KindConfig):
    kind: Literal["ddp", "fsdp", "hogwild"] = "ddp"
    """DDP, FSDP2 or lock-free Hogwild."""
    processes: Count = 1
    """How many to start on this machine. `--processes` sets it. Under torchrun, torchrun's count is used."""
    backend: Literal["auto", "gloo", "nccl"] = "auto"
    """`auto` is NCCL on CUDA, and otherwise gloo."""


class Parallel:
    """The loop's hooks, as one process alone has them."""

    loss_scale = 1  # Undoes the averaging of gradients, as each process divides by the count of all.
    meets_in_each_pass = False  # Whether every forward pass needs all processes.
    shares_optimizers = True  # Whether all processes hold one optimizer state.

    def __init__(self, model: LanguageModel, group: Group = ALONE) -> None:
        self.model = model
        self.group = group

    def connect(self, parameters: Sequence[nn.Parameter], decisions: Any = None) -> None:
        """`parameters` are all that are trained, the model's or not. `decisions` is the methods' state."""

    def own(self, batch: Batch) -> Batch:
        return batch if self.group.size == 1 else batch.part(self.group.rank, self.group.size)

    def counted(self, batch: Batch) -> Batch:
        """The rows that a loss is a mean over."""
        return batch

    def differentiate(
        self, forward: Callable[[], Tensor], backward: Callable[[Tensor], None], last: bool
    ) -> None:
        """For each of a step's batches. After the `last`, the gradients are those of the whole step."""
        backward(forward())

    def reconcile(self) -> None:
        """After a step's last batch: agree on whatever `differentiate` has not."""

    def totals(self, sums: dict[str, Tensor]) -> dict[str, Tensor]:
        return sums

    def seconds(self, measured: float, clock: Clock) -> float:
        """What the clock is to count for a step. Schedules follow it, so all processes must agree."""
        return self.group.highest(measured)[0] if clock.time_limit is not None else measured

    def anywhere(self, clock: Clock, *wishes: bool) -> list[bool]:
        """Whether any process wishes each thing, such as to stop."""
        return [bool(highest) for highest in self.group.highest(*wishes)]

    def evaluated(self, work: Callable[[Group], T]) -> T:
        """`work` runs the model, and may divide its text among the group that it is given."""
        with torch.no_grad():
            return work(self.group)

    def finished(self) -> LanguageModel:
        """An ordinary model, at least on rank zero."""
        return self.model


class Whole(nn.Module):
    """DDP and FSDP act around one call of a module, and an objective uses a model in several."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()
