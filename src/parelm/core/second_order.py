"""Fused kernels and losses have one derivative. Inside `twice_differentiable` each takes its plain form."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch.nn.attention import SDPBackend, sdpa_kernel

_WANTED = ContextVar("second_order", default=False)


def needs_second_order() -> bool:
    return _WANTED.get()


@contextmanager
def twice_differentiable() -> Iterator[None]:
    token = _WANTED.set(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        _WANTED.reset(token)
