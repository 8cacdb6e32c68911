"""GGUF's IQ2 and IQ3 formats. Eight weights share a code: their signs, and one or two entries of a codebook."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from parelm.formats.base import Quantized
from parelm.formats.blocks import (
    Bytes,
    Codes,
    Grid,
    Search,
    SuperBlockFormat,
    Weighting,
    interleave,
    kernels,
    look_up,
    over_rows,
    table_on,
)

_TRIED_STEPS = 1.1 ** torch.arange(-4.0, 2.0)  # Relative to one that covers the group.


class Neighbors(NamedTuple):
    """A codebook's entries are a few points of a lattice. Each cell of that lists the entries nearest to it.

    Trying those alone takes a fraction of the time of trying all, and nearly always finds the same.
    """

    bounds: Tensor  # Midway between the magnitudes that the codebook uses.
    entries: Tensor  # [cells, 8 or 4, neighbors]
    indices: Tensor  # [cells, neighbors]

    @classmethod
    def of(cls, codebook: Tensor) -> "Neighbors":
        levels, count = codebook.unique(), len(codebook)
        cells = torch.cartesian_prod(*[levels] * codebook.shape[1])
        distances = cells.square().sum(1, keepdim=True) + codebook.square().sum(1) - 2 * cells @ codebook.T
        # They are whole numbers and often tie, so the index decides, as it does on every machine.
        indices = (
            (distances.int() * count + torch.arange(count)).topk(kernels().NEIGHBORS, largest=False).indices
        )
        return cls(
            (levels[1:] + levels[:-1]) / 2, codebook[indices].mT.to(torch.uint8).contiguous(), indices.int()
        )


class CodebookFormat(SuperBlockFormat):
    """From its lowest bit, a code holds the indices and then the signs. None of the values is 0."""

    vector, code_type, keeps_zeros = 8, torch.int32, False
    multiplier_range, multiplier_shift = (0, 15), 0.5
    entries_in_code: int
    index_bits: int
    even_signs: bool  # If so the eighth sign is not stored, and makes the number of negative ones even.

    def __init__(self) -> None:
        self.bits = self.entries_in_code * self.index_bits + (7 if self.even_signs else 8)
        self.scale_bytes = 2 + self.block // self.group // 2

    @functools.cached_property
    def codebook(self) -> Tensor:
        """[entries, 8 or 4], of magnitudes."""
        from gguf import quants

        decoder = getattr(quants, self.name.upper())
        decoder.init_grid()
        return torch.tensor(decoder.grid[0, 0])

    @functools.cached_property
    def _neighbors(self) -> Neighbors:
        return Neighbors.of(self.codebook)

    @functools.cached_property
    def _signs(self) -> Tensor:
        bits = torch.arange(128 if self.even_signs else 256)[:, None] >> torch.arange(8) & 1
        if self.even_signs:
            bits[:, 7] = bits.sum(1) % 2
        return 1.0 - 2 * bits

    def lowest_code(self, scales: Tensor) -> int:
        return 0

    def level(self, codes: Tensor) -> Tensor:
        mask = (1 << self.index_bits) - 1
        indices = torch.stack(
            [codes >> self.index_bits * at & mask for at in range(self.entries_in_code)], -1
        )
        signs = look_up(self._signs, codes >> self.index_bits * self.entries_in_code)
        return signs.mul_(look_up(self.codebook, indices).flatten(-2)).flatten(-2)

    def codes_of(self, indices: Tensor, is_negative: Tensor) -> Tensor:
        """From [..., entries of a code] and [..., inputs of a code]."""
        stored = is_negative[..., : 7 if self.even_signs else 8]
        fields = torch.cat([indices, stored.to(indices.dtype)], -1)
        return (fields * table_on(self._place_values, fields.device)).sum(-1).to(self.code_type)

    @functools.cached_property
    def _place_values(self) -> Tensor:
        first_sign = self.entries_in_code * self.index_bits
        return 2 ** torch.tensor([*range(0, first_sign, self.index_bits), *range(first_sign, self.bits)])

    @functools.cached_property
    def _covering_shares(self) -> Tensor:
        """A step that covers a group is the larger of these shares of its root mean square, and of its peak."""
        return 1 / torch.stack([self.codebook.square().mean().sqrt(), self.codebook.max()])

    def covering_grid(self, groups: Tensor) -> Grid:
        of_typical, of_peak = self._covering_shares.tolist()
        return Grid((of_typical * groups.square().mean(-1).sqrt()).maximum(of_peak * groups.abs().amax(-1)))

    @functools.cached_property
    def trials(self) -> Tensor:
        return _TRIED_STEPS[:, None] * self._covering_shares

    def tried_grids(self, group: Tensor) -> Tensor:
        return self.covering_grid(group).step[:, None, None] * table_on(_TRIED_STEPS, group.device)

    def encode(self, matrix: Tensor, scales: Tensor) -> Quantized:
        weighting = Weighting.without_feedback(torch.ones(matrix.shape[1]), self.group)
        search = self._blank_search(matrix.detach().float().cpu().contiguous(), weighting, None)
        steps = self.grid(scales.cpu()).step[None].contiguous()
        self._search(search._replace(trials=torch.empty(0, 2), grids=steps), None)
        return Quantized(self, search.codes.to(matrix.device), scales)

    def _search(self, search: Search, kept: Tensor | None) -> None:
        neighbors = map(Tensor.numpy, self._neighbors)
        over_rows(kernels().search_codebook, search, *neighbors, self.even_signs, self.index_bits)

    def _fields(self, codes: Codes) -> tuple[Codes, Codes]:
        """The indices and the signs of each block, in order."""
        shifts = self.index_bits * np.arange(self.entries_in_code, dtype=np.int32)
        indices = codes[..., None] >> shifts & (1 << self.index_bits) - 1
        return indices.reshape(*codes.shape[:2], -1), codes >> self.index_bits * self.entries_in_code


def _signs_and_multipliers(signs: Codes, scales: Bytes) -> Bytes:
    """[rows, blocks, groups, 4 bytes]: a group's four sets of seven signs, under its multiplier."""
    sets = signs.astype("<u4").reshape(*signs.shape[:2], -1, 4) << np.arange(0, 28, 7, dtype="<u4")
    words = np.bitwise_or.reduce(sets, axis=-1) | scales[..., :-2].astype("<u4") << 28
    return words[..., None].view(np.uint8)


class Iq2Xxs(CodebookFormat):
    name, group, multiplier_gain = "iq2_xxs", 32, 0.25
    entries_in_code, index_bits, even_signs = 1, 8, True

    def block_bytes(self, scales: Bytes, codes: Codes) -> list[Bytes]:
        indices, signs = self._fields(codes)
        words = _signs_and_multipliers(signs, scales)
        groups = np.concatenate([indices.astype(np.uint8).reshape(words.shape), words], -1)
        return [scales[..., -2:], groups.reshape(*codes.shape[:2], -1)]


class Iq2Xs(CodebookFormat):
    name, group, multiplier_gain = "iq2_xs", 16, 0.25
    entries_in_code, index_bits, even_signs = 1, 9, True

    def block_bytes(self, scales: Bytes, codes: Codes) -> list[Bytes]:
        words = codes.astype("<u2", order="C").view(np.uint8)
        return [scales[..., -2:], words, interleave(scales[..., :-2], 4, 1)]


class Iq2S(CodebookFormat):
    name, group, multiplier_gain = "iq2_s", 16, 0.25
    entries_in_code, index_bits, even_signs = 1, 10, False

    def block_bytes(self, scales: Bytes, codes: Codes) -> list[Bytes]:
        indices, signs = self._fields(codes)
        fields = indices.astype(np.uint8), signs.astype(np.uint8), interleave(indices >> 8, 2, 1)
        return [scales[..., -2:], *fields, interleave(scales[..., :-2], 4, 1)]


class Iq3Xxs(CodebookFormat):
    name, group, multiplier_gain = "iq3_xxs", 32, 0.5
    entries_in_code, index_bits, even_signs = 2, 8, True

    def block_bytes(self, scales: Bytes, codes: Codes) -> list[Bytes]:
        indices, signs = self._fields(codes)
        words = _signs_and_multipliers(signs, scales).reshape(*codes.shape[:2], -1)
        return [scales[..., -2:], indices.astype(np.uint8), words]


class Iq3S(CodebookFormat):
    name, group, multiplier_gain = "iq3_s", 32, 2.0
    entries_in_code, index_bits, even_signs = 2, 9, False

    def block_bytes(self, scales: Bytes, codes: Codes) -> list[Bytes]:
        indices, signs = self._fields(codes)
        fields = indices.astype(np.uint8), interleave(indices >> 8, 1, 1), signs.astype(np.uint8)
        return [scales[..., -2:], *fields, interleave(scales[..., :-2], 4, 1)]
