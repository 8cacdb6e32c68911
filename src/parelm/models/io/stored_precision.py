"""Keeps a frozen model's matrices in the 16 bits that they are stored in, while it computes in float32."""

from typing import Any

import torch
from torch import nn

from parelm.layers.widening import HALF_TYPES, widen_in_use
from parelm.models.io.weight_store import without_weights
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
    widen_buffers(network)


def widen_buffers(network: Any) -> None:
    rounded = [name for name, buffer in network.named_buffers() if buffer.dtype in HALF_TYPES]
    if not rounded:
        return
    # A buffer that is computed and not stored, such as Gemma's scale of embeddings, has lost digits.
    stored = network.state_dict().keys()
    with without_weights():
        exact = type(network)._from_config(network.config, dtype=torch.float32)
    for name in rounded:
        buffer = network.get_buffer(name)
        buffer.data = buffer.data.float() if name in stored else exact.get_buffer(name)
