"""Finds the model's row behind each row of a converted file, by its content.

Converters rename, permute, split and stack rows, and seldom change one. Codes belong to rows, and so can follow.
"""

import functools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from parelm.core.lazy_tensor import in_memory, row_chunks
from parelm.formats.gguf_file import Entry
from parelm.models.weights import Weight

HALF_TYPES = {"F16": torch.float16, "BF16": torch.bfloat16}
_CHUNK_WEIGHTS = 1 << 20
_TUNED_COSINES = 0.8, 1 - 1e-5  # Rounding to bf16 alone stays above the second.

Hashes = NDArray[np.int64]  # One for each row. A row of zeros has 0.
Indices = NDArray[np.intp]


class Origin(NamedTuple):
    """The `places` of a file's tensor hold these `rows` of a weight. Rows are counted through all experts."""

    weight: str
    rows: Indices
    places: Indices


def match_rows(entries: Sequence[Entry], weights: Sequence[Weight]) -> dict[str, list[Origin]]:
    """For the 16-bit `entries` whose rows are all found, apart from any padding of zeros."""
    found: dict[str, list[Origin]] = {}
    for kind, width in {(entry.type, entry.shape[-1]) for entry in entries}:
        index = _Index([weight for weight in weights if weight.inputs == width], HALF_TYPES[kind])
        for entry in sorted(entries, key=_depth):
            if (entry.type, entry.shape[-1]) == (kind, width):
                found[entry.name] = index.origins(_hashes(entry.data().reshape(entry.rows, -1)))
    return {entry.name: found[entry.name] for entry in entries if found[entry.name]}


def find_tuned(entries: Sequence[Entry], weights: Sequence[Weight]) -> str | None:
    """One of these unmatched `weights` that is near an unmatched entry, as after fine-tuning.

    A converter either leaves a row's direction, if it scales the row, or leaves little of it.
    """
    for weight in weights:
        rows = [entry.floats(slice(1)) for entry in entries if entry.shape == tuple(weight.parameter.shape)]
        if rows and weight.parameter.ndim == 2 and not weight.transposed:
            theirs = functional.normalize(torch.from_numpy(np.concatenate(rows)).double())
            ours = functional.normalize(in_memory(weight.matrix).detach().cpu().double())
            cosines = (ours @ theirs.T).amax(0)
            if ((cosines > _TUNED_COSINES[0]) & (cosines < _TUNED_COSINES[1])).any():
                return weight.name
    return None


def _depth(entry: Entry) -> float:
    """Equal matrices, as in a model with repeated blocks, pair off in this order and the model's."""
    if in_block := re.match(r"blk\.(\d+)\.", entry.name):
        return int(in_block[1])
    return math.inf if entry.name.startswith("output") else -1


class _Index:
    """The rows of some weights of one width, as a file would hold them in `dtype`."""

    def __init__(self, weights: Sequence[Weight], dtype: torch.dtype) -> None:
        self._names = [weight.name for weight in weights]
        self._hashes = [_weight_hashes(weight, dtype) for weight in weights]
        self._unused = [np.ones(len(hashes), bool) for hashes in self._hashes]
        every = np.concatenate([np.empty(0, np.int64), *self._hashes])
        order = every.argsort(kind="stable")
        self._sorted = every[order]
        self._owners = np.repeat(range(len(weights)), list(map(len, self._hashes)))[order]

    def origins(self, hashes: Hashes) -> list[Origin]:
        """Each comes from the weight that explains most of the rows that are left, and then has been used least."""
        left, found = np.arange(len(hashes)), []
        while len(telling := np.flatnonzero(hashes[left])):
            wanted = hashes[left[telling[0]]]
            holding = slice(self._sorted.searchsorted(wanted), self._sorted.searchsorted(wanted, "right"))
            pairs = {
                owner: _paired(hashes[left], self._hashes[owner])
                for owner in np.unique(self._owners[holding])
            }
            if not pairs:
                return []
            worth = {
                owner: (len(rows), self._unused[owner][rows].sum()) for owner, (_, rows) in pairs.items()
            }
            best = max(worth, key=worth.__getitem__)
            places, rows = pairs[best]
            self._unused[best][rows] = False
            found.append(Origin(self._names[best], rows, left[places]))
            left = np.delete(left, places)
        return found


def _paired(wanted: Hashes, offered: Hashes) -> tuple[Indices, Indices]:
    """Indices into both at which they are equal. Of several equal rows, the nth pairs with the nth."""
    ours, theirs = wanted.argsort(kind="stable"), offered.argsort(kind="stable")
    wanted, offered = wanted[ours], offered[theirs]
    places = offered.searchsorted(wanted) + np.arange(len(wanted)) - wanted.searchsorted(wanted)
    is_found = places < offered.searchsorted(wanted, "right")
    return ours[is_found], theirs[places[is_found]]


def _weight_hashes(weight: Weight, dtype: torch.dtype) -> Hashes:
    values = in_memory(weight.matrix) if weight.transposed else weight.parameter.detach()
    chunks = (
        chunk.to("cpu", dtype).reshape(-1, weight.inputs) for _, chunk in row_chunks(values, _CHUNK_WEIGHTS)
    )
    return np.concatenate([_hashes(chunk.contiguous().view(torch.uint8).numpy()) for chunk in chunks])


def _hashes(rows: NDArray[np.uint8]) -> Hashes:
    """A sum of each row's words times random odd numbers, which overflows."""
    words = rows.view(np.int32)
    return np.einsum("ij,j->i", words, _multipliers(words.shape[1]), dtype=np.int64)


@functools.cache
def _multipliers(count: int) -> Hashes:
    return np.random.default_rng(0).integers(-(1 << 63), 1 << 63, count) | 1
