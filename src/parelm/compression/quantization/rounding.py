"""Quantizes one matrix with error feedback, a group of inputs at a time. It minimizes ‖(W − Q)·X‖², given X·Xᵀ.

This is GPTQ in the form of LDLQ (Chee et al., 2023), which needs no inverse. A group's step is chosen when its
turn comes, from the values that feedback has left it, by what each trial would lose in the end.
"""

import torch
from torch import Tensor

from parelm.compression.calibration.error_feedback import upper_factor
from parelm.core.lazy_tensor import in_memory
from parelm.formats.base import Quantized
from parelm.formats.blocks import BlockFormat, Grid, Groups

_SPAN = 256  # Inputs that get the errors of all before them in one product.
_BANDS, _FEWEST_BAND_ROWS = 8, 32
_VALUES_AT_ONCE = 1 << 23  # Rows are independent, and an embedding matrix has very many.


def activation_order(energy: Tensor, number_format: BlockFormat) -> Tensor:
    """The inputs with the largest Hessian diagonal go first, while many are left for their errors.

    Groups stay together, and so do the inputs of a code.
    """
    vector = number_format.vector
    energy = energy.cpu().view(-1, number_format.group // vector, vector).sum(2)
    groups = energy.sum(1).argsort(descending=True, stable=True)
    codes = groups[:, None] * energy.shape[1] + energy[groups].argsort(dim=1, descending=True, stable=True)
    return (codes[..., None] * vector + torch.arange(vector)).flatten()


class Rounding:
    """The factored Hessian of one input, for any matrices that read it in formats with these groups and codes."""

    def __init__(
        self, hessian: Tensor, number_format: BlockFormat, damping: float, name: str = "a matrix"
    ) -> None:
        self._format, size, vector = number_format, number_format.group, number_format.vector
        self._name = name
        self._order = activation_order(hessian.diagonal(), number_format)
        self._factor = upper_factor(hessian.float(), damping, name, self._order)
        within = _diagonal_blocks(self._factor, size)
        of_codes = torch.zeros_like(within)
        for start in range(0, size, vector):
            code = slice(start, start + vector)
            of_codes[:, code, code] = within[:, code, code]
        self._inverses = torch.linalg.solve_triangular(within, torch.eye(size), upper=True)
        self._feedback = torch.linalg.solve_triangular(of_codes, within - of_codes, upper=True, left=False)
        costs = of_codes.square().sum(2)
        self._costs = costs / costs.mean(1, keepdim=True)

    def quantize(self, matrix: Tensor, kept: Tensor | None = None) -> Quantized:
        """On the CPU. Where `kept` is False the value stays 0."""
        step = max(1, _VALUES_AT_ONCE // matrix.shape[1])
        parts = [
            self._quantize_rows(in_memory(matrix[rows]).cpu(), None if kept is None else kept[rows].cpu())
            for rows in (slice(start, start + step) for start in range(0, len(matrix), step))
        ]
        codes, scales = map(torch.cat, zip(*parts, strict=True))
        return Quantized(self._format, codes, scales)

    def quantize_both_ways(
        self, matrix: Tensor, output_hessian: Tensor, damping: float, kept: Tensor | None = None
    ) -> Quantized:
        """Rows also make up for each other's errors. They take turns in bands, the costliest first."""
        scale = output_hessian.diagonal().cpu().sqrt()
        scale = scale.clamp_min(1e-4 * float(scale.mean()) or 1.0)
        order = scale.argsort(descending=True, stable=True)
        # Damped as correlations, since rows differ in cost by orders of magnitude.
        correlations = output_hessian.cpu() / scale / scale[:, None]
        factor = upper_factor(correlations, damping, self._name, order) * scale[order, None]
        errors, parts = in_memory(matrix).cpu()[order], []
        band = max(_FEWEST_BAND_ROWS, -(-len(order) // _BANDS))
        for start in range(0, len(order), band):
            here = slice(start, start + band)
            carried = factor[:start, here].T @ errors[:start]
            wanted = errors[here] + torch.linalg.solve_triangular(factor[here, here].T, carried, upper=False)
            parts.append(self.quantize(wanted, None if kept is None else kept.cpu()[order[here]]))
            errors[here] -= parts[-1].values()
        codes, scales = torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts])
        return Quantized(self._format, codes, scales).take_rows(order.argsort())

    def _quantize_rows(self, matrix: Tensor, kept: Tensor | None) -> tuple[Tensor, Tensor]:
        number_format, order, factor, size = self._format, self._order, self._factor, self._format.group
        matrix = matrix if kept is None else matrix * kept
        units = number_format.covering_units(matrix)
        # The values at first. Each group that is settled leaves its errors in their place.
        columns, keeps = matrix.T[order], None if kept is None else kept.T[order]
        codes, grids = [], []
        for start in range(0, len(columns), _SPAN):
            carried = factor[:start, start : start + _SPAN].T @ columns[:start]
            for at in range(start, min(start + _SPAN, len(columns)), size):
                index, here = at // size, slice(at, at + size)
                errors = carried[at - start : at - start + size].addmm_(
                    factor[start:at, here].T, columns[start:at]
                )
                groups = Groups(
                    torch.addmm(columns[here], self._inverses[index].T, errors)[None],
                    self._costs[index, None],
                    self._feedback[index, None],
                    None if keeps is None else keeps[None, here],
                )
                found, grid = self._search(groups, units[:, int(order[at]) // number_format.block])
                values = number_format.level(found[0].T).T * grid.step
                columns[here] -= values if grid.offset is None else values + grid.offset
                codes.append(found[0])
                grids.append(grid.stacked(0)[:, 0])
        grid = Grid(*torch.stack(grids, -1)[..., order[::size].argsort()])
        in_place = torch.cat(codes)[order[:: number_format.vector].argsort()].T
        return in_place.contiguous(), number_format.stored_scales(grid, units)

    def _search(self, groups: Groups, units: Tensor) -> tuple[Tensor, Grid]:
        number_format = self._format
        seen = groups if groups.kept is None else groups._replace(values=groups.values * groups.kept)
        trials = number_format.storable(number_format.trials(seen).map(lambda part: part[0]), units)
        return number_format.search(groups, trials.map(lambda part: part[None]))


def _diagonal_blocks(matrix: Tensor, size: int) -> Tensor:
    return torch.stack([matrix[at : at + size, at : at + size] for at in range(0, len(matrix), size)])
