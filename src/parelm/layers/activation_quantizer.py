"""Fake quantization of a layer's output."""

from typing import Any

import torch
from torch import Tensor, nn

from parelm.core.errors import UserError
from parelm.formats.ranges import RangeMode, codes_on, grid_for


class ActivationQuantizer(nn.Module):
    """Quantizes to a range that it tracks only in training. The gradient passes straight through."""

    average: Tensor
    weight_of_average: Tensor

    def __init__(self, bits: int, mode: RangeMode, decay: float) -> None:
        super().__init__()
        self.bits, self.mode, self.decay = bits, mode, decay
        self.register_buffer("average", torch.zeros(2))  # Of each batch's minimum and maximum.
        self.register_buffer("weight_of_average", torch.zeros(()))  # 1 − decay^batches.

    @property
    def settings(self) -> dict[str, Any]:
        return {"bits": self.bits, "mode": self.mode, "decay": self.decay}

    @property
    def calibrated(self) -> bool:
        return bool(self.weight_of_average > 0)

    @property
    def range(self) -> Tensor:
        return self.average / self.weight_of_average

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() == 0:
            return x
        if self.training:
            seen = torch.stack(x.detach().aminmax()).float()
            if seen.isfinite().all():  # An overflow's step is skipped, and must leave no trace.
                self.average.lerp_(seen, 1 - self.decay)
                self.weight_of_average.lerp_(torch.ones_like(self.weight_of_average), 1 - self.decay)
        if not self.calibrated:
            return x
        low, high = self.range
        # The range is widened to 0 so that masked attention weights and padding stay exactly 0.
        clamped = x.clamp(min(0.0, float(low)), max(0.0, float(high)))
        grid = grid_for(low, high, self.bits, self.mode)
        quantized = codes_on(grid, clamped.detach().float(), self.bits).div_(grid[0]).to(x.dtype)
        return quantized + (clamped - clamped.detach()) if clamped.requires_grad else quantized


class QuantizationPoint(nn.Identity):
    """Marks an activation that a model wants quantized, if any are."""


def quantize_output(module: nn.Module, quantizer: ActivationQuantizer) -> None:
    """By a hook, which leaves the module and the names of its parameters as they are."""
    if not hasattr(module, "output_quantizer"):
        module.register_forward_hook(_apply_quantizer)
    module.add_module("output_quantizer", quantizer.train(module.training))


def _apply_quantizer(module: nn.Module, _: Any, output: Tensor) -> Tensor:
    if not isinstance(output, Tensor):
        raise UserError(
            f"A {type(module).__name__} gives more than a tensor, so leave it out of 'activations'."
        )
    return module.get_submodule("output_quantizer")(output)
