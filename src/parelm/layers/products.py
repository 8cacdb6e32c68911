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
_FEWEST_INT8_ROWS = 384  # On each side. With fewer, rounding the factors takes longer than the product.
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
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


def product(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `functional.linear`.

    PyTorch gives float32 products to MKL and convolutions to oneDNN, which on AMD processors is up to twice
    as fast. So a large product is posed as a 1×1 convolution, over the same memory. Without AVX-512 that gains
    little, and its backward pass can take twice as long.
    """
    rows = x.shape[:-1].numel()
    if (
        rows < _FEWEST_ROWS
        or rows * matrix.numel() < _FEWEST_PRODUCTS
        or not (x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available())
        or (torch.is_grad_enabled() and not _HAS_AVX512)
        or torch.is_autocast_enabled("cpu")
    ):
        return functional.linear(x, matrix, bias)
    image = x.reshape(1, rows, 1, -1).permute(0, 3, 1, 2)
    result = functional.conv2d(image, matrix[:, :, None, None], bias)
    return result.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class Factor:
    """One side of a product whose entries may each be off by a percent, such as a sum over tokens.

    Under `approximate_products` it is int8 with a scale for each row, where that is fast. Such sums are exact
    integers, so a Gram matrix stays positive semidefinite.
    """

    def __init__(self, rows: Tensor, partner_rows: int) -> None:
        self._scales: Tensor | None = None
        is_large = min(len(rows), partner_rows) >= _FEWEST_INT8_ROWS
        if _APPROXIMATES.get() and is_large and has_fast_int8(rows.device):
            self._scales = torch.maximum(rows.amax(1), -rows.amin(1)).div_(127).clamp_min_(1e-30)
            self._values = (rows * self._scales.reciprocal()[:, None]).round_().to(torch.int8)
        else:
            self._values = rows.contiguous()

    def times(self, other: "Factor", rows: slice = slice(None), other_rows: slice = slice(None)) -> Tensor:
        """These rows times the transpose of those, as float32."""
        left, right = self._values[rows], other._values[other_rows]
        if self._scales is None or other._scales is None:
            return product(left, right)
        return (
            torch._int_mm(left, right.T)
            .float()
            .mul_(self._scales[rows, None])
            .mul_(other._scales[other_rows])
        )


def rough_product(x: Tensor, matrix: Tensor) -> Tensor:
    """x·matrixᵀ, as `Factor` gives it."""
    rows = x.flatten(0, -2)
    return Factor(rows, len(matrix)).times(Factor(matrix, len(rows))).view(*x.shape[:-1], len(matrix))
