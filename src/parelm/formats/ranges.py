"""Range-based linear quantization at 2 to 16 bits, for weights and for activations."""

from typing import Literal, get_args

import torch
from torch import Tensor

from parelm.formats.base import NumberFormat, Quantized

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
