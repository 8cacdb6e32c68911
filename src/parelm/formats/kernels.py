"""The inner loops of quantization. Numba compiles them on first use, so installing needs no compiler.

Each takes groups of inputs as [groups, inputs, rows], tries several steps for each group of each row, and keeps
the best. Rows come last, so that the loops over them vectorize, and a kernel works on the rows `start:stop`.

An input is quantized from its value plus `feedback[group, earlier, input]` times the error of each earlier one,
and the square of what it then loses counts by `costs[group, input]`.
"""

from typing import Any

import numpy as np

from parelm.core.jit import compiled

_OPTIONS: dict[str, Any] = {
    "fastmath": {"contract", "nsz"},
    "error_model": "numpy",
    "nogil": True,
}
_F = np.float32
TILE = 64  # Rows, so that a group's values stay in the first cache.
VECTOR = 8  # Inputs that a codebook format codes at once.
NEIGHBORS = 32  # Codebook entries that are tried for a vector. A power of two.


@compiled(inline="always", **_OPTIONS)
def _with_feedback(value: Any, errors: Any, shares: Any, earlier: int, target: Any) -> None:
    """Four errors at a time, which saves stores. `shares` is 0 from `earlier` on."""
    for r in range(len(target)):
        target[r] = value[r]
    for i in range(0, earlier, 4):
        a, b, c, d = shares[i], shares[i + 1], shares[i + 2], shares[i + 3]
        for r in range(len(target)):
            target[r] += a * errors[i, r] + b * errors[i + 1, r] + c * errors[i + 2, r] + d * errors[i + 3, r]


@compiled(**_OPTIONS)
def _nearest_levels(scaled: Any, levels: Any) -> None:
    """In place. `levels` holds the two ends of a range of whole numbers, or else sixteen levels."""
    if len(levels) == 2:
        lowest, highest = levels[0], levels[1]
        for r in range(len(scaled)):
            level = np.rint(scaled[r])
            scaled[r] = lowest if level < lowest else (highest if level > highest else level)
        return
    for r in range(len(scaled)):
        twice, level = _F(2) * scaled[r], levels[0]
        for k in range(1, 16):
            level = levels[k] if twice > levels[k - 1] + levels[k] else level
        scaled[r] = level


@compiled(**_OPTIONS)
def _quantize_tile(
    values: Any,
    kept: Any,
    costs: Any,
    feedback: Any,
    step: Any,
    offset: Any,
    levels: Any,
    found: Any,
    work: Any,
) -> None:
    """Leaves the levels in `found`, and the loss in `work[0]`."""
    loss, inverse, target, errors = work[0], work[1], work[2], work[3:]
    for r in range(TILE):
        loss[r] = 0
        inverse[r] = _F(0) if step[r] == 0 else _F(1) / step[r]
    for j in range(len(values)):
        value, level, keep, error, cost = values[j], found[j], kept[j], errors[j], costs[j]
        _with_feedback(value, errors, feedback[:, j], j if len(feedback) else 0, target)
        for r in range(TILE):
            level[r] = (target[r] - offset[r]) * inverse[r] * keep[r]
        _nearest_levels(level, levels)
        for r in range(TILE):
            error[r] = value[r] - (level[r] * step[r] + offset[r])
        for r in range(TILE):
            lost = target[r] - value[r] + error[r]
            loss[r] += cost * lost * lost


@compiled(inline="always", **_OPTIONS)
def _read_tile(source: Any, first: int, rows: int, tile: Any) -> None:
    for i in range(len(source)):
        for r in range(rows):
            tile[i, r] = source[i, first + r]


@compiled(**_OPTIONS)
def search_levels(
    start: int,
    stop: int,
    values: Any,
    costs: Any,
    feedback: Any,
    steps: Any,
    offsets: Any,
    kept: Any,
    levels: Any,
    found: Any,
    choices: Any,
) -> None:
    """For formats that code each weight. `steps` and `offsets` are [groups, trials, rows]. `kept` may be empty."""
    size, trials = values.shape[1], steps.shape[1]
    tile, keep, result = np.zeros((size, TILE), _F), np.ones((size, TILE), _F), np.zeros((size, TILE), _F)
    step, offset = np.zeros((trials + 1, TILE), _F), np.zeros((trials + 1, TILE), _F)
    work, least, best = np.zeros((size + 3, TILE), _F), np.zeros(TILE, _F), np.zeros(TILE, np.int32)
    for group in range(len(values)):
        cost, shares = costs[group], feedback[group]
        for first in range(start, stop, TILE):
            rows = min(TILE, stop - first)
            _read_tile(values[group], first, rows, tile)
            _read_tile(kept[group], first, rows, keep)
            _read_tile(steps[group], first, rows, step)
            _read_tile(offsets[group], first, rows, offset)
            least[:], best[:] = np.inf, 0
            for trial in range(trials):
                _quantize_tile(tile, keep, cost, shares, step[trial], offset[trial], levels, result, work)
                for r in range(TILE):
                    if work[0, r] < least[r]:
                        least[r], best[r] = work[0, r], trial
            for r in range(rows):
                step[trials, r], offset[trials, r] = step[best[r], r], offset[best[r], r]
                choices[group, first + r] = best[r]
            _quantize_tile(tile, keep, cost, shares, step[trials], offset[trials], levels, result, work)
            for j in range(size):
                for r in range(rows):
                    found[group, j, first + r] = result[j, r]


@compiled(**_OPTIONS)
def _take_signs(values: Any, costs: Any, even: bool, signs: Any, sizes: Any) -> None:
    """`sizes` is sign · value. If negative signs must be `even`, the one that matters least gives way."""
    for r in range(TILE):
        bits, odd, weakest, least = 0, False, 0, _F(np.inf)
        for i in range(VECTOR):
            sizes[i, r] = abs(values[i, r])
            is_negative, pull = values[i, r] < 0, costs[i] * sizes[i, r]
            bits, odd = bits | is_negative << i, odd ^ is_negative
            weakest, least = (i, pull) if pull < least else (weakest, least)
        if even and odd:
            bits ^= 1 << weakest
            sizes[weakest, r] = -sizes[weakest, r]
        signs[r] = bits


@compiled(inline="always", **_OPTIONS)
def _distance(scaled: Any, costs: Any, entries: Any, at: int, r: int, k: int) -> Any:
    """Of four inputs, from neighbor k."""
    a, b = scaled[at, r] - _F(entries[at, k]), scaled[at + 1, r] - _F(entries[at + 1, k])
    c, d = scaled[at + 2, r] - _F(entries[at + 2, k]), scaled[at + 3, r] - _F(entries[at + 3, k])
    return costs[at] * a * a + costs[at + 1] * b * b + costs[at + 2] * c * c + costs[at + 3] * d * d


@compiled(inline="always", **_OPTIONS)
def _ranked(distance: Any, k: int) -> Any:
    """Positive floats sort as their bits do. With k in the lowest bits, one vectorized minimum also finds k."""
    return np.int32(_F(distance).view(np.int32) & -NEIGHBORS | k)


@compiled(**_OPTIONS)
def _nearest_neighbors(
    sizes: Any, costs: Any, step: Any, bounds: Any, entries: Any, scaled: Any, cells: Any, ranks: Any
) -> None:
    """Rounds each row to a cell of the lattice, and leaves in `ranks` the best of that cell's neighbors."""
    cells[:] = 0
    for i in range(len(sizes)):
        for r in range(TILE):
            scaled[i, r] = _F(0) if step[r] == 0 else sizes[i, r] / step[r]
            cells[r] *= len(bounds) + 1
        for bound in bounds:
            for r in range(TILE):
                cells[r] += scaled[i, r] > bound
    for r in range(TILE):
        near, least = entries[cells[r]], np.int32(2**31 - 1)
        if len(sizes) == 4:
            for k in range(NEIGHBORS):
                least = min(least, _ranked(_distance(scaled, costs, near, 0, r, k), k))
        else:
            for k in range(NEIGHBORS):
                distance = _distance(scaled, costs, near, 0, r, k) + _distance(scaled, costs, near, 4, r, k)
                least = min(least, _ranked(distance, k))
        ranks[r] = least


@compiled(**_OPTIONS)
def search_codebook(
    start: int,
    stop: int,
    values: Any,
    costs: Any,
    feedback: Any,
    steps: Any,
    bounds: Any,
    entries: Any,
    indices: Any,
    even_signs: bool,
    index_bits: int,
    codes: Any,
    choices: Any,
) -> None:
    """`bounds`, `entries` and `indices` are a codebook's `Neighbors`.

    The step is chosen with no feedback within its group, which would give each trial other vectors.
    """
    size, trials, width = values.shape[1], steps.shape[1], entries.shape[1]
    tile, errors = np.zeros((size, TILE), _F), np.zeros((size, TILE), _F)
    tried, losses, step = np.zeros((trials, TILE), _F), np.zeros((trials, TILE), _F), np.zeros(TILE, _F)
    target, sizes, scaled = np.zeros((3, VECTOR, TILE), _F)
    signs, cells, ranks = np.zeros(TILE, np.int32), np.zeros(TILE, np.uint32), np.zeros(TILE, np.int32)
    search, distances = (bounds, entries, scaled, cells, ranks), ranks.view(_F)
    for group in range(len(values)):
        shares = feedback[group]
        for first in range(start, stop, TILE):
            rows = min(TILE, stop - first)
            _read_tile(values[group], first, rows, tile)
            _read_tile(steps[group], first, rows, tried)
            losses[:] = 0
            if trials > 1:
                for j in range(0, size, VECTOR):
                    cost = costs[group, j : j + VECTOR]
                    _take_signs(tile[j : j + VECTOR], cost, even_signs, signs, sizes)
                    for at in range(0, VECTOR, width):
                        for trial in range(trials):
                            _nearest_neighbors(sizes[at : at + width], cost[at:], tried[trial], *search)
                            for r in range(TILE):
                                losses[trial, r] += tried[trial, r] * tried[trial, r] * distances[r]
            for r in range(rows):
                best = np.argmin(losses[:, r])
                choices[group, first + r], step[r] = best, tried[best, r]
            for j in range(0, size, VECTOR):
                cost, code = costs[group, j : j + VECTOR], codes[group, j // VECTOR, first : first + rows]
                for i in range(VECTOR):
                    _with_feedback(tile[j + i], errors, shares[:, j + i], j if len(shares) else 0, target[i])
                _take_signs(target, cost, even_signs, signs, sizes)
                for r in range(rows):
                    code[r] = (signs[r] & (127 if even_signs else 255)) << (VECTOR // width * index_bits)
                for at in range(0, VECTOR, width):
                    _nearest_neighbors(sizes[at : at + width], cost[at:], step, *search)
                    for r in range(rows):
                        k = ranks[r] & NEIGHBORS - 1
                        code[r] |= indices[cells[r], k] << (at // width * index_bits)
                        for i in range(at, at + width):
                            value = step[r] * _F(entries[cells[r], i - at, k])
                            errors[j + i, r] = tile[j + i, r] - (-value if signs[r] >> i & 1 else value)
