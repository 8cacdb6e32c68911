"""Our Transformer as an encoder and a decoder that share one embedding matrix."""

from typing import Any, Self

from pydantic import model_validator
from torch import Tensor

from parelm.core.config import Count
from parelm.data.batch import TaskName
from parelm.layers.attention.multi_head import Surroundings
from parelm.models.base import MODELS, Output
from parelm.models.native.transformer import EncoderConfig, Transformer
from parelm.models.native.transformer_shape import TransformerShape


@MODELS.register
class EncoderDecoderConfig(TransformerShape):
    kind: str = "encoder_decoder"
    """A Transformer encoder and decoder, with one embedding."""
    encoder_layers: Count | None = None
    """By default, `layers`."""

    @model_validator(mode="after")
    def _check_both(self) -> Self:
        if self.block != "attention":
            raise ValueError("a decoder attends to its source, so it cannot be made of gmlp blocks")
        if isinstance(self.positions.k, list) and self.encoder_layers not in (None, self.layers):
            raise ValueError("a list in positions.k serves both stacks, so they need equally many layers")
        return self

    def task(self) -> TaskName:
        return "seq2seq"

    def build(self, vocab_size: int) -> "EncoderDecoder":
        return EncoderDecoder(self, vocab_size)


class EncoderDecoder(Transformer):
    """The decoder's parts have a causal model's names, and the encoder's have them under `encoder`."""

    def __init__(self, config: EncoderDecoderConfig, vocab_size: int) -> None:
        super().__init__(config, vocab_size)
        settings = config.model_dump(exclude={"kind", "encoder_layers"})
        settings["layers"] = config.encoder_layers or config.layers
        self.encoder = Transformer(EncoderConfig(**settings), vocab_size, headless=True)
        self.encoder.embedding.weight = self.embedding.weight
        if self.encoder.position_table is not None and self.position_table is not None:
            self.encoder.position_table.weight = self.position_table.weight

    def encode_source(self, source: Tensor, present: Tensor | None) -> dict[str, Any]:
        return {"source": self.encoder(source, present=present).hidden, "present": present, "cache": None}

    def forward(
        self, ids: Tensor, state: Any = None, *, remember: bool = False, present: Tensor | None = None
    ) -> Output:
        around = Surroundings(source=state["source"], source_present=state["present"])
        output = self.through_blocks(self.looked_up(ids), state["cache"], remember, around)
        return Output(output.hidden, state | {"cache": output.state} if remember else None)
