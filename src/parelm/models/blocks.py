"""Finds the repeated blocks of any model, and watches what its layers give."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from parelm.models.weights import count_parameters, weights_of

# What a Llama's block keeps for a backward pass in float32, for each token and unit of width.
BLOCK_BYTES = 80


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The list of like layers that holds most of the parameters, the vocabulary's aside.

    Of two stacks it is the one that the head reads: a decoder, or a discriminator.
    """
    aside = ("encoder.", "generator.") if getattr(model, "task", None) in ("seq2seq", "replaced") else ()
    lists = [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and "vocabulary" not in name and not name.startswith(aside)
    ]
    return list(max(lists, key=count_parameters, default=[]))


def depths_of(model: nn.Module) -> dict[nn.Parameter, int]:
    """The layers above each parameter. What follows the last block counts with it, and the inputs come last."""
    blocks = blocks_of(model)
    depths = {
        parameter: len(blocks) - 1 - index
        for index, block in enumerate(blocks)
        for parameter in block.parameters()
    }
    looked_up = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    past_blocks = False
    for name, weight in weights_of(model).items():
        past_blocks |= weight.parameter in depths
        is_input = not past_blocks or weight.parameter in looked_up or name.startswith("encoder.")
        is_input &= not name.startswith("detector")  # ELECTRA's head, which is listed first.
        depths.setdefault(weight.parameter, len(blocks) if is_input else 0)
    return depths


def every_block(model: nn.Module) -> list[nn.Module]:
    """Those of every stack: an encoder's and a generator's too."""
    if isinstance(model, nn.ModuleList):
        return list(model)
    return [
        block
        for name, child in model.named_children()
        if name != "vocabulary"
        for block in every_block(child)
    ]


def hidden_of(output: Any) -> Tensor:
    """A block gives its hidden states, and perhaps its cache after them."""
    return output if isinstance(output, Tensor) else output[0]


def with_hidden(output: Any, hidden: Tensor) -> Any:
    return hidden if isinstance(output, Tensor) else (hidden, *output[1:])


@contextmanager
def _recording(modules: Iterable[nn.Module], choose: Callable[[Any, Any], Tensor]) -> Iterator[list[Tensor]]:
    found: list[Tensor] = []
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(lambda _, *call: found.append(choose(*call))))
        yield found


def outputs_of(modules: Iterable[nn.Module]) -> AbstractContextManager[list[Tensor]]:
    """A list that gains an entry whenever one of the modules runs."""
    return _recording(modules, lambda _, output: hidden_of(output))


def inputs_of(modules: Iterable[nn.Module]) -> AbstractContextManager[list[Tensor]]:
    """As `outputs_of`, for what they are first given."""
    return _recording(modules, lambda given, _: given[0])


@contextmanager
def wrapped_forward(
    blocks: Iterable[nn.Module], wrap: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> Iterator[None]:
    """No block is replaced, so parameters keep their names and hooks run once."""
    earlier = {block: vars(block).get("forward") for block in blocks}
    for block in earlier:
        vars(block)["forward"] = wrap(block.forward)
    try:
        yield
    finally:
        for block, forward in earlier.items():
            vars(block).pop("forward")
            vars(block).update({"forward": forward} if forward else {})
