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
def _take_signs(values: Any, costs: Any, even: bool, signs: Any, pulls: Any) -> None:
    """`pulls` is twice cost · sign · value. If negative signs must be `even`, the one that matters least gives way."""
    for r in range(TILE):
        bits, odd, weakest = 0, False, 0
        for i in range(VECTOR):
            pulls[i, r] = _F(2) * costs[i] * abs(values[i, r])
            if values[i, r] < 0:
                bits, odd = bits | 1 << i, not odd
            if pulls[i, r] < pulls[weakest, r]:
                weakest = i
        if even and odd:
            bits ^= 1 << weakest
            pulls[weakest, r] = -pulls[weakest, r]
        signs[r] = bits


@compiled(inline="always", **_OPTIONS)
def _match(entry: Any, costs: Any, pulls: Any, at: int, match: Any) -> Any:
    """With a step s, the entry's loss is s · (s · energy − match), and a constant. Returns the energy."""
    energy = _F(0)
    for i in range(len(entry)):
        energy += costs[at + i] * entry[i] * entry[i]
    a, b, c, d = entry[0], entry[1], entry[2], entry[3]
    p, q, s, t = pulls[at], pulls[at + 1], pulls[at + 2], pulls[at + 3]
    for r in range(TILE):
        match[r] = a * p[r] + b * q[r] + c * s[r] + d * t[r]
    if len(entry) == 8:
        a, b, c, d = entry[4], entry[5], entry[6], entry[7]
        p, q, s, t = pulls[4], pulls[5], pulls[6], pulls[7]
        for r in range(TILE):
            match[r] += a * p[r] + b * q[r] + c * s[r] + d * t[r]
    return energy


@compiled(**_OPTIONS)
def _add_least_losses(pulls: Any, costs: Any, codebook: Any, steps: Any, losses: Any) -> None:
    """Of one vector, for each trial's step. The trials share the products with the codebook."""
    match, least = np.empty(TILE, _F), np.empty(steps.shape, _F)
    for at in range(0, VECTOR, codebook.shape[1]):
        least[:] = np.inf
        for k in range(len(codebook)):
            energy = _match(codebook[k], costs, pulls, at, match)
            for trial in range(len(steps)):
                for r in range(TILE):
                    loss = steps[trial, r] * energy - match[r]
                    least[trial, r] = loss if loss < least[trial, r] else least[trial, r]
        for trial in range(len(steps)):
            for r in range(TILE):
                losses[trial, r] += steps[trial, r] * least[trial, r]


@compiled(**_OPTIONS)
def _nearest_entries(pulls: Any, costs: Any, codebook: Any, at: int, step: Any) -> Any:
    match, least, best = np.empty(TILE, _F), np.full(TILE, np.inf, _F), np.zeros(TILE, np.int32)
    for k in range(len(codebook)):
        energy, index = _match(codebook[k], costs, pulls, at, match), np.int32(k)
        for r in range(TILE):
            loss = step[r] * energy - match[r]
            best[r] = index if loss < least[r] else best[r]
            least[r] = loss if loss < least[r] else least[r]
    return best


@compiled(**_OPTIONS)
def search_codebook(
    start: int,
    stop: int,
    values: Any,
    costs: Any,
    feedback: Any,
    steps: Any,
    codebook: Any,
    even_signs: bool,
    index_bits: int,
    codes: Any,
    choices: Any,
) -> None:
    """The step is chosen with no feedback within its group, which would give each trial other vectors."""
    size, trials, width = values.shape[1], steps.shape[1], codebook.shape[1]
    tile, errors = np.zeros((size, TILE), _F), np.zeros((size, TILE), _F)
    tried, losses, step = np.zeros((trials, TILE), _F), np.zeros((trials, TILE), _F), np.zeros(TILE, _F)
    target, pulls, signs = (
        np.zeros((VECTOR, TILE), _F),
        np.zeros((VECTOR, TILE), _F),
        np.zeros(TILE, np.int32),
    )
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
                    _take_signs(tile[j : j + VECTOR], cost, even_signs, signs, pulls)
                    _add_least_losses(pulls, cost, codebook, tried, losses)
            for r in range(rows):
                best = np.argmin(losses[:, r])
                choices[group, first + r], step[r] = best, tried[best, r]
            for j in range(0, size, VECTOR):
                cost, code = costs[group, j : j + VECTOR], codes[group, j // VECTOR, first : first + rows]
                for i in range(VECTOR):
                    _with_feedback(tile[j + i], errors, shares[:, j + i], j if len(shares) else 0, target[i])
                _take_signs(target, cost, even_signs, signs, pulls)
                for r in range(rows):
                    code[r] = (signs[r] & (127 if even_signs else 255)) << (VECTOR // width * index_bits)
                for at in range(0, VECTOR, width):
                    entries = _nearest_entries(pulls, cost, codebook, at, step)
                    for r in range(rows):
                        code[r] |= entries[r] << (at // width * index_bits)
                        for i in range(at, at + width):
                            value = step[r] * codebook[entries[r], i - at]
                            errors[j + i, r] = tile[j + i, r] - (-value if signs[r] >> i & 1 else value)
