"""Streams yield batches. A batch depends only on the seed and the position, so resuming is exact."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from parelm.core.background import mapped_ahead
from parelm.core.errors import UserError
from parelm.data.batch import Batch
from parelm.data.collate import Collator
from parelm.data.stores.examples import ExampleStore
from parelm.data.stores.id_files import Ids

Sampling = Literal["windows", "random", "contiguous"]

_BATCHES_SORTED_TOGETHER = 50
_FOR_MASKS = 1  # Keeps their random numbers apart from those that choose the text.


class Stream(ABC):
    workers = 0  # Threads that make batches ahead. Only those that were handed out count as read.
    _pins = False

    def __init__(self, rows: int, seed: int) -> None:
        self._rows = rows
        self._seed = seed
        self._position = 0
        self._coming: Iterator[Batch] | None = None

    @property
    @abstractmethod
    def batches_per_epoch(self) -> float: ...

    @abstractmethod
    def batch_at(self, position: int) -> Batch: ...

    def read_ahead(self, device: torch.device, workers: int = 0) -> None:
        """For CUDA there is always a thread, and its batches are pinned, so that copying them waits for nothing."""
        self._pins = device.type == "cuda"
        self.workers = max(workers, self._pins)

    def _ready_at(self, position: int) -> Batch:
        return self.batch_at(position).pinned() if self._pins else self.batch_at(position)

    def __next__(self) -> Batch:
        if self._coming is None:
            self._coming = mapped_ahead(self._ready_at, itertools.count(self._position), self.workers)
        self._position += 1
        return next(self._coming)

    def seek(self, position: int) -> None:
        self._position, self._coming = position, None

    def close(self) -> None:
        self._coming = None

    def _generator(self, position: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, position, _FOR_MASKS])

    def _epochs_and_places(self, position: int, size: int) -> Iterator[tuple[int, int]]:
        """A batch may hold the end of one epoch and the start of the next."""
        return (divmod(row, size) for row in range(position * self._rows, (position + 1) * self._rows))

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seek(state["position"])


class Opening(NamedTuple):
    """A share of the windows begin with `token` in place of their first, as a prompt does."""

    token: int = 0
    share: float = 0.0


class Windows(Stream):
    """Of running text. They are for next-token prediction, unless a `collator` masks them."""

    def __init__(self, ids: Ids, context: int, rows: int, seed: int) -> None:
        super().__init__(rows, seed)
        if len(ids) <= context:
            raise UserError(
                f"The training text has {len(ids)} tokens, too few for one window of {context}. "
                "Give more text, or set a smaller context."
            )
        self.opening = Opening()
        self.collator: Collator | None = None
        self._ids = ids
        self._context = context
        self._last_start = len(ids) - 1 - context
        self._windows = math.ceil((len(ids) - 1) / context)

    @property
    def batches_per_epoch(self) -> float:
        return self._windows / self._rows

    def batch_at(self, position: int) -> Batch:
        starts, continues = self._starts(position), self._continues(position)
        ids = self._ids[starts[:, None] + np.arange(self._context + 1)].astype(np.int64)
        if self.collator is not None:
            return self.collator.of_windows(list(ids[:, :-1]), self._generator(position))
        if not continues:
            opened = np.floor((position * self._rows + np.arange(self._rows + 1)) * self.opening.share)
            ids[np.diff(opened) > 0, 0] = self.opening.token
        windows = torch.from_numpy(ids)
        return Batch(windows[:, :-1], windows[:, 1:], torch.from_numpy(starts), continues)

    @abstractmethod
    def _starts(self, position: int) -> NDArray[np.int64]: ...

    def _continues(self, position: int) -> bool:
        return False


@functools.lru_cache(maxsize=2)
def _tiles(seed: int, epoch: int, windows: int, context: int) -> NDArray[np.int64]:
    generator = np.random.default_rng([seed, epoch])
    offset = generator.integers(context) - context // 2 if epoch else 0
    return generator.permutation(windows) * context + offset


class ShuffledWindows(Windows):
    """Each epoch tiles the corpus with windows, in a new order and, after the first, at a new offset."""

    def _starts(self, position: int) -> NDArray[np.int64]:
        starts = [
            _tiles(self._seed, epoch, self._windows, self._context)[place]
            for epoch, place in self._epochs_and_places(position, self._windows)
        ]
        return np.array(starts, np.int64).clip(0, self._last_start)


class RandomWindows(Windows):
    """Windows that start anywhere, drawn with replacement."""

    def _starts(self, position: int) -> NDArray[np.int64]:
        return np.random.default_rng([self._seed, position]).integers(self._last_start + 1, size=self._rows)


class OpenedWindows(ShuffledWindows):
    """Each has the begin token in place of its first, as all that such a model reads begins with it."""

    def __init__(self, ids: Ids, context: int, rows: int, seed: int, bos_id: int) -> None:
        super().__init__(ids, context, rows, seed)
        self.opening = Opening(bos_id, 1.0)

    def _starts(self, position: int) -> NDArray[np.int64]:
        starts = super()._starts(position)
        # One that would then have two moves on, and starts at the second.
        for _ in range(self._context):
            doubled = self._ids[starts + 1] == self.opening.token
            if not doubled.any():
                break
            starts = (starts + doubled) % (self._last_start + 1)
        return starts


class ContiguousRows(Windows):
    """Each row reads its own part of the corpus in order, so that a model can carry state along it."""

    def __init__(self, ids: Ids, context: int, rows: int, seed: int) -> None:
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

    def _starts(self, position: int) -> NDArray[np.int64]:
        offset = position % self._batches * self._context
        return np.arange(self._rows, dtype=np.int64) * self._row_length + offset

    def _continues(self, position: int) -> bool:
        return position % self._batches != 0


STREAMS: dict[Sampling, type[Windows]] = {
    "windows": ShuffledWindows,
    "random": RandomWindows,
    "contiguous": ContiguousRows,
}


class Interleaved(Stream):
    """A share of the batches, evenly spaced, come from another stream. An epoch is one of the main stream."""

    def __init__(self, main: Stream, other: Stream, share: float) -> None:
        super().__init__(main._rows, main._seed)
        self._main, self._other, self._share = main, other, share

    @property
    def batches_per_epoch(self) -> float:
        return self._main.batches_per_epoch / (1 - self._share)

    def batch_at(self, position: int) -> Batch:
        before = math.floor(position * self._share)
        if math.floor((position + 1) * self._share) > before:
            return self._other.batch_at(before)
        return self._main.batch_at(position - before)


class TwoLengths(Interleaved):
    """Both streams read one text, with equally many tokens in a batch, so the batches of both count in an epoch."""

    @property
    def batches_per_epoch(self) -> float:
        return self._main.batches_per_epoch


class Unlabeled(Stream):
    """Another stream's batches, marked as having no labels."""

    def __init__(self, examples: Stream) -> None:
        super().__init__(examples._rows, examples._seed)
        self._examples = examples

    @property
    def batches_per_epoch(self) -> float:
        return self._examples.batches_per_epoch

    def batch_at(self, position: int) -> Batch:
        return replace(self._examples.batch_at(position), unlabeled=True)


class Examples(Stream):
    """Each once an epoch, in batches of like length so that little is padding. Or drawn `at_random`.

    Where padding costs nothing, `sorts` is false, and a batch is a fair sample.
    """

    def __init__(
        self,
        store: ExampleStore,
        collator: Collator,
        rows: int,
        seed: int,
        at_random: bool,
        sorts: bool = True,
    ) -> None:
        super().__init__(rows, seed)
        self._store, self._collator, self._at_random = store, collator, at_random
        self._sorts = sorts
        self._order = functools.lru_cache(maxsize=2)(self._order_of)

    @property
    def batches_per_epoch(self) -> float:
        return self._store.count / self._rows

    def batch_at(self, position: int) -> Batch:
        count, generator = self._store.count, self._generator(position)
        if self._at_random:
            return self._collator.of_examples(generator.integers(count, size=self._rows).tolist(), generator)
        numbers = [self._order(epoch)[place] for epoch, place in self._epochs_and_places(position, count)]
        return self._collator.of_examples(numbers, generator)

    def _order_of(self, epoch: int) -> NDArray[np.int64]:
        count, rows, generator = self._store.count, self._rows, np.random.default_rng([self._seed, epoch])
        order, lengths = generator.permutation(count), self._store.lengths
        if not self._sorts:
            return order
        first = -epoch * count % rows  # Those before it complete the last batch of the epoch before.
        whole = order[first : first + max(0, count - first) // rows * rows]
        for start in range(0, len(whole), _BATCHES_SORTED_TOGETHER * rows):
            pool = whole[start : start + _BATCHES_SORTED_TOGETHER * rows]
            pool[:] = pool[np.argsort(np.take(lengths, pool), kind="stable")]
        generator.shuffle(whole.reshape(-1, rows))
        return order


class SeparateDialogues(Stream):
    """The last of an episode's `batches` has dialogues of its own, as an earlier one's history could show its replies.

    So have the others, as long as there are enough to fill each.
    """

    def __init__(self, store: ExampleStore, collator: Collator, rows: int, seed: int, batches: int) -> None:
        super().__init__(rows, seed)
        self._collator, self._batches, self._count = collator, batches, store.count
        owners = store.named["dialogue"].ids[:]
        self._replies = np.split(
            np.argsort(owners, kind="stable"), np.unique(owners, return_counts=True)[1].cumsum()[:-1]
        )
        self._groups = min(batches, max(2, len(self._replies) // rows))
        if len(self._replies) < self._groups:
            raise UserError(
                f"An episode needs {self._groups} dialogues, and there are {len(self._replies)}. Give more."
            )

    @property
    def batches_per_epoch(self) -> float:
        return self._count / self._rows

    def batch_at(self, position: int) -> Batch:
        (episode, place), generator = divmod(position, self._batches), self._generator(position)
        group = self._groups - 1 if place == self._batches - 1 else place % (self._groups - 1)
        own = np.random.default_rng([self._seed, episode]).permutation(len(self._replies))[
            group :: self._groups
        ]
        numbers = [int(generator.choice(self._replies[dialogue])) for dialogue in np.resize(own, self._rows)]
        return self._collator.of_examples(numbers, generator)
