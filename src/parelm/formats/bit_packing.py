"""Integers of any width up to 31 bits, packed end to end."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_CHUNK = 1 << 18  # Values. A multiple of 8, so that every chunk ends on a byte.


def _pieces(bits: int) -> tuple[int, int, list[tuple[int, int, int]]]:
    """The values and bytes after which the pattern repeats, and each overlap of a value with a byte.

    That is the value, the byte, and how far left the value is shifted in it.
    """
    values = 8 // math.gcd(bits, 8)
    overlaps = [
        (value, byte, value * bits - 8 * byte)
        for value in range(values)
        for byte in range(value * bits // 8, ((value + 1) * bits - 1) // 8 + 1)
    ]
    return values, values * bits // 8, overlaps


def _working_type(bits: int) -> type[np.integer[Any]]:
    return np.uint8 if bits <= 8 else np.int32


def _in_rows(flat: Tensor, width: int) -> Tensor:
    return (functional.pad(flat, (0, short)) if (short := -len(flat) % width) else flat).view(-1, width)


def pack_bits(values: Tensor, bits: int) -> Tensor:
    """Unsigned integers of `bits` bits each, end to end, lowest bit first."""
    period, size, overlaps = _pieces(bits)
    source = _in_rows(values.reshape(-1).cpu(), period).numpy()
    if (
        bits == 4 and source.itemsize == 1
    ):  # Most codes are such, and two at a time they take no strided writes.
        pairs = source.view("<u2")[:, 0]
        return torch.from_numpy((pairs & 15 | pairs >> 4 & 240).astype(np.uint8))
    packed = np.zeros((len(source), size), np.uint8)
    for start in range(0, len(source), _CHUNK // period):
        rows = slice(start, start + _CHUNK // period)
        numbers = source[rows].astype(_working_type(bits)) & (1 << bits) - 1
        for value, byte, shift in overlaps:
            moved = numbers[:, value] << shift if shift >= 0 else numbers[:, value] >> -shift
            packed[rows, byte] |= moved.astype(np.uint8)
    return torch.from_numpy(packed.reshape(-1)[: math.ceil(values.numel() * bits / 8)])


def unpack_bits(packed: Tensor, bits: int, count: int) -> Tensor:
    """As uint8 if they fit, and else as int32, on the device of `packed`."""
    if len(packed) != math.ceil(count * bits / 8):
        raise ValueError(f"{len(packed)} bytes cannot hold exactly {count} values of {bits} bits")
    if bits == 4 and packed.is_cpu:
        pairs = packed.numpy().astype("<u2")
        return torch.from_numpy(
            ((pairs | pairs << 4) & 0x0F0F).astype("<u2", copy=False).view(np.uint8)[:count]
        )
    period, size, _ = _pieces(bits)
    source = _in_rows(packed, size)
    values = source.new_zeros(len(source), period, dtype=torch.uint8 if bits <= 8 else torch.int32)
    if packed.is_cpu:
        arrays = source.numpy(), values.numpy()
        for start in range(0, len(source), _CHUNK // period):
            octets, numbers = (array[start : start + _CHUNK // period] for array in arrays)
            _unpack(octets.astype(numbers.dtype, copy=False), numbers, bits)
    else:
        _unpack(source.to(values.dtype), values, bits)
    return values.view(-1)[:count]


def _unpack(octets: Any, values: Any, bits: int) -> None:
    """For two arrays or two tensors of one type. NumPy is the faster on a CPU."""
    for value, byte, shift in _pieces(bits)[2]:
        values[:, value] |= octets[:, byte] >> shift if shift >= 0 else octets[:, byte] << -shift
    values &= (1 << bits) - 1
