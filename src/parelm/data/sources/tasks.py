"""Data that comes as separate tasks, such as languages or domains: one to each file or subfolder."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from parelm.core.errors import UserError
from parelm.data.batch import Batch
from parelm.data.readers.documents import Piece
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.records import Record
from parelm.data.sources.archives import data_root
from parelm.data.sources.finding import files_by_split, list_files
from parelm.data.sources.naming import names_a_split
from parelm.data.sources.splits import Split, splits_from, train_on_validation_files, without_copies
from parelm.data.streams import Stream


def find_tasks(data: str, options: ReadOptions, hold_out: float) -> dict[str, dict[str, Split]]:
    """Each task's splits. A subfolder may name its own, and else the end of the task is held out."""
    root, places = data_root(data), dict[str, Path]()
    for file in list_files(data, options):
        place = root / file.relative_to(root).parts[0] if root.is_dir() else file
        name = place.name if place.is_dir() else place.name.partition(".")[0]
        if names_a_split(place, options):
            raise UserError(
                f"{place} is named as a split, and would be a task. Give each task a subfolder for its splits."
            )
        if places.setdefault(name, place) != place:
            raise UserError(f"{places[name]} and {place} would both be the task '{name}'. Rename one.")
    tasks = {}
    for name, place in places.items():
        files = files_by_split(str(place), options)
        train_on_validation_files(files, name)
        tasks[name] = splits_from(files, str(place), options, hold_out)
    return tasks


def support_and_query(splits: dict[str, Split], support: int | None) -> tuple[Split, Split]:
    """What a held-out task is adapted on, and what it is scored on: at least half, if it has no file for that."""
    train, query = splits["train"], splits.get("test", splits["valid"])
    if support is None:
        return train, query
    if train.is_running_text:
        raise UserError(
            "data.support counts examples, and this is running text. Drop it, or set data.layout=lines."
        )
    if query.files != train.files:
        return train.whole().parted(support)[0], query
    some, rest = train.whole().parted(min(support, sum(1 for _ in train.whole().records()) // 2))
    return some, rest if train.options.before_0_8 else without_copies(rest, some)


@dataclass(frozen=True)
class Pooled(Split):
    """One split of every task, in turn."""

    parts: tuple[Split, ...] = ()

    @classmethod
    def of(cls, parts: Sequence[Split]) -> "Pooled":
        return cls(tuple(file for part in parts for file in part.files), parts[0].options, parts=tuple(parts))

    def pieces(self) -> Iterator[Piece]:
        return itertools.chain.from_iterable(part.pieces() for part in self.parts)

    def records(self) -> Iterator[Record]:
        return itertools.chain.from_iterable(part.records() for part in self.parts)

    def first(self, characters: int) -> Split:
        return Pooled.of([part.first(characters // len(self.parts)) for part in self.parts])

    def fingerprint(self) -> str:
        return hashlib.sha256("".join(part.fingerprint() for part in self.parts).encode()).hexdigest()


class Episodes(Stream):
    """For each step, so many distinct tasks, and of each so many batches in a row."""

    def __init__(self, streams: dict[str, Stream], tasks: int, batches: int, seed: int) -> None:
        super().__init__(rows=1, seed=seed)
        self._streams, self._tasks, self._batches = streams, tasks, batches

    @property
    def batches_per_epoch(self) -> float:
        return sum(stream.batches_per_epoch for stream in self._streams.values())

    def batch_at(self, position: int) -> Batch:
        step, place = divmod(position, self._tasks * self._batches)
        drawn = np.random.default_rng([self._seed, step]).permutation(list(self._streams))
        name = str(drawn[place // self._batches])
        # By the step, so that one episode's batches are neighbors in the task's order, and within an epoch differ.
        batch = self._streams[name].batch_at(step * self._batches + place % self._batches)
        return replace(batch, task_name=name)
