"""Tensors whose rows FSDP has dealt out among processes. Each function leaves an ordinary tensor as it is."""

from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    """By an attribute, because importing DTensor takes a second."""
    return hasattr(tensor, "device_mesh")


def whole(tensor: Any) -> Tensor:
    """Every process must ask at once."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def local(tensor: Any) -> Tensor:
    """This process's rows, in their own memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def rows_for(holder: Any, values: Tensor) -> Tensor:
    """Of whole `values`, the rows that this process has of `holder`."""
    if is_sharded(values) or not is_sharded(holder):
        return local(values)
    mesh = holder.device_mesh
    rows_per_rank = -(-len(holder) // mesh.size())
    return values[mesh.get_local_rank() * rows_per_rank :][:rows_per_rank]


@torch.no_grad()
def assign(target: Tensor, values: Tensor) -> None:
    local(target).copy_(rows_for(target, values))


def placed_like(parameter: Tensor, values: Tensor) -> Tensor:
    """A copy on the parameter's device, and dealt out like it if it has its shape."""
    if not is_sharded(parameter) or values.shape != parameter.shape:
        return values.to(parameter.device, copy=True)
    placed = torch.empty_like(parameter, dtype=values.dtype, requires_grad=False)
    assign(placed, values)
    return placed
