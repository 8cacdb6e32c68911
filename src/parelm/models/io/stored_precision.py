"""Keeps a frozen model's matrices in the 16 bits that they are stored in, while it computes in float32."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from parelm.layers.widening import HALF_TYPES, widen_in_use
from parelm.models.weights import is_conv1d


def widen_all_but_matrices(network: Any) -> None:
    """Afterwards it gives what the same checkpoint gives when it is loaded as float32."""
    layers = [
        module
        for module in network.modules()
        if isinstance(module, nn.Linear | nn.Embedding) or is_conv1d(module)
    ]
    matrices = {layer.weight for layer in layers}
    for layer in layers:
        widen_in_use(layer)
    for parameter in network.parameters():
        if parameter not in matrices and parameter.dtype in HALF_TYPES:
            parameter.data = parameter.data.float()


@contextmanager
def kept_in_float32(shapes: Collection[tuple[int, ...]]) -> Iterator[None]:
    """Meanwhile transformers loads a 16-bit model's vectors, buffers and matrices of these shapes as float32.

    It keeps the type that a tensor is built with. Names would not serve, as it changes those of the checkpoint.
    """

    def widened(_: nn.Module, __: str, tensor: Tensor | None) -> Any:
        if tensor is None or not (tensor.is_meta and tensor.dtype in HALF_TYPES):
            return None
        if not isinstance(tensor, nn.Parameter):
            return tensor.float()
        is_wide = tensor.ndim < 2 or tuple(tensor.shape) in shapes
        return nn.Parameter(tensor.float(), tensor.requires_grad) if is_wide else None

    with (
        register_module_parameter_registration_hook(widened),
        register_module_buffer_registration_hook(widened),
    ):
        yield
