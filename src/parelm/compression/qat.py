"""Quantization-aware training on the exact grids of GGUF's Q8_0 and Q4_0."""

from typing import ClassVar, Literal

from torch import nn

from parelm.compression.base import METHODS, MethodSetting, Phase
from parelm.compression.grid import HoldGrid, check_widths
from parelm.compression.targets import TargetedConfig
from parelm.layers.formats import Q4_0, Q8_0, NumberFormat

_FORMATS: dict[int, NumberFormat] = {4: Q4_0, 8: Q8_0}


@METHODS.register
class QatConfig(TargetedConfig):
    phase: ClassVar[Phase] = Phase.QUANTIZE
    kind: str = "qat"
    bits: Literal[4, 8] = 8
    embedding_bits: Literal[4, 8] | None = None  # As many as `bits`.

    def formats(self, model: nn.Module) -> dict[str, NumberFormat]:
        formats = {
            weight.name: _FORMATS[(self.embedding_bits or self.bits) if weight.is_table else self.bits]
            for weight in self.chosen_weights(model)
        }
        check_widths(
            formats,
            model,
            "Choose a width that is a multiple of that (after gates, by their key `multiple`), or exclude it.",
        )
        return formats

    def rehearse(self, model: nn.Module) -> None:
        self.formats(model)

    def build(self, model: nn.Module, setting: MethodSetting) -> HoldGrid:
        return HoldGrid(model, self.formats(model))
