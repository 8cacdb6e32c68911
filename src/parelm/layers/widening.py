"""Float32 arithmetic on frozen weights that stay in 16 bits. A tile is widened when it is needed, and never kept."""

import copy
import functools
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from parelm.core.lazy_tensor import tile_elements
from parelm.layers.products import product, suits_onednn

HALF_TYPES = (torch.bfloat16, torch.float16)


def _tiles(matrix: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    rows = max(1, tile_elements(matrix) // matrix.shape[1])
    for start in range(0, len(matrix), rows):
        yield slice(start, start + rows), matrix[start : start + rows].to(dtype)


def through(x: Tensor, matrix: Tensor) -> Tensor:
    """[tokens, inputs] and [outputs, inputs] to [tokens, outputs], in the type of `x`."""
    result = x.new_empty(len(x), len(matrix))
    for rows, tile in _tiles(matrix, x.dtype):
        if not x.is_cpu or suits_onednn(x, tile):
            result[:, rows] = product(x, tile)
        else:
            torch.mm(x, tile.T, out=result[:, rows])
    return result


def back_through(gradient: Tensor, matrix: Tensor) -> Tensor:
    """[tokens, outputs] to [tokens, inputs]."""
    result = gradient.new_empty(len(gradient), matrix.shape[1])
    for rows, tile in _tiles(matrix, gradient.dtype):
        result.addmm_(gradient[:, rows], tile, beta=1 if rows.start else 0)
    return result


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor) -> Tensor:
        ctx.save_for_backward(matrix)
        return through(x, matrix)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Transposed.apply(gradient, *ctx.saved_tensors), None


class _Transposed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, matrix: Tensor) -> Tensor:
        ctx.save_for_backward(matrix)
        return back_through(gradient, matrix)

    @staticmethod
    def backward(ctx: Any, x: Tensor) -> tuple[Tensor, None]:
        return _Product.apply(x, *ctx.saved_tensors), None


def widened_linear(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """`matrix` gets no gradient."""
    if torch.is_autocast_enabled(x.device.type):
        return functional.linear(x, matrix.detach(), bias)
    multiply = _Product.apply if x.requires_grad else through
    result = multiply(x.reshape(-1, x.shape[-1]), matrix.detach()).view(*x.shape[:-1], len(matrix))
    return result if bias is None else result + bias


def looked_up(embedding: nn.Embedding, ids: Tensor, rows: Tensor) -> Tensor:
    """What the layer's own class makes of `rows` [ids, width], such as scaling them."""
    stand_in = copy.copy(embedding)
    stand_in._parameters, stand_in.padding_idx = {"weight": rows}, None  # type: ignore[dict-item]
    own_class = getattr(type(embedding), "plain_class", type(embedding))
    return own_class.forward(stand_in, torch.arange(len(rows), device=ids.device).view_as(ids))


def _forward(layer: Any, x: Tensor) -> Tensor:
    if layer.weight.dtype not in HALF_TYPES:
        return layer.plain_class.forward(layer, x)
    if isinstance(layer, nn.Embedding):
        return looked_up(layer, x, layer.weight.detach()[x.flatten()].float())
    return widened_linear(x, layer.weight if isinstance(layer, nn.Linear) else layer.weight.T, layer.bias)


@functools.cache
def _widening(plain_class: type[nn.Module]) -> type[nn.Module]:
    return type(plain_class.__name__, (plain_class,), {"forward": _forward, "plain_class": plain_class})


def widen_in_use(layer: nn.Module) -> None:
    """For a linear layer or an embedding. It keeps its parameters, its hooks and its class's name."""
    layer.__class__ = _widening(cast(Any, type(layer)))
