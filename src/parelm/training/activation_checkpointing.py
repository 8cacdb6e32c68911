"""Activation checkpointing: a block keeps only its input, and runs again in the backward pass."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from parelm.core.errors import UserError
from parelm.layers.activation_quantizer import ActivationQuantizer
from parelm.models.blocks import every_block, wrapped_forward


def check_activation_checkpointing(model: nn.Module) -> None:
    if not every_block(model):
        raise UserError("activation_checkpointing needs a model with a list of blocks. Turn it off.")
    if any(isinstance(module, ActivationQuantizer) for module in model.modules()):
        raise UserError(
            "A second pass would move the ranges of quantized activations. Turn activation_checkpointing off."
        )


def _checkpointed(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    return checkpoint(functools.partial(forward, **keywords), *arguments, use_reentrant=False)


def checkpointing_activations(model: nn.Module) -> AbstractContextManager[None]:
    return wrapped_forward(every_block(model), lambda forward: functools.partial(_checkpointed, forward))
