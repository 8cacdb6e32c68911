"""Hessians for queries, keys and values that weigh each error by its effect on what attention then writes.

Tokens do not count alike there: every token attends to the first few, so an error in their keys and values reaches
them all. Nor are outputs independent: errors within a head can cancel. One backward pass of random signs through
the branch measures both, as the two Kronecker factors of YAQA (Tseng et al., 2025), but with no pass through the
rest of the model.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from parelm.compression.calibration.blockwise import Call, input_of, run_block
from parelm.compression.calibration.hessians import Statistics, require_finite
from parelm.compression.calibration.regression import add_gram
from parelm.models.weights import Weight, dense_parts


def probed_statistics(
    block: nn.Module,
    readers: dict[nn.Module, Weight],
    writer: nn.Module,
    hiddens: Sequence[Tensor],
    calls: Sequence[Call],
) -> list[Statistics]:
    """For the layers that read the stream in the branch that `writer` ends."""
    on_inputs: dict[nn.Module, Tensor] = {}
    on_outputs: dict[nn.Module, Tensor] = {}
    generator, tokens = torch.Generator().manual_seed(0), 0
    for hidden, call in zip(hiddens, calls, strict=True):
        tokens += hidden.shape[:-1].numel()
        for layer, x, gradient in _probe(block, list(readers), writer, hidden, call, generator):
            effects = gradient.square().sum(1, keepdim=True)
            effects = (effects / effects.mean()).nan_to_num_(1.0).clamp_min_(1e-6)
            # The root on each side, since a few tokens would otherwise be all of the sample.
            shares = effects.sqrt()
            on_inputs[layer] = add_gram(on_inputs.get(layer), x * (shares / shares.mean()).sqrt())
            on_outputs[layer] = add_gram(on_outputs.get(layer), gradient / shares.sqrt())
    for layer, weight in readers.items():
        require_finite(on_inputs[layer], weight)
        require_finite(on_outputs[layer], weight)
    return [
        Statistics(weight, [on_inputs[layer].div_(tokens)], [tokens], on_outputs[layer])
        for layer, weight in readers.items()
    ]


def _probe(
    block: nn.Module,
    readers: list[nn.Module],
    writer: nn.Module,
    hidden: Tensor,
    call: Call,
    generator: torch.Generator,
) -> Iterator[tuple[nn.Module, Tensor, Tensor]]:
    """Each reader's inputs and the gradient on its outputs, [tokens, ...] each."""
    given: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def begin_graph(layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        given[layer] = arguments[0].detach(), output.detach().requires_grad_()
        return given[layer][1].view_as(output)

    with ExitStack() as hooks, torch.enable_grad():
        for layer in readers:
            hooks.enter_context(layer.register_forward_hook(begin_graph))
        mixed = input_of(writer, run_block, block, hidden, call)
    signs = torch.randint(2, hidden.shape, generator=generator).to(hidden).mul_(2).sub_(1)
    # Whatever reads the stream normalizes it.
    signs /= hidden.norm(dim=-1, keepdim=True).clamp_min(1e-6)
    parts = dense_parts(writer)
    assert parts is not None
    gradients = torch.autograd.grad(
        mixed, [output for _, output in given.values()], signs @ parts[0].detach()
    )
    for (layer, (x, _)), gradient in zip(given.items(), gradients, strict=True):
        yield layer, x.flatten(0, -2), gradient.flatten(0, -2)
