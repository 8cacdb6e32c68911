"""Matrix products by the fastest route that the processor has, at three levels of precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.nn import functional

from parelm.core.devices import has_fast_bf16, has_fast_int8

_FEWEST_PRODUCTS = 1 << 23  # Below this, the convolution's set-up costs more than it saves.
_FEWEST_ROWS = 64
_FEWEST_INT8_ROWS = 384  # With fewer, rounding the factors takes longer than the product.
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
# Older releases of PyTorch do not name the processor.
_IS_INTEL = hasattr(torch.cpu, "get_capabilities") and "Intel" in torch.cpu.get_capabilities().get(
    "cpu_name", ""
)
_APPROXIMATES = ContextVar("approximates", default=False)


@contextmanager
def approximate_products() -> Iterator[None]:
    """For calibration, whose sampling noise is far larger than the error of bf16 or int8 products."""
    token = _APPROXIMATES.set(True)
    try:
        yield
    finally:
        _APPROXIMATES.reset(token)


def uses_bf16(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and _APPROXIMATES.get() and has_fast_bf16(x.device)


def suits_onednn(x: Tensor, matrix: Tensor) -> bool:
    """PyTorch gives float32 products to MKL, which on AMD processors is half as fast as oneDNN, and on Intel's a tenth
    faster. Without AVX-512 oneDNN gains little, and its backward pass can take twice as long.
    """
    rows = x.shape[:-1].numel()
    return (
        not _IS_INTEL
        and rows >= _FEWEST_ROWS
        and rows * matrix.numel() >= _FEWEST_PRODUCTS
        and x.is_cpu
        and x.dtype == torch.float32
        and torch.backends.mkldnn.is_available()
        and (_HAS_AVX512 or not torch.is_grad_enabled())
        and not torch.is_autocast_enabled("cpu")
    )


def product(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `functional.linear`. To reach oneDNN, it is posed as a 1×1 convolution over the same memory."""
    if not suits_onednn(x, matrix):
        return functional.linear(x, matrix, bias)
    image = x.reshape(1, x.shape[:-1].numel(), 1, -1).permute(0, 3, 1, 2)
    result = functional.conv2d(image, matrix[:, :, None, None], bias)
    return result.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class Factor:
    """One side of a product whose entries may each be off by a percent, such as a sum over tokens.

    Under `approximate_products` it is int8 with a scale for each row, where that is fast. Such sums are exact
    integers, so a Gram matrix stays positive semidefinite.
    """

    def __init__(self, rows: Tensor, partner_rows: int) -> None:
        self._scales: Tensor | None = None
        if _APPROXIMATES.get() and partner_rows >= _FEWEST_INT8_ROWS and has_fast_int8(rows.device):
            self._values, self._scales = in_int8(rows)
        else:
            self._values = rows.contiguous()

    def partner(self, rows: Tensor) -> "Factor":
        """The other side, in the same precision."""
        return Factor(rows, 0 if self._scales is None else _FEWEST_INT8_ROWS)

    def add_times(
        self, total: Tensor, other: "Factor", rows: slice = slice(None), other_rows: slice = slice(None)
    ) -> Tensor:
        """Adds to `total` these rows times the transpose of those."""
        left, right = self._values[rows], other._values[other_rows]
        if self._scales is None or other._scales is None:
            return total.add_(product(left, right))
        sums = _int8_sums(left, right).mul_(self._scales[rows, None])
        return total.addcmul_(sums, other._scales[other_rows])


def _int8_sums(left: Tensor, right: Tensor) -> Tensor:
    """left·rightᵀ, in float32. PyTorch's kernel misreads the strides of a single row or column, and returns garbage."""
    if 1 in (*left.shape, len(right)):
        return left.float() @ right.float().T
    return torch._int_mm(left, right.T).float()


def in_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """With each row's scale."""
    scales = torch.maximum(rows.amax(1), -rows.amin(1)).div_(127).clamp_min_(1e-30)
    return (rows * scales.reciprocal()[:, None]).round_().to(torch.int8), scales


def int8_product(x: Tensor, matrix: Tensor, scales: Tensor) -> Tensor:
    """With a matrix from `in_int8`. Activations have outliers, so each is split into a high and a low byte."""
    rows = x.flatten(0, -2)
    steps = rows.abs().amax(1, keepdim=True).div_(127).clamp_min_(1e-30)
    scaled = rows / steps
    high = scaled.round()
    both = torch.cat([high, scaled.sub_(high).mul_(254).round_()]).to(torch.int8)
    of_high, of_low = _int8_sums(both, matrix).chunk(2)
    return of_high.add_(of_low, alpha=1 / 254).mul_(steps).mul_(scales).view(*x.shape[:-1], len(matrix))


def add_rough_product(total: Tensor, x: Tensor, matrix: Tensor) -> Tensor:
    """Adds x·matrixᵀ to the contiguous `total`, as `Factor` gives it."""
    rows = Factor(x.flatten(0, -2), min(matrix.shape))
    rows.add_times(total.view(-1, len(matrix)), rows.partner(matrix))
    return total
