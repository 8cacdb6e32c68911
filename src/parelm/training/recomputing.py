"""Activation checkpointing: a block keeps only its input, and runs again in the backward pass."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from parelm.core.errors import UserError
from parelm.layers.ranges import ActivationQuantizer
from parelm.models.blocks import every_block


def check_recomputing(model: nn.Module) -> None:
    if not every_block(model):
        raise UserError("activation_checkpointing needs a model with a list of blocks. Turn it off.")
    if any(isinstance(module, ActivationQuantizer) for module in model.modules()):
        raise UserError(
            "A second pass would move the ranges of quantized activations. Turn activation_checkpointing off."
        )


def _recomputed(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    return checkpoint(functools.partial(forward, **keywords), *arguments, use_reentrant=False)


@contextmanager
def recomputing(model: nn.Module) -> Iterator[None]:
    """No block is wrapped, so parameters keep their names and hooks run once."""
    blocks = every_block(model)
    for block in blocks:
        vars(block)["forward"] = functools.partial(_recomputed, block.forward)
    try:
        yield
    finally:
        for block in blocks:
            vars(block).pop("forward", None)
