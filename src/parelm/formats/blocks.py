"""What GGUF's formats share: in each small group of inputs, value = step · level(code) + offset."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from parelm.formats.base import NumberFormat, Quantized

Bytes = NDArray[np.uint8]
Codes = NDArray[np.int32]

# How far past the outermost level a group's extreme is tried, in gaps between levels.
_PAST_LOWEST = torch.linspace(-1.2, 1.3, 14)
_PAST_HIGHEST = torch.linspace(-0.8, 1.0, 8)
_PAST_ENDS = torch.cartesian_prod(*[torch.linspace(-0.3, 0.7, 5)] * 2)
_SEARCH_CHUNK = 1 << 20  # Values.
_FEWEST_FOR_THREAD = 1 << 12  # Values.


class Grid(NamedTuple):
    step: Tensor
    offset: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Grid":
        return Grid(function(self.step), None if self.offset is None else function(self.offset))

    def stacked(self, dim: int) -> Tensor:
        return torch.stack([part for part in self if part is not None], dim)


class Groups(NamedTuple):
    """Groups of inputs to search, on the CPU. `kernels` says what they mean."""

    values: Tensor  # [groups, inputs, rows]
    costs: Tensor  # [groups, inputs]
    feedback: Tensor | None = None  # [groups, inputs, inputs]
    kept: Tensor | None = None  # As `values`. Where it is False the level is 0.

    def arrays(self) -> list[Any]:
        """All but `kept`, as the kernels take them."""
        count, size = self.costs.shape
        feedback = torch.empty(count, 0, size) if self.feedback is None else self.feedback
        return [tensor.contiguous().numpy() for tensor in (self.values, self.costs, feedback)]


def kernels() -> ModuleType:
    """Imported late, because Numba takes a moment that most commands need not spend."""
    from parelm.formats import kernels

    return kernels


def over_rows(kernel: Callable[..., None], values: Any, *others: Any) -> None:
    """On as many threads as PyTorch has. Rows are independent, so their number changes no result."""
    rows, tile = values.shape[2], kernels().TILE
    threads = min(torch.get_num_threads(), values.size // _FEWEST_FOR_THREAD)
    if threads <= 1:
        kernel(0, rows, values, *others)
        return
    share = tile * math.ceil(rows / threads / tile)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda at: kernel(at, min(at + share, rows), values, *others), range(0, rows, share)))


def reciprocal(step: Tensor) -> Tensor:
    """0 for a step of 0, whose codes do not matter."""
    return torch.nan_to_num(1 / step, posinf=0.0, neginf=0.0)


def signed_peak(groups: Tensor, dim: int = -1) -> Tensor:
    lowest, highest = groups.amin(dim, keepdim=True), groups.amax(dim, keepdim=True)
    return torch.where(highest > -lowest, highest, lowest)


def look_up(values: Tensor, indices: Tensor) -> Tensor:
    """As `values[indices]`, which is slower, and `Tensor.take`, which has no kernel on MPS."""
    found = values.to(indices.device).index_select(0, indices.flatten().int())
    return found.view(*indices.shape, *values.shape[1:])


def interleave(codes: NDArray[np.integer], bits: int, stride: int) -> Bytes:
    """GGUF's packing of small fields: each byte takes fields that lie `stride` apart, lowest bits first."""
    fields = (codes.astype(np.uint8) & ((1 << bits) - 1)).reshape(*codes.shape[:-1], -1, 8 // bits, stride)
    packed = fields[..., 0, :].astype(np.uint8)
    for index in range(1, 8 // bits):
        packed |= fields[..., index, :] << (bits * index)
    return packed.reshape(*codes.shape[:-1], -1)


class BlockFormat(NumberFormat):
    """A block's step and offset are float16 `units`, perhaps times a multiplier for each of its groups."""

    block = 32
    group = 32  # Inputs that share a step.
    scale_bytes = 2  # For each block.
    has_offset = False
    headroom = (
        1.0  # Of a block's units, so that its largest group may also take a step above the covering one.
    )

    @abstractmethod
    def stored_scales(self, grid: Grid, units: Tensor | None = None) -> Tensor:
        """From a wanted grid [rows, groups] to the nearest that the format can store: [rows, blocks, ...]."""

    @abstractmethod
    def storable(self, grid: Grid, units: Tensor) -> Grid:
        """The nearest to steps and offsets [trials, rows], in blocks whose `units` [rows, parts] are settled."""

    @abstractmethod
    def units(self, scales: Tensor) -> Tensor:
        """[rows, blocks, parts], as float32. The parts are for the step and for any offset."""

    @abstractmethod
    def multipliers(self, scales: Tensor) -> Tensor:
        """[rows, blocks, parts, groups in a block], as float32."""

    @abstractmethod
    def block_bytes(self, scales: Bytes, codes: Codes) -> list[Bytes]:
        """The fields of each block in GGUF's order, from the bytes of its scales and its unsigned codes."""

    def grid(self, scales: Tensor) -> Grid:
        """[rows, groups], as float32."""
        parts = self.units(scales)[..., None] * self.multipliers(scales)
        return Grid(*(part.flatten(1) for part in parts.unbind(2)))

    def nearest(self, scaled: Tensor) -> Tensor:
        """Codes, as floats, for values in units of the step. It may overwrite `scaled`."""
        lowest = 0 if self.has_offset else -(1 << (self.bits - 1))
        return scaled.round_().clamp_(lowest, lowest + (1 << self.bits) - 1)

    def level(self, codes: Tensor) -> Tensor:
        """[rows, inputs], from the codes of a matrix."""
        return codes.float()

    @functools.cached_property
    def levels(self) -> Tensor:
        """In order. Of a range of whole numbers, only its ends."""
        return self.nearest(torch.tensor([-1e4, 1e4]))

    def lowest_code(self, scales: Tensor) -> Tensor | int:
        return 0 if self.has_offset else super().lowest_code(scales)

    def byte_cost(self, rows: int, columns: int) -> int:
        return rows * columns // self.block * (self.scale_bytes + self.block // self.vector * self.bits // 8)

    def grouped(self, matrix: Tensor) -> Tensor:
        return matrix.reshape(len(matrix), matrix.shape[1] // self.group, self.group)

    def covering_grid(self, groups: Tensor) -> Grid:
        """For [rows, groups, inputs]."""
        lowest, highest = float(self.levels[0]), float(self.levels[-1])
        if self.has_offset:
            low = self._storable_offset(groups.amin(-1))
            return Grid((groups.amax(-1) - low) / highest, low)
        return Grid(signed_peak(groups)[..., 0] / lowest)

    def covering_units(self, matrix: Tensor) -> Tensor:
        """Settled before a search, which then tries only the steps that they can store."""
        covering = self.covering_grid(self.grouped(matrix)).map(lambda part: part * self.headroom)
        return self.units(self.stored_scales(covering))

    def quantize(self, matrix: Tensor) -> Quantized:
        return self.encode(matrix, self.stored_scales(self.covering_grid(self.grouped(matrix.float()))))

    def encode(self, matrix: Tensor, scales: Tensor) -> Quantized:
        step, offset = self.grid(scales)
        groups = self.grouped(matrix) if offset is None else self.grouped(matrix) - offset[..., None]
        codes = self.nearest(groups * reciprocal(step)[..., None])
        return Quantized(self, codes.to(self.code_type).reshape(matrix.shape), scales)

    def dequantize(self, quantized: Quantized) -> Tensor:
        step, offset = self.grid(quantized.scales)
        values = self.grouped(self.level(quantized.codes)).mul_(step[..., None])
        return (values if offset is None else values.add_(offset[..., None])).flatten(1)

    def gguf_bytes(self, quantized: Quantized) -> Bytes:
        """[rows, bytes]."""
        rows, blocks = quantized.scales.shape[:2]
        scales = quantized.scales.cpu().contiguous().numpy().reshape(rows, blocks, -1).view(np.uint8)
        unsigned = (quantized.codes.cpu().int() - self.lowest_code(quantized.scales)).numpy()
        fields = self.block_bytes(scales, unsigned.reshape(rows, blocks, -1))
        return np.concatenate(fields, -1).reshape(rows, -1)

    def trials(self, groups: Groups) -> Grid:
        """The steps and offsets that are worth a try: [groups, trials, rows]."""
        levels, values = self.levels, groups.values
        if self.has_offset:
            low, (below, above) = self._storable_offset(values.amin(1, keepdim=True)), _PAST_ENDS.T[..., None]
            step = (values.amax(1, keepdim=True) - low) / (levels[-1] + below + above)
            return Grid(step, self._storable_offset(low + below * step))
        gaps = levels.diff() if len(levels) > 2 else torch.ones(1)
        peaks = torch.cat([levels[0] - gaps[0] * _PAST_LOWEST, levels[-1] + gaps[-1] * _PAST_HIGHEST])
        return Grid(signed_peak(values, 1) / peaks[:, None])

    def search(self, groups: Groups, trials: Grid) -> tuple[Tensor, Grid]:
        """The codes [groups, codes, rows] and the grid [groups, rows] of the trials that lose least."""
        count, _, rows = groups.values.shape
        choices = torch.empty(count, rows, dtype=torch.int64)
        codes = self._search(groups, trials.map(Tensor.contiguous), choices)
        return codes, trials.map(lambda part: part.gather(1, choices[:, None])[:, 0])

    def _search(self, groups: Groups, trials: Grid, choices: Tensor) -> Tensor:
        absent = torch.empty(len(choices), 0, choices.shape[1])
        offsets = absent if trials.offset is None else trials.offset
        kept = absent if groups.kept is None else groups.kept.float().contiguous()
        found = torch.empty(groups.values.shape)
        others = trials.step, offsets, kept, self.levels, found, choices
        over_rows(kernels().search_levels, *groups.arrays(), *map(Tensor.numpy, others))
        return self.nearest(found).to(self.code_type)

    def as_groups(self, matrix: Tensor, costs: Tensor) -> Groups:
        values = matrix.detach().float().cpu().T.reshape(-1, self.group, len(matrix)).contiguous()
        return Groups(values, costs.float().cpu().view(-1, self.group))

    def search_scales(self, matrix: Tensor, importance: Tensor) -> Tensor:
        """The scales with the least squared error, where each input's error counts by its `importance`."""
        scales = []
        for chunk in matrix.split(max(1, _SEARCH_CHUNK // matrix.shape[1])):
            groups = self.as_groups(chunk, importance)
            scales.append(self.stored_scales(self.search(groups, self.trials(groups))[1].map(Tensor.t)))
        return torch.cat(scales).to(matrix.device)

    def search_codes(self, matrix: Tensor, importance: Tensor) -> Quantized:
        """On the CPU. As `search_scales`, but among the storable steps alone, and the codes also heed `importance`."""
        matrix = matrix.detach().float().cpu()
        groups, units = self.as_groups(matrix, importance), self.covering_units(matrix)
        of_groups = units.repeat_interleave(self.block // self.group, 1).transpose(0, 1).flatten(0, 1)
        trials = self.storable(
            self.trials(groups).map(lambda part: part.transpose(0, 1).flatten(1)), of_groups
        )
        codes, grid = self.search(
            groups, trials.map(lambda part: part.unflatten(1, (-1, len(matrix))).transpose(0, 1))
        )
        return Quantized(
            self, codes.flatten(0, 1).T.contiguous(), self.stored_scales(grid.map(Tensor.t), units)
        )

    def _storable_offset(self, offset: Tensor) -> Tensor:
        """The nearest offset of a sign that the format can store."""
        return offset


class SuperBlockFormat(BlockFormat):
    """256 inputs. Stored scales are bytes: a multiplier for each group and the float16 unit, or with an offset
    both units and then both sets of multipliers."""

    block = 256
    multiplier_range: tuple[int, int]
    # A stored integer m stands for (m + shift) · gain.
    multiplier_shift, multiplier_gain = 0.0, 1.0

    def _storable_offset(self, offset: Tensor) -> Tensor:
        return offset.clamp_max(0)

    def _signed(self, parts: Tensor) -> Tensor:
        """Offsets are subtracted. The parts lie along the last dimension but one."""
        return parts * parts.new_tensor([[1], [-1]]) if self.has_offset else parts

    def _integers(self, wanted: Tensor, units: Tensor) -> Tensor:
        ratios = self._signed(wanted) * reciprocal(units)[..., None] / self.multiplier_gain
        return ratios.sub_(self.multiplier_shift).round_().clamp_(*self.multiplier_range)

    def _meaning(self, integers: Tensor) -> Tensor:
        return self._signed((integers + self.multiplier_shift) * self.multiplier_gain)

    def stored_scales(self, grid: Grid, units: Tensor | None = None) -> Tensor:
        wanted = grid.map(lambda part: part.unflatten(1, (-1, self.block // self.group))).stacked(2)
        if units is None:
            lowest, highest = self.multiplier_range
            extreme = ((lowest or highest) + self.multiplier_shift) * self.multiplier_gain
            units = (signed_peak(self._signed(wanted))[..., 0] / extreme).half().float()
        integers = self._integers(wanted, units).to(torch.int8).view(torch.uint8).flatten(2)
        halves = units.half().contiguous().view(torch.uint8)
        return torch.cat([halves, integers] if self.has_offset else [integers, halves], -1)

    def storable(self, grid: Grid, units: Tensor) -> Grid:
        parts = self._meaning(self._integers(grid.map(Tensor.t).stacked(1), units)) * units[..., None]
        return Grid(*parts.permute(1, 2, 0))

    def units(self, scales: Tensor) -> Tensor:
        stored = scales[..., :4] if self.has_offset else scales[..., -2:]
        return stored.clone(memory_format=torch.contiguous_format).view(torch.float16).float()

    def multipliers(self, scales: Tensor) -> Tensor:
        integers = (scales[..., 4:] if self.has_offset else scales[..., :-2]).view(torch.int8).float()
        return self._meaning(integers.unflatten(-1, (1 + self.has_offset, -1)))
