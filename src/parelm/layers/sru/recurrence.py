"""The SRU's recurrence (Lei et al., 2018), as a plain loop and through the fused kernels.

f = σ(u¹ + v_f ⊙ c + b_f)        r = σ(u² + v_r ⊙ c + b_r)        both read the previous c
c ← f ⊙ c + (1 − f) ⊙ u⁰         h = r ⊙ g(c) ⊙ keep + (1 − r) ⊙ skip
"""

import importlib.util
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parelm.core.derivatives import needs_second_order


class Inputs(NamedTuple):
    u: Tensor  # [rows, length, 3, width]
    skip: Tensor  # [rows, length, width]
    v: Tensor  # [2, width]
    b: Tensor  # [2, width]
    state: Tensor  # [rows, width]
    keep: Tensor  # [rows, width]: dropout's factors, fixed over time.
    real: Tensor  # [rows, length], False at padding, where c is kept and h is 0.


def recur(inputs: Inputs, tanh: bool) -> tuple[Tensor, Tensor]:
    """h [rows, length, width], and the last c."""
    kernels = _kernels_for(inputs.u)
    return recur_in_loop(inputs, tanh) if kernels is None else recur_fused(kernels, inputs, tanh)


def recur_in_loop(inputs: Inputs, tanh: bool) -> tuple[Tensor, Tensor]:
    c, outputs = inputs.state, []
    for u, skip, real in zip(inputs.u.unbind(1), inputs.skip.unbind(1), inputs.real.unbind(1), strict=True):
        forget, reset = torch.sigmoid(u[:, 1:] + inputs.v * c[:, None] + inputs.b).unbind(1)
        c = torch.where(real[:, None], torch.lerp(u[:, 0], c, forget), c)
        outputs.append(torch.lerp(skip, (c.tanh() if tanh else c) * inputs.keep, reset) * real[:, None])
    return torch.stack(outputs, 1), c


def recur_fused(kernels: ModuleType, inputs: Inputs, tanh: bool) -> tuple[Tensor, Tensor]:
    parts = [part.contiguous() for part in inputs]
    if torch.is_grad_enabled():
        return _Fused.apply(kernels, tanh, *parts)
    h, cells = _run_forward(kernels, tanh, parts)
    return h, cells[:, -1]


def _kernels_for(u: Tensor) -> ModuleType | None:
    if u.dtype != torch.float32 or needs_second_order():
        return None
    if u.is_cpu:
        from parelm.layers.sru import recurrence_cpu

        return recurrence_cpu
    if u.is_cuda and importlib.util.find_spec("triton") is not None:
        from parelm.layers.sru import recurrence_gpu

        return recurrence_gpu
    return None


def _run_forward(kernels: ModuleType, tanh: bool, parts: list[Tensor]) -> tuple[Tensor, Tensor]:
    """h, and c before and after each step: [rows, length + 1, width]."""
    u, skip, v, b, state, keep, real = parts
    rows, length, width = skip.shape
    h, cells = torch.empty_like(skip), skip.new_empty(rows, length + 1, width)
    cells[:, 0] = state
    kernels.forward([u, skip, v, b, keep, real, cells, h], tanh)
    return h, cells


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: ModuleType, tanh: bool, *parts: Tensor) -> tuple[Tensor, Tensor]:
        h, cells = _run_forward(kernels, tanh, list(parts))
        ctx.kernels, ctx.tanh = kernels, tanh
        ctx.save_for_backward(*parts, cells)
        return h, cells[:, -1].clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_h: Tensor, d_last: Tensor) -> tuple[Tensor | None, ...]:
        u, skip, v, b, _, keep, real, cells = ctx.saved_tensors
        d_u, d_skip = torch.empty_like(u), torch.empty_like(skip)
        d_c = d_last.clone(memory_format=torch.contiguous_format)
        d_gates = u.new_zeros(len(u), 4, u.shape[-1])  # Each row's share of v_f, v_r, b_f and b_r.
        ctx.kernels.backward(
            [u, skip, v, b, keep, real, cells, d_h.contiguous(), d_c, d_u, d_skip, d_gates], ctx.tanh
        )
        d_v, d_b = d_gates.sum(0).split(2)
        return None, None, d_u, d_skip, d_v, d_b, d_c, None, None
