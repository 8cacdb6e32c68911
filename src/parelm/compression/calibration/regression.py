"""Least squares that keeps only as much of its fit as holds on tokens that it has not seen."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from parelm.compression.calibration.error_feedback import factor_in_place, for_factoring, typical_energy
from parelm.layers.products import Factor, product, rough_product

_HELD_OUT = 8  # One token in so many, from the end of each batch.
_RIDGE = 1e-5
_RIDGE_PER_INPUT = 8.0  # In tokens. What quantization has lost is mostly noise, which no fit should follow.
_ALWAYS_FITTED = 2048  # Inputs.
_NARROWEST_BAND = 192
_PROBES = 256
# What a direction must explain to count, relative to what it would explain of pure noise.
_THRESHOLDS = (0.0, 0.01, 0.03, 0.1, 0.3, 0.6, 1.0, 1.5, 2.5, 5.0, 1e9)


def summed_products(left: Tensor, right: Tensor) -> Tensor:
    """leftᵀ·right, of [tokens, ...] each."""
    columns = right.T.contiguous()
    return product(columns if left is right else left.T.contiguous(), columns)


def add_gram(total: Tensor | None, x: Tensor) -> Tensor:
    """Adds xᵀ·x in place. Only the bands from the diagonal on are multiplied, which saves up to half."""
    width = x.shape[1]
    total = x.new_zeros(width, width) if total is None else total
    columns, band = Factor(x.T, width), max(_NARROWEST_BAND, width // 8)
    for start in range(0, width, band):
        stop = start + band
        products = columns.times(columns, slice(start, stop), slice(start, None))
        total[start:stop, start:] += products
        total[stop:, start:stop] += products[:, band:].T
    return total


def ridge_regress(
    batches: Iterable[tuple[Tensor, Tensor]], matrix: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """As `regress`, for a weak relation. It takes one Cholesky factor, and so suits wide layers.

    The fit is shrunk toward the best multiple of `matrix`, since quantization changes a branch's gain as a whole.
    """
    hessian: Any = None
    cross: Any = None
    tokens = 0
    for x, y in batches:
        hessian, tokens = add_gram(hessian, x), tokens + len(x)
        products = rough_product(x.T, y.T)
        cross = products if cross is None else cross.add_(products)
    hessian /= tokens
    cross /= tokens
    if not (hessian.diagonal().isfinite().all() and cross.isfinite().all()):
        return torch.zeros_like(cross.T), hessian
    prior = torch.zeros_like(cross.T) if matrix is None else _best_gain(matrix, hessian, cross) * matrix
    # With so few tokens, the fit would gain far less than its time could elsewhere.
    if len(hessian) > max(tokens, _ALWAYS_FITTED):
        return prior, hessian
    damped = for_factoring(hessian).clone()
    energy = hessian.diagonal()
    ridge = (_RIDGE_PER_INPUT * len(energy) / tokens + _RIDGE) * (energy + _RIDGE * typical_energy(hessian))
    lower, failed = factor_in_place(damped, ridge.to(damped.device))
    if failed:
        return prior, hessian
    halfway = torch.linalg.solve_triangular(
        lower, cross.addcmul_(ridge[:, None], prior.T).to(lower.device), upper=False
    )
    return torch.linalg.solve_triangular(lower.T, halfway, upper=True).T.to(hessian.device), hessian


def _best_gain(matrix: Tensor, hessian: Tensor, cross: Tensor) -> float:
    """g with y ≈ g·x·matrixᵀ. The energy of many outputs is estimated from random sums of them (Hutchinson)."""
    probes = matrix
    if len(matrix) > _PROBES:
        signs = torch.randint(2, (_PROBES, len(matrix)), generator=torch.Generator().manual_seed(0))
        probes = (2 * signs - 1).to(matrix) @ matrix / _PROBES**0.5
    energy = float((product(probes, hessian) * probes).sum())
    return float((matrix * cross.T).sum()) / energy if energy > 0 else 0.0


def regress(batches: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """From batches of x [tokens, inputs] and y [tokens, outputs]: B with y ≈ x·Bᵀ, and the mean of x·xᵀ.

    Each principal direction of x is shrunk by how little it explains, in the manner of James and Stein.
    """
    sums: list[Tensor] = []
    energy, tokens = 0.0, 0
    for x, y in batches:
        cut = len(x) - len(x) // _HELD_OUT
        parts = (x[:cut], y[:cut]), (x[cut:], y[cut:])
        products = [summed_products(left, pair[0]) for pair in parts for left in pair]
        sums = [old.add_(new) for old, new in zip(sums, products, strict=True)] if sums else products
        energy, tokens = energy + float(y.square().sum()), tokens + len(x)
    products_of_x, cross, held_hessian, held_cross = (total.cpu() for total in sums)
    hessian = (sums[0] + sums[2]) / tokens
    if not (hessian.isfinite().all() and cross.isfinite().all()):
        return torch.zeros_like(sums[1]), hessian

    # Inputs differ in size by orders of magnitude, which float32's eigenvectors would not survive.
    unit = (products_of_x.diagonal() + 1e-6 * products_of_x.diagonal().median() + 1e-20).rsqrt()
    values, vectors = torch.linalg.eigh(products_of_x * unit * unit[:, None])
    whitening = unit[:, None] * vectors * (values.clamp_min(0) + _RIDGE).rsqrt()
    fit = cross @ whitening
    explained = fit.square().sum(0).clamp_min(1e-30)
    shrinks = (1 - torch.tensor(_THRESHOLDS)[:, None] * energy / tokens / explained).clamp_min(0)
    spread = (fit.T @ fit) * (whitening.T @ held_hessian @ whitening)
    errors = ((shrinks @ spread) * shrinks).sum(1) - 2 * shrinks @ (fit * (held_cross @ whitening)).sum(0)
    return ((fit * shrinks[errors.argmin()]) @ whitening.T).to(hessian.device), hessian
