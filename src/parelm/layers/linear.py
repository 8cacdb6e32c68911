"""A linear layer that takes the faster of PyTorch's two CPU libraries."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from parelm.core.lazy_tensor import is_lazy
from parelm.layers.widening import HALF_TYPES, widened_linear

_FEWEST_PRODUCTS = 1 << 23  # Below this, the convolution's set-up costs more than it saves.
_FEWEST_ROWS = 64
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `functional.linear`.

    PyTorch gives float32 products to MKL and convolutions to oneDNN, which on AMD processors is up to twice
    as fast. So a large product is posed as a 1×1 convolution, over the same memory. Without AVX-512 that gains
    little, and its backward pass can take twice as long.
    """
    if weight.dtype in HALF_TYPES and x.dtype == torch.float32:
        return widened_linear(x, weight, bias)
    rows = x.shape[:-1].numel()
    if (
        rows < _FEWEST_ROWS
        or rows * weight.numel() < _FEWEST_PRODUCTS
        or not (x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available())
        or (torch.is_grad_enabled() and not _HAS_AVX512)
        or torch.is_autocast_enabled("cpu")
        or is_lazy(weight)
    ):
        return functional.linear(x, weight, bias)
    image = x.reshape(1, rows, 1, -1).permute(0, 3, 1, 2)
    result = functional.conv2d(image, weight[:, :, None, None], bias)
    return result.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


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
