"""Nested dicts and lists with tensors at their leaves: the shape of all run state."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from parelm.core.lazy_tensor import row_chunks
from parelm.core.sharding import local

TENSOR_KEY = "__tensor__"


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_tensors(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [map_tensors(function, value) for value in tree]
    return tree


def snapshot(tree: Any) -> Any:
    """A copy on the CPU that later training cannot change."""
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), tree)


def split_tensors(tree: Any) -> tuple[Any, dict[str, Tensor]]:
    """A skeleton that JSON can hold, and the tensors that it refers to, ready for safetensors."""
    tensors: dict[str, Tensor] = {}
    storages: set[int] = set()

    def set_aside(tensor: Tensor) -> dict[str, str]:
        key = str(len(tensors))
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        # safetensors refuses tensors that share memory.
        tensors[key] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
        return {TENSOR_KEY: key}

    return map_tensors(set_aside, tree), tensors


def join_tensors(skeleton: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(skeleton, dict):
        if TENSOR_KEY in skeleton:
            return tensors[skeleton[TENSOR_KEY]]
        return {key: join_tensors(value, tensors) for key, value in skeleton.items()}
    if isinstance(skeleton, list):
        return [join_tensors(value, tensors) for value in skeleton]
    return skeleton


def all_finite(tree: Any) -> bool:
    verdicts: list[bool] = []

    def check(tensor: Tensor) -> None:
        verdicts.extend(
            bool(chunk.isfinite().all()) for _, chunk in row_chunks(torch.atleast_1d(local(tensor)))
        )

    map_tensors(check, tree)
    return all(verdicts)
