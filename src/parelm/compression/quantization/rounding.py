"""Quantizes one matrix with error feedback, a group of inputs at a time. It minimizes ‖(W − Q)·X‖², given X·Xᵀ.

This is GPTQ in the form of LDLQ (Chee et al., 2023), which needs no inverse. A group's step is chosen when its
turn comes, from the values that feedback has left it, by what each trial would lose in the end.
"""

import math

import torch
from torch import Tensor

from parelm.compression.calibration.error_feedback import for_factoring, upper_factor
from parelm.core.devices import batch_items
from parelm.core.lazy_tensor import in_memory, row_chunks
from parelm.formats.base import Quantized
from parelm.formats.blocks import BlockFormat, Weighting
from parelm.formats.device_search import row_bytes, search_on_device

_FEWEST_DEVICE_ROWS = 1024
_BANDS = 8
_BAND_ROWS = 64  # A band is a multiple of these, which fill the search's vectors.


def activation_order(energy: Tensor, number_format: BlockFormat) -> Tensor:
    """The inputs with the largest Hessian diagonal go first, while many are left for their errors.

    Groups stay together, and so do the inputs of a code.
    """
    vector = number_format.vector
    energy = energy.view(-1, number_format.group // vector, vector).sum(2)
    groups = energy.sum(1).argsort(descending=True, stable=True)
    codes = groups[:, None] * energy.shape[1] + energy[groups].argsort(dim=1, descending=True, stable=True)
    return (codes[..., None] * vector + torch.arange(vector, device=energy.device)).flatten()


def error_feedback(
    hessian: Tensor, number_format: BlockFormat, damping: float, name: str = "a matrix"
) -> Weighting:
    """The factored Hessian of one input, for any matrices that read it in formats with these groups and codes.

    Their codes are searched where it is factored.
    """
    hessian, size, vector = for_factoring(hessian), number_format.group, number_format.vector
    order = activation_order(hessian.diagonal(), number_format)
    factor, groups = upper_factor(hessian.float(), damping, name, order), len(hessian) // size
    within = factor.view(groups, size, groups, size).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    code = torch.arange(size, device=factor.device) // vector
    of_codes = within * (code == code[:, None])
    inverses = torch.linalg.solve_triangular(within, torch.eye(size, device=factor.device), upper=True)
    feedback = torch.linalg.solve_triangular(of_codes, within - of_codes, upper=True, left=False)
    shares = factor.new_empty(size * groups * (groups + 1) // 2, size)
    for group, rows in enumerate(shares.split([size * (group + 1) for group in range(groups)])):
        start = group * size
        torch.mm(factor[:start, start : start + size], inverses[group], out=rows[:start])
        rows[start:] = feedback[group]
    costs = of_codes.square().sum(2)
    return Weighting(order, (costs / costs.mean(1, keepdim=True)).contiguous(), shares)


def _search(
    number_format: BlockFormat, matrix: Tensor, weighting: Weighting, kept: Tensor | None
) -> Quantized:
    if weighting.order.is_cpu:
        return number_format.search(matrix, weighting, kept)
    return search_on_device(number_format, matrix, weighting, kept)


def quantize_rows(
    matrix: Tensor, number_format: BlockFormat, weighting: Weighting, kept: Tensor | None = None
) -> Quantized:
    """In chunks, since an embedding matrix has very many. Where `kept` is False the value stays 0."""
    chunks, inputs = row_chunks(matrix), matrix.shape[1]
    if not weighting.order.is_cpu:
        rows_at_once = batch_items(weighting.order.device, _FEWEST_DEVICE_ROWS, row_bytes(inputs))
        chunks = row_chunks(matrix, rows_at_once * inputs)
    return Quantized.joined(
        [
            _search(number_format, in_memory(chunk), weighting, None if kept is None else kept[rows])
            for rows, chunk in chunks
        ]
    )


def quantize_both_ways(
    matrix: Tensor,
    number_format: BlockFormat,
    weighting: Weighting,
    output_hessian: Tensor,
    damping: float,
    kept: Tensor | None = None,
    name: str = "a matrix",
) -> Quantized:
    """Rows also make up for each other's errors. They take turns in bands, the costliest first."""
    device = weighting.order.device
    scale = output_hessian.diagonal().to(device).sqrt()
    scale = scale.clamp_min(1e-4 * float(scale.mean()) or 1.0)
    order = scale.argsort(descending=True, stable=True)
    # Damped as correlations, since rows differ in cost by orders of magnitude.
    correlations = output_hessian.to(device) / scale / scale[:, None]
    factor = upper_factor(correlations, damping, name, order) * scale[order, None]
    errors, parts = in_memory(matrix).to(device)[order], []
    kept = None if kept is None else kept.to(device)[order]
    band = _BAND_ROWS * math.ceil(len(order) / _BANDS / _BAND_ROWS)
    for start in range(0, len(order), band):
        here = slice(start, start + band)
        carried = factor[:start, here].T @ errors[:start]
        wanted = errors[here] + torch.linalg.solve_triangular(factor[here, here].T, carried, upper=False)
        parts.append(_search(number_format, wanted, weighting, None if kept is None else kept[here]))
        errors[here] -= parts[-1].values()
    return Quantized.joined(parts).take_rows(order.argsort())
