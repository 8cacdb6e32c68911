"""The likeliest valid tags, and the likeliest tree."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from parelm.data.labeled.bio import may_follow

Scores = NDArray[np.floating]


@functools.lru_cache(maxsize=8)
def _barriers(tags: tuple[str, ...]) -> Scores:
    """[1 + tags, tags]: minus infinity where a tag cannot follow the start, or another."""
    return np.where([[may_follow(before, tag) for tag in tags] for before in (None, *tags)], 0.0, -np.inf)


def best_tags(log_probs: Scores, tags: Sequence[str]) -> list[int]:
    """Viterbi's path through [words, tags], among those that are valid BIO."""
    barriers = _barriers(tuple(tags))
    best, pointers = log_probs[0] + barriers[0], []
    for word in log_probs[1:]:
        reached = best[:, None] + barriers[1:]
        pointers.append(reached.argmax(0))
        best = reached.max(0) + word
    path = [int(best.argmax())]
    for pointer in reversed(pointers):
        path.append(int(pointer[path[-1]]))
    return path[::-1]


def best_tree(scores: Scores) -> list[int]:
    """Each word's head, from the scores [words, 1 + words] of the root and the words. One word has the root.

    Chu, Liu and Edmonds' algorithm. The compiled packages for it have no wheels for new Pythons, and networkx's is
    too slow to validate with.
    """
    square = np.vstack([np.zeros(scores.shape[1]), scores]).astype(np.float64)
    # Dearer than any difference between two trees, so that the root is used no more than it must be.
    square[1:, 0] -= 1 + len(square) * np.ptp(square)
    contractions = []
    while True:
        np.fill_diagonal(square, -np.inf)
        heads = square.argmax(1)
        if (cycle := _cycle_in(heads)) is None:
            break
        rest = np.setdiff1d(np.arange(len(square)), cycle)
        entering = square[np.ix_(cycle, rest)] - square[cycle, heads[cycle]][:, None]
        leaving = square[np.ix_(rest, cycle)]
        contractions.append((heads, rest, cycle[entering.argmax(0)], cycle[leaving.argmax(1)]))
        square = np.block([[square[np.ix_(rest, rest)], leaving.max(1)[:, None]], [entering.max(0), 0]])
    for outer, rest, entered, left in reversed(contractions):
        outer[rest] = np.where(heads[:-1] == len(rest), left, rest[heads[:-1] % len(rest)])
        outer[entered[heads[-1]]] = rest[heads[-1]]
        heads = outer
    return heads[1:].tolist()


def _cycle_in(heads: NDArray[np.intp]) -> NDArray[np.intp] | None:
    listed, walked_from = heads.tolist(), {0: 0}
    for start in range(1, len(listed)):
        path, word = [], start
        while word not in walked_from:
            walked_from[word] = start
            path.append(word)
            word = listed[word]
        if path and walked_from[word] == start:
            return np.array(path[path.index(word) :])
    return None
