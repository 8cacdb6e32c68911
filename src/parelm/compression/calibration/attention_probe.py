"""Hessians for queries, keys and values that weigh each error by its effect on what attention then writes.

Tokens do not count alike there: every token attends to the first few, so an error in their keys and values reaches
them all. Nor are outputs independent: errors within a head can cancel. One backward pass of random signs through
the branch measures both, as the two Kronecker factors of YAQA (Tseng et al., 2025), but with no pass through the
rest of the model.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from parelm.compression.calibration.hessians import Statistics, require_finite
from parelm.compression.calibration.regression import Gram
from parelm.core.lazy_tensor import in_memory
from parelm.layers.products import add_rough_product
from parelm.models.weights import Weight, dense_parts


class AttentionProbe:
    """For the layers that read the stream in the branch that `writer` ends. It rides on the block's own passes."""

    def __init__(self, block: nn.Module, readers: dict[nn.Module, Weight], writer: nn.Module) -> None:
        self._block, self._readers, self._writer = block, readers, writer
        self._on_inputs = {layer: Gram() for layer in readers}
        self._on_outputs = {layer: Gram() for layer in readers}
        self._generator = torch.Generator(writer.get_parameter("weight").device).manual_seed(0)
        self._tokens = 0
        self._given: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self._hidden = torch.empty(0)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A graph is kept only from the readers' outputs to the writer's input."""
        with ExitStack() as hooks, torch.no_grad():
            if self._readers:
                hooks.enter_context(self._block.register_forward_pre_hook(self._enter))
                hooks.enter_context(self._writer.register_forward_pre_hook(self._end_graph))
            for layer in self._readers:
                hooks.enter_context(layer.register_forward_hook(self._begin_graph))
            yield

    def _enter(self, _: nn.Module, arguments: tuple[Any, ...]) -> None:
        self._hidden = arguments[0]

    def _begin_graph(self, layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        torch.set_grad_enabled(True)
        self._given[layer] = arguments[0].detach(), output.detach().requires_grad_()
        return self._given[layer][1].view_as(output)

    def _end_graph(self, _: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        torch.set_grad_enabled(False)
        hidden, given, parts = self._hidden, self._given, dense_parts(self._writer)
        assert parts is not None
        self._given, self._hidden = {}, torch.empty(0)
        signs = hidden.new_empty(hidden.shape).random_(2, generator=self._generator)
        # Whatever reads the stream normalizes it.
        signs.mul_(2).sub_(1).div_(hidden.norm(dim=-1, keepdim=True).clamp_min(1e-6))
        on_mixed = torch.zeros(arguments[0].shape, device=signs.device)
        add_rough_product(on_mixed, signs, in_memory(parts[0].detach()).T)
        gradients = torch.autograd.grad(arguments[0], [output for _, output in given.values()], on_mixed)
        self._tokens += hidden.shape[:-1].numel()
        for layer, gradient in zip(given, gradients, strict=True):
            self._add(layer, given[layer][0].flatten(0, -2), gradient.flatten(0, -2))
        return arguments[0].detach()

    def _add(self, layer: nn.Module, x: Tensor, gradient: Tensor) -> None:
        effects = torch.linalg.vector_norm(gradient, dim=1, keepdim=True).square()
        effects = (effects / effects.mean()).nan_to_num_(1.0).clamp_min_(1e-6)
        # The root on each side, since a few tokens would otherwise be all of the sample.
        shares = effects.sqrt()
        self._on_inputs[layer].add(x * (shares / shares.mean()).sqrt())
        self._on_outputs[layer].add(gradient / shares.sqrt())

    def results(self) -> Iterator[Statistics]:
        for layer, weight in self._readers.items():
            on_inputs, on_outputs = self._on_inputs.pop(layer).total(), self._on_outputs.pop(layer).total()
            require_finite(on_inputs, weight)
            require_finite(on_outputs, weight)
            yield Statistics(weight, [on_inputs.div_(self._tokens)], [self._tokens], on_outputs)
