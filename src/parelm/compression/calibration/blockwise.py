"""Runs one block of a model at a time, on hidden states that were kept from the block before."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from torch import Tensor, nn

from parelm.core.errors import UserError
from parelm.data.batch import Batch
from parelm.models.base import LanguageModel
from parelm.models.blocks import hidden_of

Call = tuple[tuple[Any, ...], dict[str, Any]]  # What a block is given besides the hidden states.


class _Reached(Exception):
    """Ends a forward pass that has come as far as it needs to."""


def input_of(layer: nn.Module, run: Callable[..., Any], *arguments: Any) -> Tensor:
    """What `layer` is first given by `run(*arguments)`, which goes no further."""
    found: list[Tensor] = []

    def stop(_: nn.Module, given: tuple[Any, ...]) -> None:
        found.append(given[0])
        raise _Reached

    with layer.register_forward_pre_hook(stop), suppress(_Reached):
        run(*arguments)
    return found[0]


def recorded_calls(
    model: LanguageModel, blocks: Sequence[nn.Module], batch: Batch
) -> tuple[Tensor, list[Call]]:
    """The first block's input, and what else each block is called with, such as positions and masks."""
    first: list[Tensor] = []
    calls: list[Call] = []

    def record(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        first.extend(() if first else arguments[:1])
        calls.append((arguments[1:], keywords))

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(record, with_kwargs=True))
        model.read(batch)
    if not first or len(calls) != len(blocks):
        raise UserError(
            "Calibration needs a model that passes its hidden states through a list of blocks, once each."
        )
    return first[0], calls


def run_block(block: nn.Module, hidden: Tensor, call: Call) -> Tensor:
    arguments, keywords = call
    return hidden_of(block(hidden, *arguments, **keywords))


def run_block_over(block: nn.Module, hiddens: Sequence[Tensor], calls: Sequence[Call]) -> list[Tensor]:
    return [run_block(block, hidden, call) for hidden, call in zip(hiddens, calls, strict=True)]
