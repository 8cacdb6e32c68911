"""A text that is longer than the context is read in overlapping windows of whole words."""

from collections.abc import Sequence
from typing import NamedTuple

_OVERLAP = 4  # A window shares one word in so many with the next.


class Window(NamedTuple):
    """It reads the words from `start` up to `stop`, and answers for those from `first` up to `last`."""

    start: int
    stop: int
    first: int
    last: int


def windows(counts: Sequence[int], room: int) -> list[Window]:
    """`counts` are each word's tokens. A window takes as many words as fit in `room` tokens, and at least one.

    The middle of an overlap parts two windows' answers, so that each word is answered with context on both sides.
    """
    found, start, first = [], 0, 0
    while first < len(counts):
        # Where the overlap would leave no room for a new word, it gives way.
        while start < first and sum(counts[start : first + 1]) > room:
            start += 1
        stop, used = start + 1, counts[start]
        while stop < len(counts) and used + counts[stop] <= room:
            stop, used = stop + 1, used + counts[stop]
        overlap = 0 if stop == len(counts) else (stop - start) // _OVERLAP
        found.append(Window(start, stop, first, last := max(first + 1, stop - overlap // 2)))
        start, first = stop - overlap, last
    return found
