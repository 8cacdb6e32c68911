"""A number format is defined once. Training, rounding, model folders and exporters all use that definition."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Quantized:
    """A matrix [outputs, inputs] as integer codes [outputs, inputs / vector], and the scales of their values."""

    format: "NumberFormat"
    codes: Tensor
    scales: Tensor

    def values(self) -> Tensor:
        return self.format.dequantize(self)

    def take_rows(self, rows: Tensor | slice) -> "Quantized":
        return replace(self, codes=self.codes[rows], scales=self.scales[rows])

    @staticmethod
    def joined(parts: Sequence["Quantized"], dim: int = 0) -> "Quantized":
        """Runs of rows, or with a `dim` of 1, runs of whole blocks."""
        if len(parts) == 1:
            return parts[0]
        codes, scales = [part.codes for part in parts], [part.scales for part in parts]
        return Quantized(parts[0].format, torch.cat(codes, dim), torch.cat(scales, dim))


class NumberFormat(ABC):
    name: str
    bits: int  # Of a code.
    vector: int = 1  # The inputs that share a code.
    block: int = 1  # The input width must be a multiple of this.
    keeps_zeros = True  # Whether code 0 is exactly 0, as pruning needs.
    code_type: torch.dtype = torch.int8

    @abstractmethod
    def quantize(self, matrix: Tensor) -> Quantized:
        """With scales that just cover the values."""

    @abstractmethod
    def encode(self, matrix: Tensor, scales: Tensor) -> Quantized:
        """The nearest points of the grid that `scales` gives."""

    @abstractmethod
    def dequantize(self, quantized: Quantized) -> Tensor: ...

    @abstractmethod
    def byte_cost(self, rows: int, columns: int) -> int:
        """Bytes of the packed codes and scales of a dense matrix."""

    def lowest_code(self, scales: Tensor) -> Tensor | int:
        """Subtracted from the codes to make them unsigned for packing."""
        return -(1 << (self.bits - 1))

    def round(self, matrix: Tensor) -> Tensor:
        return self.quantize(matrix).values()
