"""Training on a grid, with straight-through gradients.

The parameters hold the rounded values, and a float copy takes their place only for the optimizer's step.
So any layer works unchanged, and a tied weight is rounded once.
"""

from typing import Any

import torch
from torch import nn

from parelm.compression.base import Method
from parelm.core.errors import UserError
from parelm.layers.formats import NumberFormat
from parelm.models.record import record_of
from parelm.models.weights import Weight, weights_of


def check_widths(formats: dict[str, NumberFormat], model: nn.Module, remedy: str) -> None:
    weights = weights_of(model)
    for name, number_format in formats.items():
        if (width := weights[name].matrix.shape[1]) % number_format.block:
            raise UserError(
                f"{name} has {width} inputs, and {number_format.name} stores them in blocks of "
                f"{number_format.block}. {remedy}"
            )


class HoldGrid(Method):
    def __init__(self, model: nn.Module, formats: dict[str, NumberFormat]) -> None:
        weights = weights_of(model)
        self.formats = formats
        self._record = record_of(model)
        self._weights: list[Weight] = [weights[name] for name in formats]
        self._unrounded = {weight.name: torch.empty_like(weight.parameter) for weight in self._weights}
        self.after_step()

    @torch.no_grad()
    def before_step(self) -> None:
        for weight in self._weights:
            weight.parameter.copy_(self._unrounded[weight.name])

    @torch.no_grad()
    def after_step(self) -> None:
        for weight in self._weights:
            self._unrounded[weight.name].copy_(weight.parameter)
            weight.parameter.copy_(weight.shaped(self.formats[weight.name].round(weight.matrix)))

    @torch.no_grad()
    def finalize(self) -> None:
        for weight in self._weights:
            quantized = self._record.quantized[weight.name] = self.formats[weight.name].quantize(
                weight.matrix
            )
            weight.parameter.copy_(weight.shaped(quantized.values()))

    def state_dict(self) -> dict[str, Any]:
        return {"unrounded": self._unrounded}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, unrounded in self._unrounded.items():
            unrounded.copy_(state["unrounded"][name])
