"""An RMS norm whose backward pass is fused on a CPU too, where PyTorch's takes a dozen passes over its input."""

from typing import Any

import torch
from torch import Tensor, nn

from parelm.core.derivatives import needs_second_order


class RmsNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if (
            x.is_cpu
            and x.dtype == self.weight.dtype
            and not (needs_second_order() or torch.compiler.is_compiling())
        ):
            return _Normalize.apply(x, self.weight, self.eps)
        return super().forward(x)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(len(gain)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, gain, scale)
        return (x * scale).mul_(gain)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        """It is a layer norm's with a mean of 0, but for the term through that mean, which is added back."""
        x, gain, scale = ctx.saved_tensors
        on_x, on_gain, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, x, gain.shape, torch.zeros_like(scale), scale, gain, None, [True, True, False]
        )
        return on_x.add_((gradient @ gain)[..., None] * scale / len(gain)), on_gain, None
