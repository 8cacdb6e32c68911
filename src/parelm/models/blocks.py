"""Finds the repeated blocks of any model, and watches what its layers give."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from parelm.models.weights import count_parameters


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The list of like layers that holds most of the parameters, the vocabulary's aside."""
    lists = [
        each
        for name, each in model.named_modules()
        if isinstance(each, nn.ModuleList) and "vocabulary" not in name
    ]
    return list(max(lists, key=count_parameters, default=[]))


def hidden_of(output: Any) -> Tensor:
    """A block gives its hidden states, and perhaps its cache after them."""
    return output if isinstance(output, Tensor) else output[0]


@contextmanager
def outputs_of(modules: Iterable[nn.Module]) -> Iterator[list[Tensor]]:
    """A list that gains an entry whenever one of the modules runs."""
    found: list[Tensor] = []
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(lambda _, __, y: found.append(hidden_of(y))))
        yield found
