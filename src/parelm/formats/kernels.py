"""The search for a matrix's codes. Numba compiles it on first use, so installing needs no compiler.

Rows are independent, so a tile of them fills the lanes of a vector, and goes through the inputs a group at a time.
Each group tries several steps, and keeps the one that loses least. `blocks.Search` describes the arrays.
"""

from typing import Any

import numpy as np

from parelm.core.jit import compiled
from parelm.formats.simd import (
    LANES,
    absolute,
    item,
    load,
    maximum,
    minimum,
    multiply_add,
    rint,
    spread,
    sqrt,
    store,
    where_greater,
)

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "nogil": True}
_FAST: dict[str, Any] = _OPTIONS | {"fastmath": {"contract", "nsz"}}
_F = np.float32
VECTOR = 8  # Inputs that a codebook format codes at once.
NEIGHBORS = 32  # Codebook entries that are tried for a vector. A power of two.
_RUN = 64  # Earlier inputs whose errors stay in the first cache while a group reads them.
_CACHE_LINE = 64  # Bytes.
_LARGEST_HALF = 65504.0


@compiled(**_OPTIONS)
def _tile(rows: int) -> Any:
    """Zeros [rows, LANES] that begin on a cache line, since a load across two takes twice as long."""
    room = np.zeros(rows * LANES + _CACHE_LINE // 4, _F)
    start = np.int64(_CACHE_LINE - room.ctypes.data % _CACHE_LINE) // 4
    return room[start : start + rows * LANES].reshape(rows, LANES)


@compiled(**_OPTIONS)
def _feed(targets: Any, column: int, errors: Any, start: int, stop: int, shares: Any, origin: int) -> None:
    """Adds the errors `start:stop` to four targets. Row `origin` of `shares` goes with the first of `errors`."""
    a, b = load(targets, column), load(targets, column + 1)
    c, d = load(targets, column + 2), load(targets, column + 3)
    for index in range(start, stop):
        error, at = load(errors, index), (origin + index) * shares.shape[1] + column
        a = multiply_add(error, item(shares, at), a)
        b = multiply_add(error, item(shares, at + 1), b)
        c = multiply_add(error, item(shares, at + 2), c)
        d = multiply_add(error, item(shares, at + 3), d)
    store(targets, column, a)
    store(targets, column + 1, b)
    store(targets, column + 2, c)
    store(targets, column + 3, d)


@compiled(**_OPTIONS)
def _read_group(matrix: Any, first: int, columns: Any, tile: Any) -> None:
    for lane in range(min(LANES, len(matrix) - first)):
        for index in range(len(columns)):
            tile[index, lane] = matrix[first + lane, columns[index]]


@compiled(**_OPTIONS)
def _carry(values: Any, errors: Any, group: int, shares: Any) -> int:
    """Adds the errors of all earlier groups to `values`, and leaves in `errors` the negative of that sum.

    Returns the row of `shares` at which the feedback within this group begins.
    """
    size = len(values)
    earlier, origin = group * size, size * group * (group + 1) // 2
    for index in range(size):
        store(errors, earlier + index, load(values, index))
    for start in range(0, earlier if len(shares) else 0, _RUN):
        for column in range(0, size, 4):
            _feed(values, column, errors, start, min(start + _RUN, earlier), shares, origin)
    for index in range(size):
        store(errors, earlier + index, load(errors, earlier + index) - load(values, index))
    return origin + earlier


@compiled(**_OPTIONS)
def _add_errors(errors: Any, group: int, own: Any) -> None:
    for index in range(len(own)):
        at = group * len(own) + index
        store(errors, at, load(errors, at) + load(own, index))


@compiled(inline="always", **_OPTIONS)
def _reciprocal(x: Any) -> Any:
    return where_greater(absolute(x), 1e-37, 1.0 / x, 0.0)


@compiled(**_OPTIONS)
def _make_storable(tried: Any, units: Any, multipliers: Any) -> None:
    """Rounds steps or offsets to multiples of their block's unit, or with no `multipliers` to float16."""
    for trial in range(len(tried)):
        wanted = load(tried, trial)
        if len(multipliers):
            lowest, highest, shift, gain = multipliers[0], multipliers[1], multipliers[2], multipliers[3]
            unit = load(units, 0)
            whole = minimum(maximum(rint(wanted * _reciprocal(unit) / gain - shift), lowest), highest)
            store(tried, trial, (whole + shift) * gain * unit)
        else:  # Veltkamp's split keeps 11 bits, and the smallest numbers are multiples of 2⁻²⁴.
            scaled = wanted * 8193.0
            small = rint(wanted * 2.0**24) * 2.0**-24
            half = where_greater(absolute(wanted), 2.0**-14, scaled - (scaled - wanted), small)
            store(tried, trial, minimum(maximum(half, -_LARGEST_HALF), _LARGEST_HALF))


@compiled(**_OPTIONS)
def _level_trials(values: Any, keep: Any, trials: Any, highest_offset: float, tried: Any) -> None:
    """A trial is a step as a share of the group's peak, or of its range and then with an offset in steps."""
    low = high = load(values, 0) * load(keep, 0)
    for index in range(1, len(values)):
        value = load(values, index) * load(keep, index)
        low, high = minimum(value, low), maximum(value, high)
    count, floor = len(trials), minimum(low, highest_offset)
    for trial in range(count):
        if trials.shape[1] == 1:
            store(tried, trial, where_greater(high, 0.0 - low, high, low) * trials[trial, 0])
        else:
            step = (high - floor) * trials[trial, 0]
            store(tried, trial, step)
            store(tried, count + trial, minimum(floor + step * trials[trial, 1], highest_offset))


@compiled(**_OPTIONS)
def _quantize_group(
    values: Any,
    keep: Any,
    costs: Any,
    shares: Any,
    origin: int,
    levels: Any,
    grid: Any,
    found: Any,
    errors: Any,
) -> None:
    """`grid` has the step and the offset, and gets the loss. `levels` holds sixteen, or the ends of a range."""
    step, offset, loss = load(grid, 0), load(grid, 1), spread(0.0)
    inverse, has_feedback = _reciprocal(step), len(shares) > 0
    for column in range(0, len(values), 4):
        for index in range(column, column + 4):
            store(found, index, load(values, index))
        if has_feedback:
            _feed(found, column, errors, 0, column, shares, origin)
        for index in range(column, column + 4):
            target = load(found, index)
            for earlier in range(column, index if has_feedback else 0):
                share = item(shares, (origin + earlier) * shares.shape[1] + index)
                target = multiply_add(load(errors, earlier), share, target)
            scaled = (target - offset) * inverse * load(keep, index)
            if len(levels) == 2:
                level = minimum(maximum(rint(scaled), item(levels, 0)), item(levels, 1))
            else:
                level = spread(item(levels, 0))
                for k in range(1, 16):
                    level = where_greater(scaled, item(levels, 15 + k), item(levels, k), level)
            quantized = multiply_add(level, step, offset)
            lost = target - quantized
            loss = multiply_add(lost * item(costs, index), lost, loss)
            store(errors, index, load(values, index) - quantized)
            store(found, index, level)
    store(grid, 2, loss)


@compiled(**_OPTIONS)
def search_levels(
    start: int, stop: int, search: Any, kept: Any, highest_offset: float, levels: Any, code_of_level: Any
) -> None:
    """For formats that code each weight. Sixteen `levels` are followed by the points midway between them."""
    matrix, order, costs, shares, units, multipliers, trials, grids, codes = search
    (groups, size), (count, parts) = costs.shape, trials.shape
    errors, tried = _tile(groups * size), _tile(2 * count)
    values, found, own = _tile(size), _tile(size), _tile(size)
    keep, grid, unit = _tile(size), _tile(3), _tile(1)
    keep[:] = 1
    for first in range(start, stop, LANES):
        for group in range(groups):
            columns = order[group * size : (group + 1) * size]
            _read_group(matrix, first, columns, values)
            _read_group(kept, first, columns, keep)
            origin = _carry(values, errors, group, shares)
            _level_trials(values, keep, trials, highest_offset, tried)
            for part in range(parts):
                _read_group(units[part], first, columns[:1] // (size * groups // units.shape[2]), unit)
                _make_storable(tried[part * count : (part + 1) * count], unit, multipliers)
            step, offset, least = load(tried, 0), load(tried, count), spread(np.inf)
            for trial in range(count + 1):  # The last repeats the best.
                store(grid, 0, load(tried, trial) if trial < count else step)
                store(grid, 1, load(tried, count + trial) if trial < count else offset)
                _quantize_group(values, keep, costs[group], shares, origin, levels, grid, found, own)
                loss = load(grid, 2)
                step = where_greater(least, loss, load(grid, 0), step)
                offset = where_greater(least, loss, load(grid, 1), offset)
                least = minimum(loss, least)
            _add_errors(errors, group, own)
            for lane in range(min(LANES, stop - first)):
                for part in range(parts):
                    grids[part, first + lane, columns[0] // size] = grid[part, lane]
                for index in range(size):
                    level = np.uint32(found[index, lane] - levels[0])
                    codes[first + lane, columns[index]] = code_of_level[level]


@compiled(**_FAST)
def _take_signs(values: Any, costs: Any, even: bool, signs: Any, sizes: Any) -> None:
    """`sizes` is sign · value. If negative signs must be `even`, the one that matters least gives way."""
    for lane in range(LANES):
        bits, odd, weakest, least = 0, False, 0, _F(np.inf)
        for i in range(VECTOR):
            sizes[i, lane] = abs(values[i, lane])
            is_negative, pull = values[i, lane] < 0, costs[i] * sizes[i, lane]
            bits, odd = bits | is_negative << i, odd ^ is_negative
            weakest, least = (i, pull) if pull < least else (weakest, least)
        if even and odd:
            bits ^= 1 << weakest
            sizes[weakest, lane] = -sizes[weakest, lane]
        signs[lane] = bits


@compiled(inline="always", **_FAST)
def _distance(scaled: Any, costs: Any, entries: Any, at: int, lane: int, k: int) -> Any:
    """Of four inputs, from neighbor k."""
    a, b = scaled[at, lane] - _F(entries[at, k]), scaled[at + 1, lane] - _F(entries[at + 1, k])
    c, d = scaled[at + 2, lane] - _F(entries[at + 2, k]), scaled[at + 3, lane] - _F(entries[at + 3, k])
    return costs[at] * a * a + costs[at + 1] * b * b + costs[at + 2] * c * c + costs[at + 3] * d * d


@compiled(inline="always", **_FAST)
def _ranked(distance: Any, k: int) -> Any:
    """Positive floats sort as their bits do. With k in the lowest bits, one vectorized minimum also finds k."""
    return np.int32(_F(distance).view(np.int32) & -NEIGHBORS | k)


@compiled(**_FAST)
def _nearest_neighbors(
    sizes: Any, costs: Any, step: Any, bounds: Any, entries: Any, scaled: Any, cells: Any, ranks: Any
) -> None:
    """Rounds each row to a cell of the lattice, and leaves in `ranks` the best of that cell's neighbors."""
    inverse, cell = _reciprocal(load(step, 0)), spread(0.0)
    for i in range(len(sizes)):
        value, cell = load(sizes, i) * inverse, cell * (len(bounds) + 1)
        store(scaled, i, value)
        for bound in bounds:
            cell = where_greater(value, bound, cell + 1.0, cell)
    store(cells, 0, cell)
    for lane in range(LANES):
        near, least = entries[np.uint32(cells[lane])], np.int32(2**31 - 1)
        if len(sizes) == 4:
            for k in range(NEIGHBORS):
                least = min(least, _ranked(_distance(scaled, costs, near, 0, lane, k), k))
        else:
            for k in range(NEIGHBORS):
                distance = _distance(scaled, costs, near, 0, lane, k) + _distance(
                    scaled, costs, near, 4, lane, k
                )
                least = min(least, _ranked(distance, k))
        ranks[lane] = least


@compiled(**_OPTIONS)
def _codebook_trials(values: Any, trials: Any, tried: Any) -> None:
    """A trial is the larger of two steps: a share of the group's root mean square, and a share of its peak."""
    squares = peak = spread(0.0)
    for index in range(len(values)):
        value = load(values, index)
        squares, peak = multiply_add(value, value, squares), maximum(absolute(value), peak)
    for trial in range(len(trials)):
        store(tried, trial, maximum(sqrt(squares / len(values)) * trials[trial, 0], peak * trials[trial, 1]))


@compiled(**_OPTIONS)
def search_codebook(
    start: int,
    stop: int,
    search: Any,
    bounds: Any,
    entries: Any,
    indices: Any,
    even_signs: bool,
    index_bits: int,
) -> None:
    """`bounds`, `entries` and `indices` are a codebook's `Neighbors`. With no trials, `grids` has the steps.

    The step is chosen with no feedback within its group, which would give each trial other vectors.
    """
    matrix, order, costs, shares, units, multipliers, trials, grids, codes = search
    (groups, size), count, width = costs.shape, len(trials), entries.shape[1]
    errors, tried, losses = _tile(groups * size), _tile(count), _tile(count)
    values, targets, own = _tile(size), _tile(size), _tile(size)
    sizes, scaled = _tile(VECTOR), _tile(VECTOR)
    step, cells = _tile(1), np.zeros(LANES, _F)
    signs, ranks = np.zeros(LANES, np.int32), np.zeros(LANES, np.int32)
    for first in range(start, stop, LANES):
        rows = min(LANES, stop - first)
        for group in range(groups):
            columns = order[group * size : (group + 1) * size]
            _read_group(matrix, first, columns, values)
            origin = _carry(values, errors, group, shares)
            if count:
                _codebook_trials(values, trials, tried)
                _read_group(units[0], first, columns[:1] // (size * groups // units.shape[2]), step)
                _make_storable(tried, step, multipliers)
                losses[:] = 0
                for j in range(0, size, VECTOR):
                    _take_signs(values[j : j + VECTOR], costs[group, j:], even_signs, signs, sizes)
                    for at in range(0, VECTOR, width):
                        some, cost = sizes[at : at + width], costs[group, j + at :]
                        for trial in range(count):
                            _nearest_neighbors(
                                some, cost, tried[trial:], bounds, entries, scaled, cells, ranks
                            )
                            square = load(tried, trial) * load(tried, trial)
                            store(losses, trial, multiply_add(square, load(ranks, 0), load(losses, trial)))
                for lane in range(rows):
                    grids[0, first + lane, columns[0] // size] = tried[np.argmin(losses[:, lane]), lane]
            _read_group(grids[0], first, columns[:1] // size, step)
            for j in range(0, size, VECTOR):
                for index in range(j, j + VECTOR):
                    store(targets, index, load(values, index))
                for column in range(j, j + VECTOR if len(shares) else 0, 4):
                    _feed(targets, column, own, 0, j, shares, origin)
                _take_signs(targets[j : j + VECTOR], costs[group, j:], even_signs, signs, sizes)
                code = codes[first : first + rows, columns[j] // VECTOR]
                for lane in range(rows):
                    code[lane] = (signs[lane] & (127 if even_signs else 255)) << (
                        VECTOR // width * index_bits
                    )
                for at in range(0, VECTOR, width):
                    some, cost = sizes[at : at + width], costs[group, j + at :]
                    _nearest_neighbors(some, cost, step, bounds, entries, scaled, cells, ranks)
                    for lane in range(rows):
                        cell, k = np.uint32(cells[lane]), ranks[lane] & NEIGHBORS - 1
                        code[lane] |= indices[cell, k] << (at // width * index_bits)
                        for i in range(at, at + width):
                            value = step[0, lane] * _F(entries[cell, i - at, k])
                            own[j + i, lane] = values[j + i, lane] - (
                                -value if signs[lane] >> i & 1 else value
                            )
            _add_errors(errors, group, own)
