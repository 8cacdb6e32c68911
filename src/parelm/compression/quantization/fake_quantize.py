"""Fake quantization, with straight-through gradients.

The parameters hold the quantized values, and master weights take their place only for the optimizer's step.
So any layer works unchanged, and a tied weight is quantized once.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from parelm.compression.base import Method
from parelm.core.sharding import assign
from parelm.formats.base import NumberFormat, Quantized
from parelm.formats.registry import FORMATS
from parelm.models.record import record_of
from parelm.models.weights import Weight, weights_of


class FakeQuantize(Method):
    """A tensor with an entry in `scales` keeps them. Any other's follow its values from step to step."""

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

    @classmethod
    def holding(cls, model: nn.Module, names: Iterable[str]) -> "FakeQuantize":
        """Keeps those weights on the grids that the model's record has for them."""
        held = {name: record_of(model).quantized[name] for name in names}
        formats = {name: codes.format for name, codes in held.items()}
        return cls(model, formats, {name: codes.scales for name, codes in held.items()})

    @torch.no_grad()
    def _quantize(self, weight: Weight) -> Quantized:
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
            self._quantize(weight)

    def reimpose(self) -> None:
        for weight in self._weights:
            self._quantize(weight)

    def finalize(self) -> None:
        self._record.quantized.update({weight.name: self._quantize(weight) for weight in self._weights})

    def state_dict(self) -> dict[str, Any]:
        # For processes to compare.
        formats = {name: number_format.name for name, number_format in self.formats.items()}
        return {"unrounded": self._master_weights, "scales": self._scales, "formats": formats}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The formats are the checkpoint's too: choosing them again may not give the same."""
        stored = state.get("formats", {})
        self.formats = {
            name: FORMATS[stored[name]] if name in stored else own for name, own in self.formats.items()
        }
        self._scales = {name: state["scales"][name].to(own.device) for name, own in self._scales.items()}
        for name, master in self._master_weights.items():
            assign(master, state["unrounded"][name])
