"""The processes that share a run, and the small messages between them. One process alone is a group too."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from parelm.core.errors import RunError, UserError, relayed

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Group:
    """Every process must call the same methods in the same order."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    channel: Any = None  # A gloo group, whatever carries the gradients.

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def wait(self) -> None:
        if self.size > 1:
            dist.barrier(self.channel)

    def gather(self, value: T) -> list[T]:
        found = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(found, value, self.channel)
        return found

    def highest(self, *values: float) -> list[float]:
        if self.size == 1:
            return list(values)
        shared = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(shared, dist.ReduceOp.MAX, self.channel)
        return shared.tolist()

    def concatenated(self, tensor: Tensor) -> Tensor:
        """Every process's rows, in order of rank."""
        if self.size == 1:
            return tensor
        counts = self.gather(len(tensor))
        padded = tensor.new_zeros(max(counts), *tensor.shape[1:])
        padded[: len(tensor)] = tensor
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    def everywhere(self, work: Callable[[], T]) -> list[T]:
        """Each process's result. If the work fails in any it fails in all, so that none is left waiting."""
        if self.size == 1:
            return [work()]
        try:
            result = work()
        except Exception as error:
            known = isinstance(error, UserError | RunError)
            self.gather((type(error), str(error)) if known else (RunError, repr(error)))
            relayed(error)
            raise
        outcomes = self.gather((None, result))
        for rank, (failure, message) in enumerate(outcomes):
            if failure is not None:
                raise relayed(failure(f"In process {rank}: {message}"))
        return [result for _, result in outcomes]

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Rank zero does the work, and all get its result."""
        results: list[Any] = self.everywhere(work if self.is_rank_zero else lambda: None)
        return results[0]

    def rank_zero_first(self, work: Callable[[], T]) -> T:
        """For work that fills a cache on disk, which the others then only read."""
        own: list[T] = []
        self.on_rank_zero(lambda: own.append(work()))
        return own[0] if own else work()

    def divided(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """The processes take the items in turns, and all get every result, in order."""
        own = [work(item) for index, item in enumerate(items) if index % self.size == self.rank]
        parts = self.gather(own)
        return [parts[index % self.size][index // self.size] for index in range(sum(map(len, parts)))]


ALONE = Group()
