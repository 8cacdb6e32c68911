"""The SRU's kernels for a GPU, in Triton. One program walks a block of one row's units through time."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 128


@triton.jit
def _activate(c: tl.tensor, tanh: tl.constexpr) -> tl.tensor:
    g = c
    if tanh:
        g = 2 * tl.sigmoid(2 * c) - 1
    return g


@triton.jit
def _gate(
    u: tl.tensor, v: tl.tensor, b: tl.tensor, c: tl.tensor, offsets: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """`u` points at the gate's own part of one step; `offsets` picks its units in `v` and `b`."""
    return tl.sigmoid(
        tl.load(u, inside, 0.0) + tl.load(v + offsets, inside, 0.0) * c + tl.load(b + offsets, inside, 0.0)
    )


@triton.jit
def _forward(
    u: tl.tensor, skip: tl.tensor, v: tl.tensor, b: tl.tensor, keep: tl.tensor, real: tl.tensor,
    cells: tl.tensor, h: tl.tensor, length: tl.tensor, width: tl.tensor, tanh: tl.constexpr, block: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    units = tl.program_id(1) * block + tl.arange(0, block)
    inside = units < width
    kept = tl.load(keep + row * width + units, inside, 0.0)
    c = tl.load(cells + row * (length + 1) * width + units, inside, 0.0)
    for t in range(length):
        step = row * length + t
        here, is_real = u + step * 3 * width + units, tl.load(real + step) != 0
        f = _gate(here + width, v, b, c, units, inside)
        r = _gate(here + 2 * width, v, b, c, width + units, inside)
        fresh, carried = tl.load(here, inside, 0.0), tl.load(skip + step * width + units, inside, 0.0)
        c = tl.where(is_real, fresh + f * (c - fresh), c)
        tl.store(cells + (step + row + 1) * width + units, c, inside)
        output = carried + r * (_activate(c, tanh) * kept - carried)
        tl.store(h + step * width + units, tl.where(is_real, output, 0.0), inside)


@triton.jit
def _backward(
    u: tl.tensor, skip: tl.tensor, v: tl.tensor, b: tl.tensor, keep: tl.tensor, real: tl.tensor, cells: tl.tensor,
    d_h: tl.tensor, d_cells: tl.tensor, d_u: tl.tensor, d_skip: tl.tensor, d_gates: tl.tensor,
    length: tl.tensor, width: tl.tensor, tanh: tl.constexpr, block: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    units = tl.program_id(1) * block + tl.arange(0, block)
    inside = units < width
    kept = tl.load(keep + row * width + units, inside, 0.0)
    v_f, v_r = tl.load(v + units, inside, 0.0), tl.load(v + width + units, inside, 0.0)
    d_c = tl.load(d_cells + row * width + units, inside, 0.0)
    d_vf, d_vr, d_bf, d_br = tl.zeros_like(d_c), tl.zeros_like(d_c), tl.zeros_like(d_c), tl.zeros_like(d_c)
    for from_end in range(length):
        step = row * length + length - 1 - from_end
        place, is_real = step * 3 * width + units, tl.load(real + step) != 0
        before = tl.load(cells + (step + row) * width + units, inside, 0.0)
        g = _activate(tl.load(cells + (step + row + 1) * width + units, inside, 0.0), tanh)
        # Padding is a step that keeps all of c and whose output has no gradient.
        f = tl.where(is_real, _gate(u + place + width, v, b, before, units, inside), 1.0)
        r = _gate(u + place + 2 * width, v, b, before, width + units, inside)
        d_output = tl.where(is_real, tl.load(d_h + step * width + units, inside, 0.0), 0.0)
        d_carried = d_output * (1 - r)
        d_r = d_carried * r * (g * kept - tl.load(skip + step * width + units, inside, 0.0))
        d_g = d_output * r * kept
        if tanh:
            d_g = d_g * (1 - g * g)
        d_c += d_g
        d_fresh = d_c * (1 - f)
        d_f = d_fresh * f * (before - tl.load(u + place, inside, 0.0))
        d_c = d_c * f + d_f * v_f + d_r * v_r
        d_vf, d_vr, d_bf, d_br = d_vf + d_f * before, d_vr + d_r * before, d_bf + d_f, d_br + d_r
        tl.store(d_skip + step * width + units, d_carried, inside)
        tl.store(d_u + place, d_fresh, inside)
        tl.store(d_u + place + width, d_f, inside)
        tl.store(d_u + place + 2 * width, d_r, inside)
    tl.store(d_cells + row * width + units, d_c, inside)
    sums = d_gates + row * 4 * width + units
    tl.store(sums, d_vf, inside)
    tl.store(sums + width, d_vr, inside)
    tl.store(sums + 2 * width, d_bf, inside)
    tl.store(sums + 3 * width, d_br, inside)


def _launch(kernel: Any, tensors: list[Tensor], tanh: bool) -> None:
    rows, length, _, width = tensors[0].shape
    with torch.cuda.device_of(tensors[0]):
        kernel[rows, triton.cdiv(width, _BLOCK)](
            *(tensor.detach() for tensor in tensors), length, width, tanh, _BLOCK
        )


def forward(tensors: list[Tensor], tanh: bool) -> None:
    _launch(_forward, tensors, tanh)


def backward(tensors: list[Tensor], tanh: bool) -> None:
    _launch(_backward, tensors, tanh)
