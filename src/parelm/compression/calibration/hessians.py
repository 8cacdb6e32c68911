"""The mean of x·xᵀ over the inputs of linear layers."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from parelm.compression.calibration.regression import summed_products
from parelm.core.errors import RunError
from parelm.models.weights import Weight, dense_parts


def require_finite(hessian: Tensor, weight: Weight) -> None:
    if not hessian.isfinite().all():
        raise RunError(f"The inputs of {weight.name} are not finite. Check the model with `parelm eval`.")


class Hessians:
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
            rows = inputs.flatten(0, -2)
            self._last = inputs, summed_products(rows, rows)
        self._sums[parameter] = self._sums.get(parameter, 0) + self._last[1]
        self._counts[parameter] = self._counts.get(parameter, 0) + inputs.shape[:-1].numel()

    def results(self) -> Iterator[tuple[Weight, Tensor]]:
        """A matrix that no linear layer reads, such as an untied embedding, has inputs that all count alike."""
        for parameter, weight in self._weights.items():
            if not self._counts.get(parameter):
                yield weight, torch.eye(weight.matrix.shape[1], device=parameter.device)
                continue
            hessian = self._sums.pop(parameter) / self._counts[parameter]
            require_finite(hessian, weight)
            yield weight, hessian
