"""The search of `kernels.py` in PyTorch's operators, for a GPU. It tries all of a codebook, and not only neighbors.

All rows and all trials of a group go at once, so the calls grow only with the inputs, and none waits for the device.
A group's values are [inputs, rows], and `within` [inputs, inputs] has the shares of the feedback among them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from parelm.formats.base import Quantized
from parelm.formats.blocks import BlockFormat, Grid, Weighting, look_up, reciprocal, table_on
from parelm.formats.codebooks import CodebookFormat

# For each row: the distances of a group's trials from a whole codebook, and the copies of its inputs.
_TRIAL_BYTES, _INPUT_BYTES = 100_000, 24


class _Found(NamedTuple):
    grid: Tensor  # [rows, parts]
    codes: Tensor  # [codes, rows]
    values: Tensor  # [inputs, rows]


def row_bytes(inputs: int) -> int:
    return _TRIAL_BYTES + _INPUT_BYTES * inputs


def search_on_device(
    number_format: BlockFormat, matrix: Tensor, weighting: Weighting, kept: Tensor | None = None
) -> Quantized:
    """As `BlockFormat.search`, on the device of `weighting`, which must have feedback."""
    (order, costs, shares), size = weighting, number_format.group
    matrix = matrix.detach().to(order.device).float()
    keep = None if kept is None else kept.to(matrix)
    matrix = matrix if keep is None else matrix * keep
    units = number_format.settled_units(matrix)
    # Each input's row holds its values until its turn, and then its errors.
    errors, keep = matrix.T[order].contiguous(), None if keep is None else keep.T[order]
    units_in_turn = None if units is None else units[:, order[::size] // number_format.block]
    grids, codes = [], []
    for group, rows in enumerate(shares.split([size * (group + 1) for group in range(len(costs))])):
        start, here = group * size, slice(group * size, (group + 1) * size)
        values = torch.addmm(errors[here], rows[:start].T, errors[:start]) if start else errors[here]
        tried = number_format.storable(
            number_format.tried_grids(values.T if keep is None else (values * keep[here]).T),
            None if units_in_turn is None else units_in_turn[:, group],
        )
        if isinstance(number_format, CodebookFormat):
            found = _best_entries(number_format, values, costs[group], rows[start:], tried[:, 0])
        else:
            own_keep = None if keep is None else keep[here]
            found = _best_levels(number_format, values, costs[group], rows[start:], tried, own_keep)
        errors[here].sub_(found.values)
        grids.append(found.grid)
        codes.append(found.codes)
    grid = Grid(*torch.stack(grids, 1)[:, order[::size].argsort()].unbind(2))
    in_place = torch.cat(codes).T[:, order[:: number_format.vector].argsort()].contiguous()
    return Quantized(number_format, in_place, number_format.stored_scales(grid, units))


def _best_levels(
    number_format: BlockFormat,
    values: Tensor,
    costs: Tensor,
    within: Tensor,
    tried: Tensor,
    keep: Tensor | None,
) -> _Found:
    """`tried` is [rows, parts, trials]. In units of its step, an input's error is its value less its level."""
    step, offset = tried[:, 0], tried[:, 1] if number_format.has_offset else 0.0
    centered = values[..., None] - offset
    scaled = (centered * reciprocal(step)).flatten(1)
    # Feedback from the values is one product, which leaves only that from the levels to the loop.
    levels = torch.addmm(scaled, within.T, scaled)
    for index, target in enumerate(levels):
        if index:
            target.addmv_(levels[:index].T, within[:index, index], alpha=-1)
        if keep is not None:
            target.view(step.shape).mul_(keep[index, :, None])
        number_format.to_nearest_level(target)
    levels = levels.view(-1, *step.shape)
    errors = torch.addcmul(centered, levels, step, value=-1).flatten(1)
    losses = costs @ torch.addmm(errors, within.T, errors).square_()
    best = losses.view(step.shape).argmin(1, keepdim=True)
    grid = tried.gather(2, best[:, None].expand(-1, tried.shape[1], 1))[..., 0]
    levels = levels.gather(2, best.expand(len(levels), -1, 1))[..., 0]
    found = levels * grid[:, 0]
    found = found.add_(grid[:, 1]) if number_format.has_offset else found
    return _Found(grid, number_format.nearest(levels).to(number_format.code_type), found)


def _best_entries(
    number_format: CodebookFormat, values: Tensor, costs: Tensor, within: Tensor, steps: Tensor
) -> _Found:
    """`steps` is [rows, trials]. One is chosen with no feedback within the group, as in the kernel."""
    _, sizes = _signs_and_sizes(number_format, values, costs)
    losses = _distances(number_format, sizes[..., None] * reciprocal(steps), costs).amin(2).sum(0)
    step = steps.gather(1, (losses.view(steps.shape) * steps.square()).argmin(1, keepdim=True))
    inverse, found, signs, indices = reciprocal(step[:, 0]), torch.empty_like(values), [], []
    for start in range(0, len(values), number_format.vector):
        here = slice(start, start + number_format.vector)
        target = values[here]
        if start:
            target = torch.addmm(target, within[:start, here].T, values[:start] - found[:start])
        sign, sizes = _signs_and_sizes(number_format, target, costs[here])
        index = _distances(number_format, sizes * inverse, costs[here]).argmin(2)
        found[here] = look_up(number_format.codebook, index).mT.flatten(0, 1) * sign * step[:, 0]
        signs.append(sign)
        indices.append(index)
    return _Found(step, number_format.codes_of(torch.stack(indices).mT, torch.stack(signs).mT < 0), found)


def _signs_and_sizes(number_format: CodebookFormat, values: Tensor, costs: Tensor) -> tuple[Tensor, Tensor]:
    """A size is sign · value. If a code's negative signs must be even, the one that matters least gives way."""
    signs = torch.ones_like(values).masked_fill_(values < 0, -1)
    if number_format.even_signs:
        by_code, pulls = (
            part.unflatten(0, (-1, number_format.vector)) for part in (signs, values.abs() * costs[:, None])
        )
        weakest = pulls.argmin(1, keepdim=True)
        by_code.scatter_(1, weakest, by_code.gather(1, weakest) * by_code.prod(1, keepdim=True))
    return signs, signs * values


def _distances(number_format: CodebookFormat, scaled: Tensor, costs: Tensor) -> Tensor:
    """From [inputs, ...] to [runs of inputs, all else, entries]: weighted squares, less a run's own square."""
    codebook = table_on(number_format.codebook, scaled.device)
    weighted = costs.view(-1, codebook.shape[1], 1) * codebook.T
    runs = scaled.flatten(1).unflatten(0, (len(weighted), -1)).mT
    return torch.baddbmm((weighted * codebook.T).sum(1, keepdim=True), runs, weighted, alpha=-2)
