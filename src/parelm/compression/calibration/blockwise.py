"""Runs one block of a model at a time, on hidden states that were kept from the block before."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from parelm.core.errors import UserError
from parelm.core.lazy_tensor import loaded
from parelm.data.batch import Batch
from parelm.models.base import LanguageModel
from parelm.models.blocks import blocks_of, hidden_of, outputs_of, with_hidden, wrapped_forward

Call = tuple[tuple[Any, ...], dict[str, Any]]  # What a block is given besides the hidden states.
_PROBED_TOKENS = 8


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


class Recorded(NamedTuple):
    hidden: Tensor  # The first block's input.
    calls: list[Call]  # For each block, such as positions and masks.
    chained: bool  # Whether each block reads just what the one before it gave.


def recorded_calls(model: LanguageModel, blocks: Sequence[nn.Module], batch: Batch) -> Recorded:
    first: list[Tensor] = []
    calls: list[Call] = []
    chained: list[bool] = []

    def record(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if arguments and outputs:
            chained.append(torch.equal(arguments[0], outputs.pop()))
        elif not calls:
            first.extend(arguments[:1])
        calls.append((arguments[1:], keywords))

    with ExitStack() as hooks, outputs_of(blocks) as outputs:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(record, with_kwargs=True))
        model.read(batch)
    if not first or len(calls) != len(blocks):
        raise UserError(
            "Calibration needs a model that passes its hidden states through a list of blocks, once each. "
            "Quantize this one with the method qat."
        )
    return Recorded(first[0], calls, all(chained))


def is_chain(model: LanguageModel, batch: Batch) -> bool:
    """Whether a causal model's blocks run once each, on just what the one before gave."""
    with suppress(UserError):
        return recorded_calls(model, blocks_of(model), _opening(batch)).chained
    return False


def _opening(batch: Batch) -> Batch:
    return Batch(batch.inputs[:1, :_PROBED_TOKENS], batch.targets[:1, :_PROBED_TOKENS])


@contextmanager
def loading_in_turn(blocks: Sequence[nn.Module]) -> Iterator[None]:
    """Each block's weights are in memory while it runs."""
    with ExitStack() as hooks, ExitStack() as running:

        def load(block: nn.Module, _: Any) -> None:
            running.close()
            running.enter_context(loaded(block.parameters()))

        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(load))
        yield


def _skipping(
    blocks: Sequence[nn.Module], outputs: list[Any], hidden: Tensor | None = None
) -> AbstractContextManager[None]:
    """All give the form of output that is in `outputs`, with any `hidden`. If there is none, the first block runs."""

    def once(forward: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any, **keywords: Any) -> Any:
            if not outputs:
                outputs.append(forward(*arguments, **keywords))
            return outputs[0] if hidden is None else with_hidden(outputs[0], hidden)

        return run

    return wrapped_forward(blocks, once)


def calls_of(model: LanguageModel, blocks: Sequence[nn.Module], batch: Batch) -> list[Call]:
    """For blocks that stand alone."""
    with _skipping(blocks, []):
        return recorded_calls(model, blocks, batch).calls


def head_reader(
    model: LanguageModel, blocks: Sequence[nn.Module], batch: Batch
) -> Callable[[Batch, Tensor], Tensor]:
    """A function from a batch and the last block's output to what a causal model's head reads. It runs no block."""
    with _skipping(blocks, form := list[Any]()):
        model.read(_opening(batch))

    def head_input(batch: Batch, leaving: Tensor) -> Tensor:
        with _skipping(blocks, form, leaving):
            return model.read(batch).hidden

    return head_input


def run_block(block: nn.Module, hidden: Tensor, call: Call) -> Tensor:
    arguments, keywords = call
    return hidden_of(block(hidden, *arguments, **keywords))


def run_block_over(block: nn.Module, hiddens: Sequence[Tensor], calls: Sequence[Call]) -> Iterator[Tensor]:
    return (run_block(block, hidden, call) for hidden, call in zip(hiddens, calls, strict=True))
