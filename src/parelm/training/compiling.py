"""Compiles a model's blocks, where a stage is long enough to repay it and the machine has a compiler."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import nn

from parelm.core.clock import Clock
from parelm.models.blocks import every_block, wrapped_forward
from parelm.models.weights import count_parameters

log = logging.getLogger(__name__)

Compiling = Literal["auto"] | bool

# Compiling takes about half a minute. These are some ten times that, in parameters × tokens and in seconds.
_REPAYING_WORK, _REPAYING_SECONDS = 1e15, 300


def repays_compiling(model: nn.Module, device: torch.device, clock: Clock, step_tokens: int) -> bool:
    """By the recipe and never by a timing, so that a resumed run decides alike.

    On a CPU, products take most of a step and the compiler cannot speed those up.
    """
    if device.type != "cuda":
        return False
    if clock.time_limit is not None:
        return clock.time_limit >= _REPAYING_SECONDS
    return count_parameters(model) * step_tokens * clock.total >= _REPAYING_WORK


def _compiler_works(device: torch.device) -> bool:
    try:
        torch.compile(lambda x: (x + 1).sin())(torch.zeros(8, device=device))
    except Exception as error:  # Each backend has classes of its own.
        log.warning(
            "Training without compiling, which failed here: %s", str(error).strip().partition("\n")[0]
        )
        return False
    return True


def _in_training(
    compiled: Callable[..., Any], plain: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Any:
    """Validation has other shapes and modes, each of which would be compiled anew."""
    return (compiled if torch.is_grad_enabled() else plain)(*arguments, **keywords)


@contextmanager
def compiling(model: nn.Module, device: torch.device) -> Iterator[None]:
    """A block at a time, so that like blocks share one compilation."""
    blocks = every_block(model) if _compiler_works(device) else []
    with wrapped_forward(blocks, lambda plain: functools.partial(_in_training, torch.compile(plain), plain)):
        yield
