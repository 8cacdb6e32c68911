"""Trains each linear layer as if its inputs were whitened, as in natural neural networks (Desjardins et al., 2015).

In a trained model a few directions hold most of a layer's input, and they limit the learning rate for all the others.
Only those are scaled down, which takes products of low rank. The optimizer sees the gradient G·P, and its update is
multiplied by P again. That is training W' where W = W'·P, with no change to the model.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from parelm.core.errors import UserError
from parelm.data.batch import Batch
from parelm.models.base import LanguageModel, evaluation_mode
from parelm.models.weights import Weight, dense_parts, head_parameter, weights_of

_TOKENS, _MOST_BATCHES = 3072, 24
_SPARE_DIRECTIONS, _POWER_ITERATIONS = 16, 3
_INPUTS_PER_DIRECTION = 8  # At the least, and as many tokens.
_LEAST_SCALE = 1 / 32  # Inputs of low rank would otherwise stop their layer altogether.


class Whitening(NamedTuple):
    """P = I − directions·shrinkage."""

    directions: Tensor  # [inputs, count], orthonormal.
    shrinkage: Tensor  # [count, inputs].


class _Sketch:
    """Rows with the leading singular values and vectors of all the rows that it was given."""

    def __init__(self, count: int) -> None:
        self._count, self._seen, self._rows = count, 0, list[Tensor]()

    def add(self, inputs: Tensor) -> None:
        # What is not finite is left for the training loop to report.
        new = inputs.reshape(-1, inputs.shape[-1]).float().cpu().nan_to_num(0, 0, 0)
        rows, self._seen = torch.cat([*self._rows, new]), self._seen + len(new)
        rank = min(self._count + _SPARE_DIRECTIONS, *rows.shape)
        _, values, vectors = torch.svd_lowrank(rows, rank, _POWER_ITERATIONS)
        self._rows = [values[:, None] * vectors.T]

    def whitening(self, device: torch.device) -> Whitening | None:
        """It brings each leading direction down to the size of the next one after them."""
        (rows,) = self._rows
        count = min(self._count, min(self._seen, rows.shape[1]) // _INPUTS_PER_DIRECTION)
        values = rows.norm(dim=1)
        if not count or not values[count - 1] > 0:
            return None
        directions = rows[:count] / values[:count, None]
        scales = (values[count] / values[:count, None]).clamp_min(_LEAST_SCALE)
        return Whitening(directions.T.contiguous().to(device), ((1 - scales) * directions).to(device))


@torch.no_grad()
def measure_whitenings(
    model: LanguageModel, batches: Iterable[Batch], count: int
) -> list[tuple[Weight, Whitening]]:
    """For each linear layer that trains, on the first few of `batches`."""
    trained: dict[Tensor, Weight] = {
        weight.parameter: weight
        for weight in weights_of(model).values()
        if weight.parameter.requires_grad and weight.parameter.numel()
    }
    sketches, tokens = dict[Tensor, _Sketch](), 0

    def see(parameter: Tensor | None, inputs: Tensor) -> None:
        if parameter is not None and parameter in trained and inputs.numel():
            sketches.setdefault(parameter, _Sketch(count)).add(inputs)

    def hook(parameter: Tensor, _: nn.Module, arguments: tuple[Any, ...]) -> None:
        see(parameter, arguments[0])

    with evaluation_mode(model), torch.random.fork_rng(devices=[]), ExitStack() as hooks:
        torch.default_generator.manual_seed(0)
        for layer in filter(dense_parts, model.modules()):
            watch = functools.partial(hook, layer.get_parameter("weight"))
            hooks.enter_context(layer.register_forward_pre_hook(watch))
        for batch in itertools.islice(batches, _MOST_BATCHES):
            see(head_parameter(model), model.read(batch.to(model.device)).hidden)
            if (tokens := tokens + batch.inputs.numel()) >= _TOKENS:
                break
    found = [(trained[parameter], sketch.whitening(model.device)) for parameter, sketch in sketches.items()]
    return [(weight, whitening) for weight, whitening in found if whitening is not None]


class Preconditioner:
    """With a `count` of 0 it does nothing. It has no state: a resumed stage measures the same first model again."""

    def __init__(self, model: LanguageModel, batches: Iterable[Batch], count: int) -> None:
        self._layers = measure_whitenings(model, batches, count) if count else []
        if count and not self._layers:
            raise UserError("precondition acts on the linear layers that train, and there is none. Drop it.")

    @torch.no_grad()
    def whiten_gradients(self) -> None:
        for weight, (directions, shrinkage) in self._layers:
            if weight.parameter.grad is not None:
                gradient = weight.oriented(weight.parameter.grad)
                gradient.addmm_(gradient @ directions, shrinkage, alpha=-1)

    @contextmanager
    def whitening_updates(self) -> Iterator[None]:
        """Surrounds the optimizers' step."""
        matrices = [(weight.oriented(weight.parameter.detach()), *rest) for weight, rest in self._layers]
        before = [matrix @ directions for matrix, directions, _ in matrices]
        yield
        for (matrix, directions, shrinkage), old in zip(matrices, before, strict=True):
            matrix.addmm_(old - matrix @ directions, shrinkage)
