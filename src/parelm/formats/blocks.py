"""What GGUF's formats share: in each small group of inputs, value = step · level(code) + offset."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from parelm.core.background import on_threads
from parelm.formats.base import NumberFormat, Quantized

Bytes = NDArray[np.uint8]
Codes = NDArray[Any]  # Unsigned.

# How far past the outermost level a group's extreme is tried, in gaps between levels.
_PAST_LOWEST = torch.linspace(-1.2, 1.3, 14)
_PAST_HIGHEST = torch.linspace(-0.8, 1.0, 8)
_PAST_ENDS = torch.cartesian_prod(*[torch.linspace(-0.3, 0.7, 5)] * 2)
_PART_SIGNS = torch.tensor([[1.0], [-1.0]])
_SHARES_FOR_THREAD = 4  # So that a thread which starts late holds up no other.


class Grid(NamedTuple):
    step: Tensor
    offset: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Grid":
        return Grid(function(self.step), None if self.offset is None else function(self.offset))

    def stacked(self, dim: int) -> Tensor:
        return torch.stack([part for part in self if part is not None], dim)


class Weighting(NamedTuple):
    """How a search counts errors, on the device where it is to run.

    The inputs take turns in `order`. Each is quantized from its value plus a share of every earlier error, and the
    square of what it then loses counts by its cost. For each group in turn, `shares` has a row for every input up to
    the group's last. Without rows, no error is fed back.
    """

    order: Tensor  # [inputs]. A group's inputs are together, and so are those of a code.
    costs: Tensor  # [groups, inputs of a group]
    shares: Tensor  # [rows, inputs of a group]

    @classmethod
    def without_feedback(cls, importance: Tensor, group: int) -> "Weighting":
        costs = importance.float().cpu().reshape(-1, group).contiguous()
        return cls(torch.arange(costs.numel()), costs, torch.empty(0, group))


class Search(NamedTuple):
    """What the kernels read, and then the two arrays that they fill."""

    matrix: Tensor
    order: Tensor
    costs: Tensor
    shares: Tensor
    units: Tensor  # [parts, rows, blocks], signed as the step and the offset are.
    multipliers: Tensor  # Their lowest, highest, shift and gain. Empty if each group has floats of its own.
    trials: Tensor  # [trials, 1 or 2]
    grids: Tensor  # [parts, rows, groups]
    codes: Tensor


def kernels() -> ModuleType:
    """Imported late, because Numba takes a moment that most commands need not spend."""
    from parelm.formats import kernels

    return kernels


def over_rows(kernel: Callable[..., None], search: Search, *others: Any) -> None:
    """On as many threads as PyTorch has. Rows are independent, so their number changes no result."""
    rows, threads, lanes = len(search.matrix), torch.get_num_threads(), kernels().LANES
    arrays = tuple(tensor.numpy() for tensor in search)
    share = lanes * max(1, math.ceil(rows / lanes / (_SHARES_FOR_THREAD * threads)))
    on_threads(lambda at: kernel(at, min(at + share, rows), arrays, *others), range(0, rows, share))


def reciprocal(step: Tensor) -> Tensor:
    """0 for a step of 0, whose codes do not matter."""
    return torch.nan_to_num(1 / step, posinf=0.0, neginf=0.0)


def signed_peak(groups: Tensor, dim: int = -1) -> Tensor:
    lowest, highest = groups.amin(dim, keepdim=True), groups.amax(dim, keepdim=True)
    return torch.where(highest > -lowest, highest, lowest)


@functools.cache
def table_on(table: Tensor, device: torch.device) -> Tensor:
    """A constant is sent to a device once, since each copy would wait for it."""
    with torch.inference_mode(False):
        return table.to(device)


def look_up(values: Tensor, indices: Tensor) -> Tensor:
    """As `values[indices]`, which is slower, and `Tensor.take`, which has no kernel on MPS."""
    found = table_on(values, indices.device).index_select(0, indices.flatten().int())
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
    highest_offset = math.inf

    @abstractmethod
    def stored_scales(self, grid: Grid, units: Tensor | None = None) -> Tensor:
        """From a wanted grid [rows, groups] to the nearest that the format can store: [rows, blocks, ...]."""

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

    def to_nearest_level(self, scaled: Tensor) -> None:
        """Overwrites a vector of values in units of the step."""
        self.nearest(scaled)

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
            low = groups.amin(-1).clamp_max(self.highest_offset)
            return Grid((groups.amax(-1) - low) / highest, low)
        return Grid(signed_peak(groups)[..., 0] / lowest)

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
        unsigned = (quantized.codes.cpu() - self.lowest_code(quantized.scales)).numpy()
        unsigned = unsigned.view(np.uint8) if unsigned.dtype == np.int8 else unsigned
        fields = self.block_bytes(scales, unsigned.reshape(rows, blocks, -1))
        return np.concatenate(fields, -1).reshape(rows, -1)

    def search(self, matrix: Tensor, weighting: Weighting, kept: Tensor | None = None) -> Quantized:
        """The scales and codes that lose least, on the CPU. Where `kept` is False the value is 0."""
        matrix = matrix.detach().float().cpu()
        matrix = (matrix if kept is None else matrix * kept.cpu()).contiguous()
        units = self.settled_units(matrix)
        search = self._blank_search(matrix, weighting, units)
        self._search(search, kept)
        return Quantized(self, search.codes, self.stored_scales(Grid(*search.grids), units))

    def settled_units(self, matrix: Tensor) -> Tensor | None:
        """Those that a block's groups share. A search then tries only the steps that they can store."""
        return None

    def _blank_search(self, matrix: Tensor, weighting: Weighting, units: Tensor | None) -> Search:
        (rows, inputs), parts = matrix.shape, 1 + self.has_offset
        grids = torch.empty(parts, rows, inputs // self.group)
        codes = torch.empty(rows, inputs // self.vector, dtype=self.code_type)
        return Search(matrix, *weighting, torch.empty(parts, 0, 1), torch.empty(0), self.trials, grids, codes)

    @functools.cached_property
    def trials(self) -> Tensor:
        """The steps that are worth a try, as shares of a group's peak. Or of its range, with offsets in steps."""
        levels = self.levels
        if self.has_offset:
            below, above = _PAST_ENDS.T
            return torch.stack([1 / (levels[-1] + below + above), below], 1)
        gaps = levels.diff() if len(levels) > 2 else torch.ones(1)
        return (
            1
            / torch.cat([levels[0] - gaps[0] * _PAST_LOWEST, levels[-1] + gaps[-1] * _PAST_HIGHEST])[:, None]
        )

    def tried_grids(self, group: Tensor) -> Tensor:
        """From [rows, inputs] to [rows, parts, trials]."""
        trials = table_on(self.trials, group.device)
        if not self.has_offset:
            return (signed_peak(group) * trials[:, 0])[:, None]
        low = group.amin(1, keepdim=True).clamp_max(self.highest_offset)
        step = (group.amax(1, keepdim=True) - low) * trials[:, 0]
        return torch.stack([step, (low + step * trials[:, 1]).clamp_max(self.highest_offset)], 1)

    def storable(self, tried: Tensor, units: Tensor | None) -> Tensor:
        """The nearest grids that the format can store, under any settled `units` [rows, parts]."""
        largest = torch.finfo(torch.float16).max
        return tried.clamp(-largest, largest).half().float()

    @functools.cached_property
    def _level_tables(self) -> tuple[Any, Any]:
        levels = self.levels
        codes = self.nearest(torch.arange(float(levels[0]), float(levels[-1]) + 1)).to(self.code_type)
        if len(levels) > 2:
            levels = torch.cat([levels, (levels[1:] + levels[:-1]) / 2])
        return levels.numpy(), codes.numpy()

    def _search(self, search: Search, kept: Tensor | None) -> None:
        kept = torch.empty(0, 0) if kept is None else kept.cpu().float().contiguous()
        over_rows(kernels().search_levels, search, kept.numpy(), self.highest_offset, *self._level_tables)


class SuperBlockFormat(BlockFormat):
    """256 inputs. Stored scales are bytes: a multiplier for each group and the float16 unit, or with an offset
    both units and then both sets of multipliers."""

    block = 256
    multiplier_range: tuple[int, int]
    # A stored integer m stands for (m + shift) · gain.
    multiplier_shift, multiplier_gain = 0.0, 1.0
    highest_offset = 0.0
    # Of a block's units, so that its largest group may also take a step above the covering one.
    headroom = 1.0

    def settled_units(self, matrix: Tensor) -> Tensor:
        covering = self.covering_grid(self.grouped(matrix)).map(lambda part: part * self.headroom)
        return self.units(self.stored_scales(covering))

    def _blank_search(self, matrix: Tensor, weighting: Weighting, units: Tensor | None) -> Search:
        search = super()._blank_search(matrix, weighting, units)
        if units is None:
            return search
        multipliers = torch.tensor([*self.multiplier_range, self.multiplier_shift, self.multiplier_gain])
        signed = self._signed(units[..., None])[..., 0].permute(2, 0, 1).contiguous()
        return search._replace(units=signed, multipliers=multipliers)

    def _signed(self, parts: Tensor) -> Tensor:
        """Offsets are subtracted. The parts lie along the last dimension but one."""
        return parts * table_on(_PART_SIGNS, parts.device) if self.has_offset else parts

    def _integers(self, wanted: Tensor, units: Tensor) -> Tensor:
        ratios = self._signed(wanted) * reciprocal(units)[..., None] / self.multiplier_gain
        return ratios.sub_(self.multiplier_shift).round_().clamp_(*self.multiplier_range)

    def _meaning(self, integers: Tensor) -> Tensor:
        return self._signed((integers + self.multiplier_shift) * self.multiplier_gain)

    def storable(self, tried: Tensor, units: Tensor | None) -> Tensor:
        assert units is not None
        return units[..., None] * self._meaning(self._integers(tried, units))

    def stored_scales(self, grid: Grid, units: Tensor | None = None) -> Tensor:
        wanted = grid.map(lambda part: part.unflatten(1, (-1, self.block // self.group))).stacked(2)
        if units is None:
            lowest, highest = self.multiplier_range
            extreme = ((lowest or highest) + self.multiplier_shift) * self.multiplier_gain
            units = (signed_peak(self._signed(wanted))[..., 0] / extreme).half().float()
        integers = self._integers(wanted, units).to(torch.int8).view(torch.uint8).flatten(2)
        halves = units.half().contiguous().view(torch.uint8)
        return torch.cat([halves, integers] if self.has_offset else [integers, halves], -1)

    def units(self, scales: Tensor) -> Tensor:
        stored = scales[..., :4] if self.has_offset else scales[..., -2:]
        return stored.clone(memory_format=torch.contiguous_format).view(torch.float16).float()

    def multipliers(self, scales: Tensor) -> Tensor:
        integers = (scales[..., 4:] if self.has_offset else scales[..., :-2]).view(torch.int8).float()
        return self._meaning(integers.unflatten(-1, (1 + self.has_offset, -1)))
