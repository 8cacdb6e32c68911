"""A linear layer that takes the fastest product for its weights, wherever and however they are held."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from parelm.core.lazy_tensor import as_stored, is_lazy
from parelm.layers.products import product, uses_bf16
from parelm.layers.widening import HALF_TYPES, widened_linear


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `functional.linear`. A weight that is read on demand gets no gradient."""
    if is_lazy(weight := as_stored(weight)):
        return functional.linear(x, weight, bias)
    if x.dtype == torch.float32 and uses_bf16(x):
        result = functional.linear(x.bfloat16(), weight.bfloat16()).float()
        return result if bias is None else result + bias
    if weight.dtype in HALF_TYPES and x.dtype == torch.float32:
        return widened_linear(x, weight, bias)
    return product(x, weight, bias)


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
