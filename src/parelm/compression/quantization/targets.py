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
from parelm.models.hf import HuggingFaceModel
from parelm.models.record import record_of
from parelm.models.weights import Weight, beyond_half, weights_of


class GgufTargetsConfig(TargetedConfig):
    phase: ClassVar[Phase] = Phase.QUANTIZE
    bits: Literal[4, 8] = 8
    """Short for the `format` `q4_0` or `q8_0`."""
    format: FormatName | None = None
    """The matrices' type."""
    embedding_bits: Literal[4, 8] | None = None
    """By default, `bits`."""
    embedding_format: FormatName | None = None
    """By default, the matrices' type. A tied embedding suffers most at 4 bits."""
    per_tensor: dict[str, FormatName] = Field(default_factory=dict)
    """Patterns with their own type."""

    def formats(self, model: nn.Module) -> dict[str, BlockFormat]:
        usual = self.format or f"q{self.bits}_0"
        for_embeddings = self.embedding_format or (
            f"q{self.embedding_bits}_0" if self.embedding_bits else usual
        )
        names = {
            weight.name: for_embeddings if weight.is_embedding else usual
            for weight in self.chosen_weights(model)
        }
        names |= settings_by_name(list(names), self.per_tensor, f"{self.kind}.per_tensor")
        return self.checked(model, {name: GGUF_FORMATS[chosen] for name, chosen in names.items()})

    def checked(self, model: nn.Module, formats: dict[str, BlockFormat]) -> dict[str, BlockFormat]:
        weights = weights_of(model)
        for name, number_format in formats.items():
            if (width := weights[name].inputs) % number_format.block:
                raise UserError(
                    f"{name} has {width} inputs, and {number_format.name} stores them in blocks of "
                    f"{number_format.block}. Choose another format or width (after gates, by their key "
                    "`multiple`), or exclude it."
                )
            require_half_range(weights[name])
            if name in record_of(model).masks and not number_format.keeps_zeros:
                keeping = ", ".join(other.name for other in GGUF_FORMATS.values() if other.keeps_zeros)
                raise UserError(
                    f"{name} is pruned, and {number_format.name} has no exact 0. Choose from: {keeping}."
                )
        return formats

    def rehearse(self, model: nn.Module) -> None:
        self.formats(model)


def require_half_range(weight: Weight) -> None:
    if beyond_half(weight):
        raise UserError(
            f"{weight.name} has values beyond float16, in which GGUF's formats keep their scales. "
            "Export the model as it is, or quantize it by a recipe whose method has that tensor under `exclude`."
        )


def block_limit(model: nn.Module, weight: Weight) -> int:
    """What a format's blocks must divide. Where llama.cpp wants columns reordered, they move in whole blocks."""
    if isinstance(model, HuggingFaceModel) and model.family is not None and model.family.gguf is not None:
        config = model.config.config
        for name, stored in model.family.gguf.stored.items():
            if stored.value_heads == "columns" and weight.name.endswith(name):
                groups, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
                return weight.inputs if groups in (1, heads) else weight.inputs // heads
    return weight.inputs
