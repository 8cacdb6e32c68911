"""An RMS norm whose backward pass is fused on a CPU too, where PyTorch's takes a dozen passes over its input."""

from typing import Any

import torch
from torch import Tensor, nn

from parelm.core.derivatives import needs_second_order
from parelm.core.lazy_tensor import is_lazy

# The classes of transformers that compute just what `LlamaRMSNorm` does.
LLAMA_NORMS = frozenset(
    f"{family}RMSNorm" for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3", "Granite", "Phi3")
)


class RmsNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return _Normalize.apply(x, self.weight, self.eps) if _fuses(x, self.weight) else super().forward(x)


class LlamaRMSNorm(nn.Module):
    """It takes the place of any of `LLAMA_NORMS`, and where nothing is trained it rounds as they do."""

    weight: nn.Parameter
    variance_epsilon: float

    def forward(self, x: Tensor) -> Tensor:
        gain = self.weight
        if x.requires_grad and x.dtype == torch.float32 and _fuses(x, gain) and not is_lazy(gain):
            return _Normalize.apply(x, gain, self.variance_epsilon)
        wide = x.float()  # It is squared by `pow`, which ONNX Runtime's fusion looks for.
        return gain * (wide * (wide.pow(2).mean(-1, keepdim=True) + self.variance_epsilon).rsqrt()).to(
            x.dtype
        )


def _fuses(x: Tensor, gain: Tensor) -> bool:
    return x.is_cpu and x.dtype == gain.dtype and not (needs_second_order() or torch.compiler.is_compiling())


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
