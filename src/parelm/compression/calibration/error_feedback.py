"""Error feedback: a matrix is changed a column at a time, and each error is spread over the columns to come.

This is the core of GPTQ and SparseGPT (Frantar et al., 2023). It minimizes ‖(W − W′)·X‖², given H = X·Xᵀ.
"""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from parelm.layers.linear import linear

log = logging.getLogger(__name__)

SPAN = 128  # Inputs whose errors are passed on to the rest in one product.


def typical_energy(hessian: Tensor) -> float:
    """The mean square of an input. A few huge inputs are common, and must not set the damping of all."""
    energy = hessian.diagonal()
    return float(energy.clamp_max(10 * energy.median()).mean() or energy.mean()) or 1.0


def inverse_factor(hessian: Tensor, damping: float, name: str) -> Tensor:
    """U, upper triangular, with UᵀU the inverse of the damped Hessian. Damping rises until there is one."""
    hessian = hessian.cpu().double()
    typical = typical_energy(hessian)
    tried = damping
    while True:
        # Factoring the matrix back to front gives U by one triangular inverse.
        damped = hessian.flip(0, 1)
        damped.diagonal().add_(tried * typical)
        lower, failed = torch.linalg.cholesky_ex(damped)
        if not failed and lower.diagonal().min() ** 2 > 1e-7 * typical:
            break
        tried = max(10 * tried, 1e-4)
    if tried != damping:
        log.warning(
            "%s: its inputs are too alike, so damping was raised to %g. More varied text would help",
            name,
            tried,
        )
    identity = torch.eye(len(lower), dtype=lower.dtype)
    return torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True).float()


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
            columns[stop:] -= linear(factor[start:stop, stop:].T, errors.T)
