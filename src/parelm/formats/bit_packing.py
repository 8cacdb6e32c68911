"""Integers of any width up to 16 bits, packed end to end."""

import math

import numpy as np
import torch
from torch import Tensor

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
