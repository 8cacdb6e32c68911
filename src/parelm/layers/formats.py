"""Number formats. Training, model folders and exporters all use these definitions, so what was trained ships."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class Quantized:
    """A matrix [outputs, inputs] as signed integer codes and their scales. Code 0 is the value 0."""

    format: "NumberFormat"
    codes: Tensor
    scales: Tensor

    def values(self) -> Tensor:
        return self.format.dequantize(self)

    def take_rows(self, rows: Tensor | slice) -> "Quantized":
        return replace(self, codes=self.codes[rows], scales=self.scales[rows])


class NumberFormat(ABC):
    name: str
    bits: int
    block: int = 1  # The input width must be a multiple of this.
    code_type: torch.dtype = torch.int8

    @abstractmethod
    def quantize(self, matrix: Tensor) -> Quantized: ...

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


class BlockFormat(NumberFormat):
    """GGUF's layout: each run of 32 inputs shares one float16 scale."""

    block = 32

    def quantize(self, matrix: Tensor) -> Quantized:
        blocks = matrix.float().reshape(len(matrix), -1, self.block)
        scales = self._scales(blocks)
        inverse = torch.nan_to_num(1 / scales, posinf=0.0, neginf=0.0)
        codes = self._codes(blocks * inverse)
        return Quantized(self, codes.to(self.code_type).reshape(matrix.shape), scales.squeeze(-1).half())

    def dequantize(self, quantized: Quantized) -> Tensor:
        blocks = quantized.codes.reshape(*quantized.scales.shape, self.block).float()
        return blocks.mul_(quantized.scales.float().unsqueeze(-1)).reshape(quantized.codes.shape)

    def byte_cost(self, rows: int, columns: int) -> int:
        return rows * columns // self.block * (2 + self.block * self.bits // 8)

    def gguf_bytes(self, quantized: Quantized) -> NDArray[np.uint8]:
        """[rows, bytes]: for each block its scale, then its codes."""
        scales = quantized.scales.cpu().contiguous().numpy()[..., None].view(np.uint8)
        codes = quantized.codes.cpu().contiguous().numpy().reshape(*scales.shape[:2], self.block)
        return np.concatenate([scales, self._code_bytes(codes)], axis=-1).reshape(len(codes), -1)

    @abstractmethod
    def _scales(self, blocks: Tensor) -> Tensor: ...

    @abstractmethod
    def _codes(self, scaled: Tensor) -> Tensor: ...

    @abstractmethod
    def _code_bytes(self, codes: NDArray[np.int8]) -> NDArray[np.uint8]: ...


class Q8Format(BlockFormat):
    name = "q8_0"
    bits = 8

    def _scales(self, blocks: Tensor) -> Tensor:
        return blocks.abs().amax(-1, keepdim=True) / 127

    def _codes(self, scaled: Tensor) -> Tensor:
        # Halves round away from zero, as in C; torch.round would take the even neighbor.
        whole = scaled.trunc()
        return whole + (2 * (scaled - whole)).trunc()

    def _code_bytes(self, codes: NDArray[np.int8]) -> NDArray[np.uint8]:
        return codes.view(np.uint8)


class Q4Format(BlockFormat):
    name = "q4_0"
    bits = 4

    def _scales(self, blocks: Tensor) -> Tensor:
        # The entry of largest magnitude lands on -8, the one code that has no opposite.
        lowest, highest = blocks.amin(-1, keepdim=True), blocks.amax(-1, keepdim=True)
        return torch.where(highest > -lowest, highest, lowest) / -8

    def _codes(self, scaled: Tensor) -> Tensor:
        return scaled.add_(8.5).trunc_().clamp_(0, 15).sub_(8)

    def _code_bytes(self, codes: NDArray[np.int8]) -> NDArray[np.uint8]:
        nibbles = (codes + 8).astype(np.uint8)
        return (nibbles[..., :16] | (nibbles[..., 16:] << 4)).astype(np.uint8)


Q8_0 = Q8Format()
Q4_0 = Q4Format()


_PACK_CHUNK = 1 << 20  # A multiple of 8, so that every chunk ends on a byte.


def pack_bits(values: Tensor, bits: int) -> Tensor:
    """Unsigned integers of `bits` bits each (at most 16), end to end, lowest bit first."""
    flat = values.reshape(-1).cpu().numpy().astype("<u2")
    parts = [np.zeros(0, np.uint8)]
    for start in range(0, len(flat), _PACK_CHUNK):
        pairs = flat[start : start + _PACK_CHUNK, None].view(np.uint8)
        digits = np.unpackbits(pairs, bitorder="little").reshape(-1, 16)[:, :bits]
        parts.append(np.packbits(digits, bitorder="little"))
    return torch.from_numpy(np.concatenate(parts))


def unpack_bits(packed: Tensor, bits: int, count: int) -> Tensor:
    if len(packed) != math.ceil(count * bits / 8):
        raise ValueError(f"{len(packed)} bytes cannot hold exactly {count} values of {bits} bits")
    source = packed.numpy()
    values = np.empty(count, np.int32)
    for start in range(0, count, _PACK_CHUNK):
        size = min(_PACK_CHUNK, count - start)
        digits = np.zeros((size, 16), np.uint8)
        digits[:, :bits] = np.unpackbits(
            source[start * bits // 8 :], count=size * bits, bitorder="little"
        ).reshape(size, bits)
        values[start : start + size] = np.packbits(digits, bitorder="little").view("<u2")
    return torch.from_numpy(values)
