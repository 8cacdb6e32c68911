"""Error feedback: a matrix is changed a column at a time, and each error is spread over the columns to come.

This is the core of GPTQ and SparseGPT (Frantar et al., 2023). It minimizes ‖(W − W′)·X‖², given H = X·Xᵀ.
"""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from parelm.core.errors import RunError
from parelm.layers.products import product

log = logging.getLogger(__name__)

SPAN = 128  # Inputs whose errors are passed on to the rest in one product.
_PANEL = 256
_MOST_DAMPING = 1e12  # No sum of squares needs so much.


def diagonal_blocks(hessian: Tensor) -> list[tuple[int, Tensor]]:
    """Each with its first input. A Hessian that is not square holds only those, one under the other."""
    width = max(1, hessian.shape[1])
    starts = range(0, len(hessian), width)
    return [(start, hessian[start : start + width, : len(hessian) - start]) for start in starts]


def energies(hessian: Tensor) -> Tensor:
    """Its diagonal."""
    return torch.cat([hessian.new_empty(0), *(block.diagonal() for _, block in diagonal_blocks(hessian))])


def typical_energy(hessian: Tensor) -> float:
    """The mean square of an input. A few huge inputs are common, and must not set the damping of all."""
    energy = energies(hessian)
    return float(energy.clamp_max(10 * energy.median()).mean() or energy.mean()) or 1.0


def for_factoring(hessian: Tensor) -> Tensor:
    """MPS has misread strided matrices in its triangular solver, and it shares the CPU's memory anyway."""
    return hessian.cpu() if hessian.is_mps else hessian


def upper_factor(hessian: Tensor, damping: float, name: str, order: Tensor | None = None) -> Tensor:
    """V, upper triangular and placed `for_factoring`, with V·Vᵀ the damped Hessian of the inputs in `order`.

    An error in input i costs Vᵢᵢ² times its square, once all later inputs have made up for it. Damping rises until
    there is a factor.
    """
    hessian = for_factoring(hessian)
    typical, tried = typical_energy(hessian), damping
    # Cholesky's factor of the matrix back to front is V back to front.
    backward = torch.arange(len(hessian), device=hessian.device) if order is None else order
    backward = backward.flip(0).to(hessian.device)
    while True:
        lower, failed = factor_in_place(
            hessian[backward].gather(1, backward.expand(len(backward), -1)), tried * typical
        )
        if not failed and lower.diagonal().min() ** 2 > 1e-5 * typical:
            break
        if tried > _MOST_DAMPING:
            raise RunError(
                f"The Hessian of {name} has no factor at any damping. Check the model with `parelm eval`."
            )
        tried = max(10 * tried, 1e-4)
    if tried != damping:
        log.warning(
            "%s: its inputs are too alike, so damping was raised to %g. More varied text would help",
            name,
            tried,
        )
    return lower.flip(0, 1)


def factor_in_place(symmetric: Tensor, ridge: float | Tensor) -> tuple[Tensor, bool]:
    """Cholesky's lower factor, with `ridge` added to the diagonal, and whether it failed.

    By panels, so that most of the work is large products. Those run up to twice as fast as LAPACK's own routine.
    """
    symmetric.diagonal().add_(ridge)
    statuses = symmetric.new_zeros((), dtype=torch.int32)  # Read only at the end, since that waits for a GPU.
    for start in range(0, len(symmetric), _PANEL):
        stop = start + _PANEL
        panel = symmetric[start:, start:stop]
        panel.addmm_(symmetric[start:, :start], symmetric[start:stop, :start].T, alpha=-1)
        corner, status = torch.linalg.cholesky_ex(panel[:_PANEL])
        statuses |= status
        panel[_PANEL:] = torch.linalg.solve_triangular(corner.T, panel[_PANEL:], upper=True, left=False)
        panel[:_PANEL] = corner
    return symmetric.tril_(), bool(statuses)


def inverse_factor(hessian: Tensor, damping: float, name: str) -> Tensor:
    """U, upper triangular, with UᵀU the inverse of the damped Hessian."""
    factor = upper_factor(hessian.cpu().double(), damping, name)
    return torch.linalg.solve_triangular(
        factor, torch.eye(len(factor), dtype=factor.dtype), upper=True
    ).float()


def feed_errors_forward(columns: Tensor, factor: Tensor, settle: Callable[[int, Tensor], Tensor]) -> None:
    """`columns` is the matrix transposed. `settle(i, columns)` gives the final values for input i.

    Afterwards each row of `columns` holds what it held when it was settled, the errors before it included.
    """
    for start in range(0, len(columns), SPAN):
        stop = min(start + SPAN, len(columns))
        errors = torch.empty_like(columns[start:stop])
        for index in range(start, stop):
            error = errors[index - start] = (columns[index] - settle(index, columns)) / factor[index, index]
            columns[index + 1 : stop].addr_(factor[index, index + 1 : stop], error, alpha=-1)
        if stop < len(columns):
            columns[stop:] -= product(factor[start:stop, stop:].T, errors.T)
