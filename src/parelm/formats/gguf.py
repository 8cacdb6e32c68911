"""GGUF's formats, bit for bit. The K-quants scale small groups by integers under one float for 256 inputs."""

from typing import Annotated

import numpy as np
import torch
from pydantic import AfterValidator
from torch import Tensor

from parelm.formats.base import Quantized
from parelm.formats.blocks import (
    BlockFormat,
    Bytes,
    Codes,
    Grid,
    SuperBlockFormat,
    interleave,
    look_up,
    reciprocal,
    signed_peak,
    table_on,
)
from parelm.formats.codebooks import Iq2S, Iq2Xs, Iq2Xxs, Iq3S, Iq3Xxs


class SmallBlockFormat(BlockFormat):
    """32 inputs under a float16 step, and perhaps a float16 offset."""

    def __init__(self, name: str, bits: int, has_offset: bool = False) -> None:
        self.name, self.bits, self.has_offset = name, bits, has_offset
        self.keeps_zeros = not has_offset
        self.scale_bytes = 4 if has_offset else 2

    def stored_scales(self, grid: Grid, units: Tensor | None = None) -> Tensor:
        return (grid.stacked(-1) if self.has_offset else grid.step).half().contiguous()

    def units(self, scales: Tensor) -> Tensor:
        return scales.float() if self.has_offset else scales.float()[..., None]

    def multipliers(self, scales: Tensor) -> Tensor:
        return torch.ones(1, 1, 1, 1, device=scales.device).expand(*scales.shape[:2], 1 + self.has_offset, 1)

    def block_bytes(self, scales: Bytes, codes: Codes) -> list[Bytes]:
        fifth_bits = [interleave(codes >> 4, 1, 1)] if self.bits == 5 else []
        return [scales, *fifth_bits, interleave(codes, 4, 16)]


class Q4Format(SmallBlockFormat):
    def quantize(self, matrix: Tensor) -> Quantized:
        """As llama.cpp's own quantizer, which takes the codes before it rounds the step."""
        groups = self.grouped(matrix.float())
        step = signed_peak(groups) / -8  # The one code that has no opposite.
        codes = (groups * reciprocal(step)).add_(8.5).trunc_().clamp_(0, 15).sub_(8)
        return Quantized(self, codes.to(self.code_type).reshape(matrix.shape), step[..., 0].half())


class Q8Format(SmallBlockFormat):
    def quantize(self, matrix: Tensor) -> Quantized:
        groups = self.grouped(matrix.float())
        step = groups.abs().amax(-1, keepdim=True) / 127
        scaled = groups * reciprocal(step)
        # Halves round away from zero, as in C; torch.round would take the even neighbor.
        whole = scaled.trunc()
        codes = whole + (2 * (scaled - whole)).trunc()
        return Quantized(self, codes.to(self.code_type).reshape(matrix.shape), step[..., 0].half())

    def nearest(self, scaled: Tensor) -> Tensor:
        return scaled.round_().clamp_(-127, 127)  # The kernels negate codes, and −128 has no opposite.

    def block_bytes(self, scales: Bytes, codes: Codes) -> list[Bytes]:
        return [scales, codes.astype(np.uint8) ^ np.uint8(128)]


class NonLinearLevels(BlockFormat):
    """Sixteen levels that crowd toward the middle, where most weights are. None of them is 0."""

    levels = torch.tensor([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]).float()
    _MIDPOINTS = (levels[1:] + levels[:-1]) / 2
    # Levels are whole numbers, so the nearest one changes only at multiples of a half.
    _CODE_BY_HALVES = (torch.arange(-254, 227)[:, None] / 2 + 0.25 - levels).abs().argmin(1).float() - 8

    def nearest(self, scaled: Tensor) -> Tensor:
        halves = scaled.mul_(2).add_(254).nan_to_num_().clamp_(0, len(self._CODE_BY_HALVES) - 1)
        return look_up(self._CODE_BY_HALVES, halves)

    def to_nearest_level(self, scaled: Tensor) -> None:
        places = torch.bucketize(scaled, table_on(self._MIDPOINTS, scaled.device))
        torch.index_select(table_on(self.levels, scaled.device), 0, places, out=scaled)

    def level(self, codes: Tensor) -> Tensor:
        return look_up(self.levels, codes + 8)


class Iq4Nl(NonLinearLevels, SmallBlockFormat):
    def __init__(self) -> None:
        super().__init__("iq4_nl", 4)
        self.keeps_zeros = False


class Iq4Xs(NonLinearLevels, SuperBlockFormat):
    name, bits, keeps_zeros = "iq4_xs", 4, False
    scale_bytes, multiplier_range, headroom = 8, (-32, 31), 1.15

    def block_bytes(self, scales: Bytes, codes: Codes) -> list[Bytes]:
        multipliers = scales[..., :8].view(np.int8) + 32
        packed = [interleave(multipliers >> 4, 2, 1), interleave(multipliers, 4, 1)]
        return [scales[..., 8:], *packed, interleave(codes, 4, 16)]


class SignedKFormat(SuperBlockFormat):
    """Q3_K and Q6_K."""

    group = 16

    def __init__(self, bits: int) -> None:
        self.name, self.bits = f"q{bits}_k", bits
        self.multiplier_range = (-32, 31) if bits == 3 else (-128, 127)
        self.scale_bytes, self.headroom = (14, 1.0) if bits == 3 else (18, 1.15)

    def block_bytes(self, scales: Bytes, codes: Codes) -> list[Bytes]:
        if self.bits == 6:
            return [interleave(codes, 4, 64), interleave(codes >> 4, 2, 32), scales]
        multipliers = scales[..., :16].view(np.int8) + 32
        packed = [interleave(multipliers, 4, 8), interleave(multipliers >> 4, 2, 4)]
        return [interleave(codes >> 2, 1, 32), interleave(codes, 2, 32), *packed, scales[..., 16:]]


class Q2K(SuperBlockFormat):
    name, bits, has_offset, keeps_zeros = "q2_k", 2, True, False
    group, scale_bytes, multiplier_range = 16, 20, (0, 15)

    def block_bytes(self, scales: Bytes, codes: Codes) -> list[Bytes]:
        return [interleave(scales[..., 4:], 4, 16), interleave(codes, 2, 32), scales[..., :4]]


class OffsetKFormat(SuperBlockFormat):
    """Q4_K and Q5_K."""

    scale_bytes, has_offset, keeps_zeros, multiplier_range = 16, True, False, (0, 63)

    def __init__(self, bits: int) -> None:
        self.name, self.bits = f"q{bits}_k", bits

    def block_bytes(self, scales: Bytes, codes: Codes) -> list[Bytes]:
        # Of each eight 6-bit multipliers the first four have a byte each, and lend its top bits to the last four.
        multipliers = scales[..., 4:].reshape(*scales.shape[:2], 2, 2, 4)
        early, late = (multipliers[..., half, :].reshape(*scales.shape[:2], 8) for half in range(2))
        head = [scales[..., :4], (early | (late >> 4 << 6)).astype(np.uint8), interleave(late, 4, 4)]
        fifth_bits = [interleave(codes >> 4, 1, 32)] if self.bits == 5 else []
        return [*head, *fifth_bits, interleave(codes, 4, 32)]


Q8_0 = Q8Format("q8_0", 8)
Q4_0 = Q4Format("q4_0", 4)
GGUF_FORMATS: dict[str, BlockFormat] = {
    number_format.name: number_format
    for number_format in (
        Q8_0,
        Q4_0,
        SmallBlockFormat("q5_0", 5),
        SmallBlockFormat("q4_1", 4, has_offset=True),
        SmallBlockFormat("q5_1", 5, has_offset=True),
        Iq4Nl(),
        SignedKFormat(3),
        SignedKFormat(6),
        OffsetKFormat(4),
        OffsetKFormat(5),
        Iq4Xs(),
        Q2K(),
        Iq3S(),
        Iq3Xxs(),
        Iq2S(),
        Iq2Xs(),
        Iq2Xxs(),
    )
}


def _check_name(name: str) -> str:
    if name.lower() not in GGUF_FORMATS:
        raise ValueError(f"unknown format '{name}'. Choose from: {', '.join(sorted(GGUF_FORMATS))}")
    return name.lower()


FormatName = Annotated[str, AfterValidator(_check_name)]
