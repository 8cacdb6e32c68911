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
    """`on_grid` says that the weights are rounded already. Rounding again can shift a range-based grid."""

    def __init__(self, model: nn.Module, formats: dict[str, NumberFormat], on_grid: bool = False) -> None:
        weights = weights_of(model)
        self.formats = formats
        self._record = record_of(model)
        self._weights: list[Weight] = [weights[name] for name in formats]
        self._unrounded = {weight.name: weight.parameter.detach().clone() for weight in self._weights}
        self._untouched = on_grid
        if not on_grid:
            self.after_step()

    @torch.no_grad()
    def before_step(self) -> None:
        for weight in self._weights:
            weight.parameter.copy_(self._unrounded[weight.name])

    @torch.no_grad()
    def after_step(self) -> None:
        self._untouched = False
        for weight in self._weights:
            self._unrounded[weight.name].copy_(weight.parameter)
            weight.parameter.copy_(weight.shaped(self.formats[weight.name].round(weight.matrix)))

    @torch.no_grad()
    def finalize(self) -> None:
        for weight in () if self._untouched else self._weights:
            quantized = self.formats[weight.name].quantize(weight.matrix)
            self._record.quantized[weight.name] = quantized
            weight.parameter.copy_(weight.shaped(quantized.values()))

    def state_dict(self) -> dict[str, Any]:
        return {"unrounded": self._unrounded, "untouched": self._untouched}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._untouched = state["untouched"]
        for name, unrounded in self._unrounded.items():
            unrounded.copy_(state["unrounded"][name])
