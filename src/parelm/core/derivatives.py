"""Switches for the shortcuts in the backward pass that meta-learning cannot take."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

_SECOND_ORDER = ContextVar("second_order", default=False)
_KEEPING = ContextVar("keeping", default=False)


@contextmanager
def _switched_on(switch: ContextVar[bool]) -> Iterator[None]:
    token = switch.set(True)
    try:
        yield
    finally:
        switch.reset(token)


def needs_second_order() -> bool:
    return _SECOND_ORDER.get()


@contextmanager
def twice_differentiable() -> Iterator[None]:
    """Fused kernels and losses have one derivative, so in here each takes its plain form."""
    with _switched_on(_SECOND_ORDER), sdpa_kernel(SDPBackend.MATH):
        yield


@contextmanager
def keeping_activations() -> Iterator[None]:
    """For a pass with stand-in weights, which activation checkpointing would no longer find in place."""
    with _switched_on(_KEEPING):
        yield


def checkpointed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Activation checkpointing: the call keeps only its inputs, and runs again in the backward pass."""
    return function(*inputs) if _KEEPING.get() else checkpoint(function, *inputs, use_reentrant=False)
