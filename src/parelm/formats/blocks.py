"""What GGUF's formats share: in each small group of inputs, value = step · level(code) + offset."""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from parelm.formats.base import NumberFormat, Quantized

Bytes = NDArray[np.uint8]

# Where a group's largest value is tried, relative to the lowest level and then to the highest.
_TRIED_AT_LOWEST = (1.0, 0.85, 0.9, 0.95, 1.04, 1.08, 1.13, 1.2)
_TRIED_AT_HIGHEST = (0.92, 1.0, 1.06, 1.13)
_TRIED_RANGES = (1.0, 0.94, 0.97, 1.03, 1.06, 1.1, 1.15)
_SEARCH_CHUNK = 1 << 18  # Values, so that the many passes over them stay in the processor's cache.


class Grid(NamedTuple):
    step: Tensor
    offset: Tensor | None = None


def reciprocal(step: Tensor) -> Tensor:
    """0 for a step of 0, whose codes do not matter."""
    return torch.nan_to_num(1 / step, posinf=0.0, neginf=0.0)


def signed_peak(groups: Tensor) -> Tensor:
    lowest, highest = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    return torch.where(highest > -lowest, highest, lowest)


def interleave(codes: NDArray[np.integer], bits: int, stride: int) -> Bytes:
    """GGUF's packing of small fields: each byte takes fields that lie `stride` apart, lowest bits first."""
    fields = (codes & ((1 << bits) - 1)).astype(np.uint8).reshape(*codes.shape[:-1], -1, 8 // bits, stride)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.bitwise_or.reduce(fields << shifts, axis=-2).reshape(*codes.shape[:-1], -1)


class BlockFormat(NumberFormat):
    block = 32
    group = 32  # Inputs that share a step.
    scale_bytes = 2  # For each block.
    has_offset = False

    @abstractmethod
    def stored_scales(self, grid: Grid) -> Tensor:
        """From a wanted grid [rows, groups] to the nearest that the format can store: [rows, blocks, ...]."""

    @abstractmethod
    def grid(self, scales: Tensor) -> Grid:
        """[rows, groups], as float32."""

    @abstractmethod
    def block_bytes(self, scales: Bytes, codes: NDArray[np.int16]) -> list[Bytes]:
        """The fields of each block in GGUF's order, from the bytes of its scales and its unsigned codes."""

    def nearest(self, scaled: Tensor) -> Tensor:
        """Codes, as floats, for values in units of the step. It may overwrite `scaled`."""
        lowest = 0 if self.has_offset else -(1 << (self.bits - 1))
        return scaled.round_().clamp_(lowest, lowest + (1 << self.bits) - 1)

    def level(self, codes: Tensor) -> Tensor:
        return codes.float()

    @property
    def level_range(self) -> list[float]:
        return self.level(self.nearest(torch.tensor([-1e4, 1e4]))).tolist()

    def lowest_code(self, scales: Tensor) -> Tensor | int:
        return 0 if self.has_offset else super().lowest_code(scales)

    def byte_cost(self, rows: int, columns: int) -> int:
        return rows * columns // self.block * (self.scale_bytes + self.block * self.bits // 8)

    def grouped(self, matrix: Tensor) -> Tensor:
        return matrix.reshape(len(matrix), matrix.shape[1] // self.group, self.group)

    def quantize(self, matrix: Tensor) -> Quantized:
        groups, (lowest, highest) = self.grouped(matrix.float()), self.level_range
        if self.has_offset:
            low = self._storable_offset(groups.amin(-1))
            return self.encode(matrix, self.stored_scales(Grid((groups.amax(-1) - low) / highest, low)))
        return self.encode(matrix, self.stored_scales(Grid(signed_peak(groups)[..., 0] / lowest)))

    def encode(self, matrix: Tensor, scales: Tensor) -> Quantized:
        step, offset = self.grid(scales)
        groups = self.grouped(matrix) if offset is None else self.grouped(matrix) - offset[..., None]
        codes = self.nearest(groups * reciprocal(step)[..., None])
        return Quantized(self, codes.to(self.code_type).reshape(matrix.shape), scales)

    def dequantize(self, quantized: Quantized) -> Tensor:
        step, offset = self.grid(quantized.scales)
        values = self.level(self.grouped(quantized.codes)).mul_(step[..., None])
        return (values if offset is None else values.add_(offset[..., None])).reshape(quantized.codes.shape)

    def gguf_bytes(self, quantized: Quantized) -> Bytes:
        """[rows, bytes]."""
        rows, blocks = quantized.scales.shape[:2]
        scales = quantized.scales.cpu().contiguous().numpy().reshape(rows, blocks, -1).view(np.uint8)
        unsigned = (quantized.codes.cpu().short() - self.lowest_code(quantized.scales)).numpy()
        return np.concatenate(self.block_bytes(scales, unsigned.reshape(rows, blocks, -1)), -1).reshape(
            rows, -1
        )

    def search_scales(self, matrix: Tensor, importance: Tensor) -> Tensor:
        """The scales with the least squared error, where each input's error counts by its `importance`."""
        weights = importance.view(-1, self.group)
        search = self._search_with_offset if self.has_offset else self._search_step
        chunks = matrix.split(max(1, _SEARCH_CHUNK // matrix.shape[1]))
        return torch.cat([self.stored_scales(search(self.grouped(chunk), weights)) for chunk in chunks])

    def _search_step(self, groups: Tensor, weights: Tensor) -> Grid:
        """For each trial's codes the best step has a closed form, and removes cross²/square of the error."""
        (lowest, highest), unit, weighted = (
            self.level_range,
            groups * reciprocal(signed_peak(groups)),
            groups * weights,
        )
        best_gain, best_step = torch.zeros_like(groups[..., 0]), torch.zeros_like(groups[..., 0])
        for peak in (*(lowest * at for at in _TRIED_AT_LOWEST), *(highest * at for at in _TRIED_AT_HIGHEST)):
            levels = self.level(self.nearest(unit * peak))
            cross = (levels * weighted).sum(-1)
            step = cross * reciprocal(levels.square_().mul_(weights).sum(-1))
            better = step * cross > best_gain
            best_gain, best_step = (
                torch.where(better, step * cross, best_gain),
                torch.where(better, step, best_step),
            )
        return Grid(best_step)

    def _search_with_offset(self, groups: Tensor, weights: Tensor) -> Grid:
        """For each trial's codes, the best step and offset are a weighted regression."""
        shares = weights / weights.sum(-1, keepdim=True)

        def mean(values: Tensor) -> Tensor:
            return (values * shares).sum(-1, keepdim=True)

        low, highest = self._storable_offset(groups.amin(-1, keepdim=True)), self.level_range[1]
        extent = groups.amax(-1, keepdim=True) - low
        unit = (groups - low) * reciprocal(extent) - 0.5
        best_error, best = torch.full_like(low, torch.inf), Grid(extent / highest, low)
        for reach in _TRIED_RANGES:
            codes = self.nearest((unit * reach + 0.5) * highest)
            centered = codes - mean(codes)
            slope = mean(centered * groups) * reciprocal(mean(centered.square()))
            offset = self._storable_offset(mean(groups) - slope * mean(codes))
            step = mean(codes * (groups - offset)) * reciprocal(mean(codes.square()))
            error = mean((step * codes + offset - groups).square())
            better, best_error = error < best_error, torch.minimum(error, best_error)
            assert best.offset is not None
            best = Grid(torch.where(better, step, best.step), torch.where(better, offset, best.offset))
        assert best.offset is not None
        return Grid(best.step[..., 0], best.offset[..., 0])

    def _storable_offset(self, offset: Tensor) -> Tensor:
        """The nearest offset of a sign that the format can store."""
        return offset
