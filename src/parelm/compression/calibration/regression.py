"""Least squares that keeps only as much of its fit as holds on tokens that it has not seen."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from parelm.compression.calibration.error_feedback import (
    diagonal_blocks,
    energies,
    factor_in_place,
    for_factoring,
    typical_energy,
)
from parelm.layers.products import Factor, product

_HELD_OUT = 8  # One token in so many, from the end of each batch.
_RIDGE = 1e-5
_RIDGE_PER_INPUT = 8.0  # In tokens. What quantization has lost is mostly noise, which no fit should follow.
_ALWAYS_FITTED = 2048  # Inputs.
_NARROWEST_BAND = 192
_PROBES = 64
# What a direction must explain to count, relative to what it would explain of pure noise.
_THRESHOLDS = (0.0, 0.01, 0.03, 0.1, 0.3, 0.6, 1.0, 1.5, 2.5, 5.0, 1e9)


def summed_products(left: Tensor, right: Tensor) -> Tensor:
    """leftᵀ·right, of [tokens, ...] each."""
    columns = right.T.contiguous()
    return product(columns if left is right else left.T.contiguous(), columns)


class Gram:
    """Sums xᵀ·x over batches. Only the bands from the diagonal on are multiplied, which saves up to half.

    With a `block`, it keeps only the diagonal blocks of that width, one under the other: [inputs, block].
    """

    def __init__(self, block: int | None = None) -> None:
        self._block, self._total, self.tokens = block, torch.empty(0), 0

    def add(self, x: Tensor) -> Factor:
        """Returns xᵀ, for another product."""
        width = x.shape[1]
        if not self.tokens:
            self._total = x.new_zeros(width, min(width, self._block or width))
        columns, self.tokens = Factor(x.T, width), self.tokens + len(x)
        for first, block in diagonal_blocks(self._total):
            for start, stop in _bands(len(block)):
                rows, others = slice(first + start, first + stop), slice(first + start, first + len(block))
                columns.add_times(block[start:stop, start:], columns, rows, others)
        return columns

    def total(self) -> Tensor:
        """The sum itself, and no copy."""
        for _, block in diagonal_blocks(self._total):
            for start, stop in _bands(len(block)):
                block[stop:, start:stop] = block[start:stop, stop:].T
        return self._total


def _bands(width: int) -> list[tuple[int, int]]:
    band = max(_NARROWEST_BAND, width // 8)
    return [(start, min(start + band, width)) for start in range(0, width, band)]


def ridge_regress(
    batches: Iterable[tuple[Tensor, Tensor]], matrix: Tensor, tokens: int
) -> tuple[Tensor, Tensor]:
    """As `regress`, for a weak relation. It takes one Cholesky factor, and so suits wide layers.

    The fit is shrunk toward the best multiple of `matrix`, since quantization changes a branch's gain as a whole.
    With fewer `tokens` than inputs, most of a wide layer's Hessian would be noise. It then gets only that gain, and
    only the Hessian's diagonal blocks.
    """
    is_fitted = matrix.shape[1] <= max(tokens, _ALWAYS_FITTED)
    gram, gain = Gram(None if is_fitted else _ALWAYS_FITTED), _Gain(matrix)
    cross = matrix.new_zeros(matrix.shape[::-1] if is_fitted else 0)
    for x, y in batches:
        columns = gram.add(x)
        gain.add(x, y)
        if is_fitted:
            columns.add_times(cross, columns.partner(y.T))
    hessian, cross = gram.total().div_(tokens), cross.div_(tokens)
    energy = energies(hessian)
    if not (energy.isfinite().all() and math.isfinite(gain.best)):
        return torch.zeros_like(matrix), hessian
    prior = gain.best * matrix
    if not is_fitted:
        return prior, hessian
    damped = for_factoring(hessian).clone()
    ridge = (_RIDGE_PER_INPUT * len(energy) / tokens + _RIDGE) * (energy + _RIDGE * typical_energy(hessian))
    lower, failed = factor_in_place(damped, ridge.to(damped.device))
    if failed:
        return prior, hessian
    halfway = torch.linalg.solve_triangular(
        lower, cross.addcmul_(ridge[:, None], prior.T).to(lower.device), upper=False
    )
    return torch.linalg.solve_triangular(lower.T, halfway, upper=True).T.to(hessian.device), hessian


class _Gain:
    """g with y ≈ g·x·matrixᵀ. Many outputs are stood for by random sums of them (Hutchinson)."""

    def __init__(self, matrix: Tensor) -> None:
        self._signs = torch.eye(min(len(matrix), _PROBES), device=matrix.device)
        if len(matrix) > _PROBES:
            generator = torch.Generator(matrix.device).manual_seed(0)
            signs = torch.randint(2, (_PROBES, len(matrix)), generator=generator, device=matrix.device)
            self._signs = (2 * signs - 1).to(matrix)
        self._probes, self._sums = self._signs @ matrix, matrix.new_zeros(2)

    def add(self, x: Tensor, y: Tensor) -> None:
        outputs = product(x, self._probes)
        self._sums += torch.stack([(outputs * product(y, self._signs)).sum(), outputs.square().sum()])

    @property
    def best(self) -> float:
        agreement, energy = self._sums.tolist()
        return agreement / energy if energy else 0.0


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
