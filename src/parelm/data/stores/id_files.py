"""A long array of ids, kept in numbered files and read through memory maps."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from parelm.core.errors import UserError


def id_type(vocab_size: int) -> np.dtype[Any]:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


def _path(folder: Path, name: str, number: int) -> Path:
    return folder / (f"{name}-{number:05d}.bin" if number else f"{name}.bin")


class IdWriter:
    """With `shard_bytes`, a new file is begun whenever one is that large."""

    def __init__(self, folder: Path, name: str, dtype: np.dtype[Any], shard_bytes: int | None = None) -> None:
        self._folder, self._name, self._dtype = folder, name, dtype
        self._most = None if shard_bytes is None else max(1, shard_bytes // dtype.itemsize)
        self.shards: list[int] = []  # The ids in each.
        self.digest = hashlib.sha256()

    def __len__(self) -> int:
        return sum(self.shards)

    def write(self, values: ArrayLike) -> None:
        ids = np.asarray(values, self._dtype)
        self.digest.update(ids.data)
        while len(ids):
            if not self.shards or self.shards[-1] == self._most:
                self.shards.append(0)
            room = len(ids) if self._most is None else min(len(ids), self._most - self.shards[-1])
            with _path(self._folder, self._name, len(self.shards) - 1).open("ab") as file:
                file.write(ids[:room].data)
            self.shards[-1] += room
            ids = ids[room:]


class ShardedIds:
    """Indexed like one array, by a slice or an array of positions."""

    def __init__(self, shards: list[NDArray[np.integer]]) -> None:
        self._shards = shards
        self._starts = np.cumsum([0, *map(len, shards)])
        self.dtype, self.itemsize = shards[0].dtype, shards[0].itemsize

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: slice | NDArray[np.integer]) -> NDArray[np.integer]:
        positions = np.arange(*index.indices(len(self))) if isinstance(index, slice) else index
        numbers = np.searchsorted(self._starts, positions, side="right") - 1
        found = np.empty(positions.shape, self.dtype)
        for number in np.unique(numbers):
            here = numbers == number
            found[here] = self._shards[number][positions[here] - self._starts[number]]
        return found


Ids = NDArray[np.integer] | ShardedIds


def remedy_for(folder: Path) -> str:
    return f"Delete {folder}, and tokenize the text again."


def open_ids(folder: Path, name: str, dtype: np.dtype[Any], shards: list[int]) -> Ids:
    arrays: list[NDArray[np.integer]] = []
    for number, count in enumerate(shards):
        path = _path(folder, name, number)
        if not path.is_file() or path.stat().st_size != count * dtype.itemsize:
            raise UserError(f"{path} is damaged. {remedy_for(folder)}")
        arrays.append(np.memmap(path, dtype, mode="r"))
    return arrays[0] if len(arrays) == 1 else ShardedIds(arrays)
