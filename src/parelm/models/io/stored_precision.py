"""Keeps a frozen model's matrices in the 16 bits that they are stored in, while it computes in float32."""

from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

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
    rounded = [name for name, buffer in network.named_buffers() if buffer.dtype in HALF_TYPES]
    if not rounded:
        return
    # A buffer that is computed and not stored, such as Gemma's scale of embeddings, has lost digits.
    stored, exact = network.state_dict().keys(), _without_weights(network)
    for name in rounded:
        buffer = network.get_buffer(name)
        buffer.data = buffer.data.float() if name in stored else exact.get_buffer(name)


def _without_weights(network: Any) -> Any:
    def to_meta(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"))

    with torch.random.fork_rng(devices=[]), register_module_parameter_registration_hook(to_meta):
        return type(network)._from_config(network.config, dtype=torch.float32)
