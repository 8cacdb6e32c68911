"""Statistics of each layer's inputs on some text, gathered block by block so that memory stays near one model's."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from parelm.compression.base import MethodConfig, MethodSetting
from parelm.core.errors import RunError, UserError
from parelm.data.streams import Batch
from parelm.layers.linear import linear
from parelm.models.base import LanguageModel
from parelm.models.weights import Weight, count_parameters, dense_parts

Call = tuple[tuple[Any, ...], dict[str, Any]]


class CalibratedConfig(MethodConfig):
    tokens: PositiveInt = 16_384  # Of training text, in random windows.

    def batches(self, model: nn.Module, setting: MethodSetting) -> list[Batch]:
        if not isinstance(model, LanguageModel) or setting.calibration_batches is None:
            raise UserError(f"{self.kind} needs text to calibrate on, so it runs only as part of a recipe.")
        return list(setting.calibration_batches(self.tokens))

    def statistics(
        self, model: nn.Module, weights: Sequence[Weight], setting: MethodSetting
    ) -> Iterator[tuple[Weight, Tensor]]:
        """Each weight with the mean of x·xᵀ over its inputs. Change it before you ask for the next block's."""
        inputs = [batch.inputs for batch in self.batches(model, setting)]
        assert isinstance(model, LanguageModel)
        was_training = model.training
        try:
            yield from _block_by_block(model.eval(), inputs, weights)
        finally:
            model.train(was_training)


class _Moments:
    """Watches the linear layers that hold some weights."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self._weights = {weight.parameter: weight for weight in weights}
        self._sums: dict[Tensor, Tensor] = {}
        self._counts: dict[Tensor, int] = {}
        self._last: tuple[Tensor, Tensor] | None = None

    def watching(self, root: nn.Module) -> ExitStack:
        hooks = ExitStack()
        for module in root.modules():
            if (
                dense_parts(module) is not None
                and (parameter := module.get_parameter("weight")) in self._weights
            ):
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(self._see, parameter)))
        return hooks

    def _see(self, parameter: Tensor, _: nn.Module, arguments: tuple[Any, ...]) -> None:
        self.add(parameter, arguments[0])

    def add(self, parameter: Tensor, inputs: Tensor) -> None:
        if self._last is None or self._last[0] is not inputs:  # Queries, keys and values read one tensor.
            columns = inputs.flatten(0, -2).T.contiguous()
            self._last = inputs, linear(columns, columns)
        self._sums[parameter] = self._sums.get(parameter, 0) + self._last[1]
        self._counts[parameter] = self._counts.get(parameter, 0) + inputs.shape[:-1].numel()

    def results(self) -> Iterator[tuple[Weight, Tensor]]:
        """A matrix that no linear layer reads, such as an untied embedding, has inputs that all count alike."""
        for parameter, weight in self._weights.items():
            if not self._counts.get(parameter):
                yield weight, torch.eye(weight.matrix.shape[1], device=parameter.device)
                continue
            moments = self._sums.pop(parameter) / self._counts[parameter]
            if not moments.isfinite().all():
                raise RunError(
                    f"The inputs of {weight.name} are not finite. Check the model with `parelm eval`."
                )
            yield weight, moments


def blocks_of(model: nn.Module) -> Sequence[nn.Module]:
    """The list of like layers that holds most of the parameters, the vocabulary's aside."""
    lists = [
        each
        for name, each in model.named_modules()
        if isinstance(each, nn.ModuleList) and "vocabulary" not in name
    ]
    return list(max(lists, key=count_parameters, default=[]))


@torch.no_grad()
def _block_by_block(
    model: LanguageModel, inputs: list[Tensor], weights: Sequence[Weight]
) -> Iterator[tuple[Weight, Tensor]]:
    blocks = blocks_of(model)
    owned = [set(block.parameters()) for block in blocks]
    outside = [weight for weight in weights if not any(weight.parameter in each for each in owned)]
    if outside:  # First, so that the blocks are calibrated on the embeddings that they will really get.
        moments = _Moments(outside)
        head = model.linear_head()
        with moments.watching(model):
            for ids in inputs:
                hidden = model(ids).hidden
                if head is not None:
                    moments.add(head.weight if head.weight._base is None else head.weight._base, hidden)
        yield from moments.results()

    hiddens, calls = (
        zip(*(_recorded_calls(model, blocks, ids) for ids in inputs), strict=True) if blocks else ((), ())
    )
    for index, block in enumerate(blocks):
        run: Callable[[], tuple[Tensor, ...]] = functools.partial(
            _replay, block, hiddens, [each[index] for each in calls]
        )
        moments = _Moments([weight for weight in weights if weight.parameter in owned[index]])
        with moments.watching(block):
            run()
        yield from moments.results()
        hiddens = run()  # Again, so that the next block sees what the changed one gives.


def _recorded_calls(
    model: LanguageModel, blocks: Sequence[nn.Module], ids: Tensor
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
        model(ids)
    if not first or len(calls) != len(blocks):
        raise UserError(
            "Calibration needs a model that passes its hidden states through a list of blocks, once each."
        )
    return first[0], calls


def _replay(block: nn.Module, hiddens: Sequence[Tensor], calls: Sequence[Call]) -> tuple[Tensor, ...]:
    outputs = (
        block(hidden, *arguments, **keywords)
        for hidden, (arguments, keywords) in zip(hiddens, calls, strict=True)
    )
    return tuple(output if isinstance(output, Tensor) else output[0] for output in outputs)
