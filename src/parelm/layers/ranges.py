"""Range-based linear quantization at 2 to 16 bits, for weights and for activations."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from parelm.core.errors import UserError
from parelm.layers.formats import NumberFormat, Quantized

RangeMode = Literal["symmetric", "symmetric_restricted", "asymmetric"]


def grid_for(low: Tensor, high: Tensor, bits: int, mode: RangeMode) -> tuple[Tensor, Tensor]:
    """The codes per unit, S, and the lowest code, of a grid that covers the range and holds 0."""
    levels = (1 << bits) - 1
    if mode == "asymmetric":
        low, high = low.clamp_max(0), high.clamp_min(0)
        reach, extent = float(levels), high - low
    else:
        reach, extent = (
            (levels / 2 if mode == "symmetric" else levels // 2),
            torch.maximum(low.abs(), high.abs()),
        )
    scale = torch.nan_to_num(reach / extent, posinf=1.0)
    return scale, (scale * low).round() if mode == "asymmetric" else torch.full_like(
        scale, -(1 << (bits - 1))
    )


def codes_on(grid: tuple[Tensor, Tensor], values: Tensor, bits: int) -> Tensor:
    """Clamped, because in symmetric mode the largest value lands on a half and may round out of range."""
    scale, lowest = grid
    return (values * scale).round_().clamp_(lowest, lowest + (1 << bits) - 1)


class RangeFormat(NumberFormat):
    """One range for the tensor, or one for each output row. `scales` is [ranges, 1], or with the lowest code 2."""

    code_type = torch.int32

    def __init__(self, bits: int, mode: RangeMode, per_channel: bool) -> None:
        self.name = f"int{bits}-{mode}{'-rows' if per_channel else ''}"
        self.bits = bits
        self.mode = mode
        self.per_channel = per_channel

    @classmethod
    def every(cls) -> list["RangeFormat"]:
        return [
            cls(bits, mode, rows)
            for bits in range(2, 17)
            for mode in get_args(RangeMode)
            for rows in (False, True)
        ]

    def quantize(self, matrix: Tensor) -> Quantized:
        ranges = matrix if self.per_channel else matrix.reshape(1, -1)
        grid = grid_for(ranges.amin(1, keepdim=True), ranges.amax(1, keepdim=True), self.bits, self.mode)
        scales = torch.cat(grid, 1) if self.mode == "asymmetric" else grid[0]
        return Quantized(self, codes_on(grid, matrix, self.bits).to(self.code_type), scales)

    def encode(self, matrix: Tensor, scales: Tensor) -> Quantized:
        grid = scales[:, :1], torch.as_tensor(self.lowest_code(scales)).to(scales)
        return Quantized(self, codes_on(grid, matrix, self.bits).to(self.code_type), scales)

    def dequantize(self, quantized: Quantized) -> Tensor:
        return quantized.codes / quantized.scales[:, :1]

    def lowest_code(self, scales: Tensor) -> Tensor | int:
        return scales[:, 1:].int() if self.mode == "asymmetric" else super().lowest_code(scales)

    def byte_cost(self, rows: int, columns: int) -> int:
        scales = (rows if self.per_channel else 1) * (2 if self.mode == "asymmetric" else 1)
        return -(-rows * columns * self.bits // 8) + 4 * scales


class ActivationQuantizer(nn.Module):
    """Rounds to a range that it tracks in training and holds still otherwise. Rounding has gradient 1."""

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
        rounded = codes_on(grid, clamped.detach().float(), self.bits).div_(grid[0]).to(x.dtype)
        return rounded + (clamped - clamped.detach()) if clamped.requires_grad else rounded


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
