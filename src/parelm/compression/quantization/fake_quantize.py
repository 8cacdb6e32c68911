"""Training on a grid, with straight-through gradients.

The parameters hold the rounded values, and a float copy takes their place only for the optimizer's step.
So any layer works unchanged, and a tied weight is rounded once.
"""

from typing import Any

import torch
from torch import Tensor, nn

from parelm.compression.base import Method
from parelm.core.sharding import assign
from parelm.formats.base import NumberFormat, Quantized
from parelm.models.record import record_of
from parelm.models.weights import Weight, weights_of


class FakeQuantize(Method):
    """A tensor with an entry in `scales` keeps that grid. Any other's follows its values from step to step."""

    def __init__(
        self, model: nn.Module, formats: dict[str, NumberFormat], scales: dict[str, Tensor] | None = None
    ) -> None:
        weights = weights_of(model)
        self.formats = formats
        self._scales = {
            name: tensor.to(weights[name].parameter.device) for name, tensor in (scales or {}).items()
        }
        self._record = record_of(model)
        self._weights: list[Weight] = [weights[name] for name in formats]
        self._master_weights = {weight.name: torch.empty_like(weight.parameter) for weight in self._weights}
        self.after_step()

    @torch.no_grad()
    def _round(self, weight: Weight) -> Quantized:
        number_format, scales = self.formats[weight.name], self._scales.get(weight.name)
        matrix = weight.matrix
        quantized = number_format.quantize(matrix) if scales is None else number_format.encode(matrix, scales)
        assign(weight.parameter, weight.shaped(quantized.values()))
        return quantized

    @torch.no_grad()
    def before_step(self) -> None:
        for weight in self._weights:
            weight.parameter.copy_(self._master_weights[weight.name])

    def after_step(self) -> None:
        for weight in self._weights:
            self._master_weights[weight.name].copy_(weight.parameter.detach())
            self._round(weight)

    def reimpose(self) -> None:
        for weight in self._weights:
            self._round(weight)

    def finalize(self) -> None:
        self._record.quantized.update({weight.name: self._round(weight) for weight in self._weights})

    def state_dict(self) -> dict[str, Any]:
        formats = {
            name: number_format.name for name, number_format in self.formats.items()
        }  # For processes to compare.
        return {"unrounded": self._master_weights, "scales": self._scales, "formats": formats}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for part, tensors in (("unrounded", self._master_weights), ("scales", self._scales)):
            for name, tensor in tensors.items():
                assign(tensor, state[part][name])
