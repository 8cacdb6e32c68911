"""Chooses the records to hold out, such that equal texts never lie on both sides."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Mask = NDArray[np.bool_]
Numbers = NDArray[np.intp]
Sizes = NDArray[np.float64]

# Of the records, that one text and its copies may be. Whoever repeats so few texts wants each of them learned.
_MOST_SHARE = 1 / 8


class Spread(NamedTuple):
    """So many of all the records, evenly spaced; or all but those."""

    picked: int
    total: int
    rest: bool = False

    def holds(self, index: int) -> bool:
        return ((index + 1) * self.picked // self.total > index * self.picked // self.total) != self.rest


@dataclass(frozen=True)
class Selection:
    """The records or documents that have a 1 in `marks`; or all but those."""

    marks: bytes = field(repr=False)
    rest: bool = False

    def holds(self, index: int) -> bool:
        return index < len(self.marks) and self.marks[index] != self.rest

    @property
    def fingerprint(self) -> tuple[str, bool]:
        return hashlib.sha256(self.marks).hexdigest(), self.rest


def text_key(*texts: str) -> int:
    """Equal for texts that differ only in case or spacing, as they are to an uncased model."""
    return hash(tuple(" ".join(text.casefold().split()) for text in texts))


def _groups(keys: ArrayLike) -> Numbers:
    """Each record's group of equal keys. They are numbered as they first occur, so no hash's value matters."""
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    return firsts.argsort().argsort()[groups]


def _small_groups(sizes: Sizes, candidates: Numbers, wanted: int, most_share: float = _MOST_SHARE) -> Numbers:
    """A text that has more copies than all that is to be held out would drown the score. It goes only if it must."""
    least = sizes[candidates].min(initial=most_share * sizes.sum())
    return candidates[sizes[candidates] <= max(wanted, least)]


def from_the_end(keys: ArrayLike, wanted: int, lengths: ArrayLike | None = None) -> Mask:
    """The last distinct texts with all their copies: `wanted` records, or documents with that much of `lengths`."""
    groups = _groups(keys)
    sizes = np.bincount(groups, lengths).astype(float)
    most_share = _MOST_SHARE if lengths is None else 0.5  # A few long documents are no small data set.
    last_first = _small_groups(sizes, np.arange(len(sizes)), wanted, most_share)[::-1]
    count = int(sizes[last_first].cumsum().searchsorted(wanted)) + 1
    return np.isin(groups, last_first[: min(count, len(sizes) - 1)])


def from_all_over(keys: ArrayLike, wanted: int, classes: Sequence[Hashable] = ()) -> Mask:
    """Evenly spaced distinct texts with all their copies, about `wanted` records. Each class keeps a text to learn."""
    groups = _groups(keys)
    sizes = np.bincount(groups).astype(float)
    own: list[set[Hashable]] = [set() for _ in sizes] if classes else []
    for group, name in zip(groups.tolist(), classes, strict=False):
        own[group].add(name)
    texts_left = Counter(name for names in own for name in names)

    def can_go(group: int) -> bool:
        return not own or all(texts_left[name] > 1 for name in own[group])

    candidates = _small_groups(sizes, np.flatnonzero(list(map(can_go, range(len(sizes))))), wanted)
    if not len(candidates):
        return np.zeros(len(groups), bool)
    count = min(max(1, round(wanted / sizes[candidates].mean())), len(candidates), len(sizes) - 1)
    spread, chosen = Spread(count, len(candidates)), []
    for index, group in enumerate(candidates.tolist()):
        if spread.holds(index) and can_go(group):
            chosen.append(group)
            texts_left.subtract(own[group] if own else ())
    return np.isin(groups, chosen)
