"""Streams yield batches. A batch depends only on the seed and the position, so resuming is exact."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from parelm.core.errors import UserError

IGNORED = -100  # A target that adds nothing to any loss or count.

Sampling = Literal["windows", "random", "contiguous"]


@dataclass(frozen=True)
class Batch:
    inputs: Tensor  # [rows, length]
    targets: Tensor  # [rows, length]: the token after each input, or IGNORED.
    starts: Tensor | None = None  # [rows]: where in the corpus each row's inputs begin.
    continues: bool = False  # Whether each row goes on from the same row of the batch before.

    @property
    def scored_tokens(self) -> Tensor:
        return (self.targets != IGNORED).sum()

    def to(self, device: torch.device) -> "Batch":
        return replace(self, inputs=self.inputs.to(device), targets=self.targets.to(device))


class Opening(NamedTuple):
    """A share of the windows begin with `token` in place of their first, as a prompt does."""

    token: int = 0
    share: float = 0.0


class Stream(ABC):
    def __init__(self, ids: NDArray[np.integer], context: int, rows: int, seed: int) -> None:
        if len(ids) <= context:
            raise UserError(
                f"The training text has {len(ids)} tokens, too few for one window of {context}. "
                "Give more text, or set a smaller context."
            )
        self.opening = Opening()
        self._ids = ids
        self._context = context
        self._rows = rows
        self._seed = seed
        self._last_start = len(ids) - 1 - context
        self._windows = math.ceil((len(ids) - 1) / context)
        self._position = 0  # Batches handed out.

    @property
    def batches_per_epoch(self) -> float:
        return self._windows / self._rows

    def __next__(self) -> Batch:
        starts = self._starts()
        windows = torch.from_numpy(self._ids[starts[:, None] + np.arange(self._context + 1)].astype(np.int64))
        if not self._continues():
            opened = np.floor((self._position * self._rows + np.arange(self._rows + 1)) * self.opening.share)
            windows[torch.from_numpy(np.diff(opened) > 0), 0] = self.opening.token
        batch = Batch(windows[:, :-1], windows[:, 1:], torch.from_numpy(starts), self._continues())
        self._position += 1
        return batch

    @abstractmethod
    def _starts(self) -> NDArray[np.int64]: ...

    def _continues(self) -> bool:
        return False

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._position = state["position"]


class ShuffledWindows(Stream):
    """Each epoch tiles the corpus with windows, in a new order and, after the first, at a new offset."""

    _epoch = -1

    def _starts(self) -> NDArray[np.int64]:
        first = self._position * self._rows
        return np.array([self._start_of(row) for row in range(first, first + self._rows)], np.int64)

    def _start_of(self, row: int) -> int:
        epoch, index = divmod(row, self._windows)
        if epoch != self._epoch:
            generator = np.random.default_rng([self._seed, epoch])
            offset = generator.integers(self._context) - self._context // 2 if epoch else 0
            tiles = generator.permutation(self._windows) * self._context + offset
            self._epoch, self._tiles = epoch, tiles.clip(0, self._last_start)
        return int(self._tiles[index])


class RandomWindows(Stream):
    """Windows that start anywhere, drawn with replacement."""

    def _starts(self) -> NDArray[np.int64]:
        generator = np.random.default_rng([self._seed, self._position])
        return generator.integers(self._last_start + 1, size=self._rows)


class ContiguousRows(Stream):
    """Each row reads its own part of the corpus in order, so that a model can carry state along it."""

    def __init__(self, ids: NDArray[np.integer], context: int, rows: int, seed: int) -> None:
        super().__init__(ids, context, rows, seed)
        self._row_length = (len(ids) - 1) // rows
        self._batches = self._row_length // context
        if self._batches == 0:
            raise UserError(
                f"The training text has {len(ids)} tokens, too few for {rows} contiguous rows of {context}. "
                "Give more text, or set a smaller batch_size or context."
            )

    @property
    def batches_per_epoch(self) -> float:
        return self._batches

    def _starts(self) -> NDArray[np.int64]:
        offset = self._position % self._batches * self._context
        return np.arange(self._rows, dtype=np.int64) * self._row_length + offset

    def _continues(self) -> bool:
        return self._position % self._batches != 0


STREAMS: dict[Sampling, type[Stream]] = {
    "windows": ShuffledWindows,
    "random": RandomWindows,
    "contiguous": ContiguousRows,
}


def in_reading_order(ids: NDArray[np.integer], context: int) -> Iterator[Batch]:
    """One pass in a single row, with every token after the first as a target once."""
    for start in range(0, len(ids) - 1, context):
        window = torch.from_numpy(ids[None, start : start + context + 1].astype(np.int64))
        yield Batch(window[:, :-1], window[:, 1:], torch.tensor([start]), continues=start > 0)
