"""Which GGUF format each tensor gets."""

from typing import ClassVar, Literal

from pydantic import Field
from torch import nn

from parelm.compression.base import Phase
from parelm.compression.targets import TargetedConfig
from parelm.core.errors import UserError
from parelm.core.patterns import settings_by_name
from parelm.formats.blocks import BlockFormat
from parelm.formats.gguf import GGUF_FORMATS, FormatName
from parelm.models.record import record_of
from parelm.models.weights import weights_of


class GgufTargetsConfig(TargetedConfig):
    """`bits: 4` is short for `format: q4_0`, and `bits: 8` for `q8_0`."""

    phase: ClassVar[Phase] = Phase.QUANTIZE
    bits: Literal[4, 8] = 8
    format: FormatName | None = None
    embedding_bits: Literal[4, 8] | None = None
    embedding_format: FormatName | None = None
    per_tensor: dict[str, FormatName] = Field(default_factory=dict)

    def formats(self, model: nn.Module) -> dict[str, BlockFormat]:
        usual = self.format or f"q{self.bits}_0"
        for_tables = self.embedding_format or (f"q{self.embedding_bits}_0" if self.embedding_bits else usual)
        names = {
            weight.name: for_tables if weight.is_embedding else usual for weight in self.chosen_weights(model)
        }
        names |= settings_by_name(list(names), self.per_tensor, f"{self.kind}.per_tensor")
        return self.checked(model, {name: GGUF_FORMATS[chosen] for name, chosen in names.items()})

    def checked(self, model: nn.Module, formats: dict[str, BlockFormat]) -> dict[str, BlockFormat]:
        weights = weights_of(model)
        for name, number_format in formats.items():
            if (width := weights[name].matrix.shape[1]) % number_format.block:
                raise UserError(
                    f"{name} has {width} inputs, and {number_format.name} stores them in blocks of "
                    f"{number_format.block}. Choose another format or width (after gates, by their key "
                    "`multiple`), or exclude it."
                )
            if name in record_of(model).masks and not number_format.keeps_zeros:
                keeping = ", ".join(each.name for each in GGUF_FORMATS.values() if each.keeps_zeros)
                raise UserError(
                    f"{name} is pruned, and {number_format.name} has no exact 0. Choose from: {keeping}."
                )
        return formats

    def rehearse(self, model: nn.Module) -> None:
        self.formats(model)
