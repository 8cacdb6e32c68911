"""The SRU's kernels for a CPU. Numba compiles them on first use, so installing needs no compiler."""

from typing import Any

import numpy as np
from torch import Tensor

from parelm.core.jit import compiled

# Leaves out "no NaN" and "no infinity", so that a diverged step still shows.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"contract", "arcp", "nsz"},
    "error_model": "numpy",
    "nogil": True,
}
_F = np.float32
_ONE, _TWO = _F(1), _F(2)


@compiled(inline="always", **_OPTIONS)
def _sigmoid(x: Any) -> Any:
    """e^−x as 2^n times a Taylor polynomial, to float32's precision. A call to exp would not vectorize."""
    power = -x * _F(1.4426950408889634)
    power = _F(-100) if power < _F(-100) else (_F(100) if power > _F(100) else power)
    whole = np.floor(power + _F(0.5))
    z = (power - whole) * _F(0.6931471805599453)
    tail = _F(1 / 6) + z * (_F(1 / 24) + z * (_F(1 / 120) + z * _F(1 / 720)))
    two_to_the_whole = np.int32((np.int32(whole) + 127) << 23).view(np.float32)
    return _ONE / (_ONE + two_to_the_whole * (_ONE + z * (_ONE + z * (_F(0.5) + z * tail))))


# Each inner loop writes few arrays: with more, the compiler cannot rule out overlap and stays scalar.
@compiled(**_OPTIONS)
def _gate(u: Any, v: Any, b: Any, c: Any, gate: Any) -> None:
    for i in range(len(gate)):
        gate[i] = _sigmoid(u[i] + v[i] * c[i] + b[i])


@compiled(**_OPTIONS)
def _activate(c: Any, tanh: bool, g: Any) -> None:
    if tanh:
        for i in range(len(g)):
            g[i] = _TWO * _sigmoid(_TWO * c[i]) - _ONE
    else:
        for i in range(len(g)):
            g[i] = c[i]


@compiled(**_OPTIONS)
def _forward(u: Any, skip: Any, v: Any, b: Any, keep: Any, real: Any, cells: Any, h: Any, tanh: bool) -> None:
    rows, length, width = skip.shape
    f, r, g = np.empty(width, _F), np.empty(width, _F), np.empty(width, _F)
    for row in range(rows):
        for t in range(length):
            before, after, output = cells[row, t], cells[row, t + 1], h[row, t]
            if not real[row, t]:
                after[:] = before
                output[:] = 0
                continue
            fresh, carried, kept = u[row, t, 0], skip[row, t], keep[row]
            _gate(u[row, t, 1], v[0], b[0], before, f)
            _gate(u[row, t, 2], v[1], b[1], before, r)
            for i in range(width):
                after[i] = fresh[i] + f[i] * (before[i] - fresh[i])
            _activate(after, tanh, g)
            for i in range(width):
                output[i] = carried[i] + r[i] * (g[i] * kept[i] - carried[i])


@compiled(**_OPTIONS)
def _gate_backward(d_gate: Any, v: Any, c: Any, d_v: Any, d_b: Any, d_c: Any) -> None:
    for i in range(len(c)):
        d_v[i] += d_gate[i] * c[i]
    for i in range(len(c)):
        d_b[i] += d_gate[i]
    for i in range(len(c)):
        d_c[i] += d_gate[i] * v[i]


@compiled(**_OPTIONS)
def _backward(
    u: Any, skip: Any, v: Any, b: Any, keep: Any, real: Any, cells: Any,
    d_h: Any, d_cells: Any, d_u: Any, d_skip: Any, d_gates: Any, tanh: bool,
) -> None:  # fmt: skip
    rows, length, width = skip.shape
    f, r, g = np.empty(width, _F), np.empty(width, _F), np.empty(width, _F)
    curved = _ONE if tanh else _F(0)
    for row in range(rows):
        d_c, kept = d_cells[row], keep[row]
        for t in range(length - 1, -1, -1):
            if not real[row, t]:
                d_u[row, t] = 0
                d_skip[row, t] = 0
                continue
            before, fresh, carried, d_output = cells[row, t], u[row, t, 0], skip[row, t], d_h[row, t]
            d_fresh, d_f, d_r, d_carried = d_u[row, t, 0], d_u[row, t, 1], d_u[row, t, 2], d_skip[row, t]
            _gate(u[row, t, 1], v[0], b[0], before, f)
            _gate(u[row, t, 2], v[1], b[1], before, r)
            _activate(cells[row, t + 1], tanh, g)
            for i in range(width):
                d_carried[i] = d_output[i] * (_ONE - r[i])
            for i in range(width):
                d_r[i] = d_carried[i] * r[i] * (g[i] * kept[i] - carried[i])
            for i in range(width):
                d_c[i] += d_output[i] * r[i] * kept[i] * (_ONE - curved * g[i] * g[i])
            for i in range(width):
                d_fresh[i] = d_c[i] * (_ONE - f[i])
            for i in range(width):
                d_f[i] = d_fresh[i] * f[i] * (before[i] - fresh[i])
            for i in range(width):
                d_c[i] *= f[i]
            _gate_backward(d_f, v[0], before, d_gates[row, 0], d_gates[row, 2], d_c)
            _gate_backward(d_r, v[1], before, d_gates[row, 1], d_gates[row, 3], d_c)


def forward(tensors: list[Tensor], tanh: bool) -> None:
    _forward(*(tensor.detach().numpy() for tensor in tensors), tanh)


def backward(tensors: list[Tensor], tanh: bool) -> None:
    _backward(*(tensor.detach().numpy() for tensor in tensors), tanh)
