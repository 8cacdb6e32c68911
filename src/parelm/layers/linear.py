"""A linear layer that takes the fastest product for its weights, wherever and however they are held."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from parelm.core.lazy_tensor import as_stored, is_lazy, row_chunks
from parelm.layers.products import in_int8, int8_product, product, uses_bf16
from parelm.layers.widening import HALF_TYPES, widened_linear

_INT8_COPY = "int8_copy"
_FEWEST_INT8_WEIGHTS = 1 << 18  # With fewer, rounding the activations takes longer than it saves.


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `functional.linear`. A weight that is read on demand gets no gradient."""
    if (rounded := getattr(weight, _INT8_COPY, None)) is not None:
        result = int8_product(x, *rounded)
        return result if bias is None else result + bias
    if is_lazy(weight := as_stored(weight)):
        return functional.linear(x, weight, bias)
    if x.dtype == torch.float32 and uses_bf16(x):
        result = functional.linear(x.bfloat16(), weight.bfloat16()).float()
        return result if bias is None else result + bias
    if weight.dtype in HALF_TYPES and x.dtype == torch.float32:
        return widened_linear(x, weight, bias)
    return product(x, weight, bias)


@contextmanager
def int8_copies(model: nn.Module) -> Iterator[None]:
    """Meanwhile its large layers read a byte for each weight, which is what decoding spends its time on."""
    weights = {layer.weight for layer in model.modules() if isinstance(layer, Linear)}
    weights = {weight for weight in weights if weight.numel() >= _FEWEST_INT8_WEIGHTS}
    try:
        for weight in weights:
            chunks = (
                in_int8(chunk.float()) for _, chunk in row_chunks(weight.detach(), _FEWEST_INT8_WEIGHTS)
            )
            setattr(weight, _INT8_COPY, tuple(map(torch.cat, zip(*chunks, strict=True))))
        yield
    finally:
        for weight in weights:
            vars(weight).pop(_INT8_COPY, None)


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        if self.weight.numel():  # Compaction can leave a layer with no inputs or outputs.
            super().reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)

    @classmethod
    def holding(cls, weight: Tensor, bias: Tensor | None = None) -> "Linear":
        layer = cls(weight.shape[1], weight.shape[0], bias is not None, device="meta")
        layer.weight = nn.Parameter(weight.detach().clone(memory_format=torch.contiguous_format))
        if bias is not None:
            layer.bias = nn.Parameter(bias.detach().clone())
        return layer
