"""ELECTRA (Clark et al., 2020): an encoder that tells which tokens a small masked model has replaced."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import torch
from pydantic import TypeAdapter, model_validator
from torch import Tensor, nn
from torch.nn import functional

from parelm.core.config import Count
from parelm.data.batch import IGNORED, Batch, TaskName
from parelm.layers.linear import Linear
from parelm.models.base import MODELS, Output, chunk_rows
from parelm.models.native.transformer import EncoderConfig, Transformer
from parelm.models.native.transformer_shape import TransformerShape

# How far the first layers attend, and then one more. Any later layer sees the whole text.
_NEAR_OFFSETS, _FAR_OFFSET = (1, 4), 32


@MODELS.register
class ElectraConfig(TransformerShape):
    kind: str = "electra"
    """ELECTRA's discriminator, which these keys describe, and its generator."""
    generator: EncoderConfig = EncoderConfig(layers=1, width=32, heads=2)
    """It inherits none of the discriminator's keys."""
    share_embeddings: bool = True
    """Whether both have one embedding, with projections if their widths differ."""

    @model_validator(mode="before")
    @classmethod
    def _look_at_neighbors_first(cls, values: Any) -> Any:
        """A replaced token shows against its neighbors. With rotary positions, a short run never finds those."""
        if not isinstance(values, Mapping) or "positions" in values or values.get("block") == "gmlp":
            return values
        with suppress(ValueError):  # The field's own check says what is wrong with it.
            layers = TypeAdapter(Count).validate_python(
                values.get("layers", cls.model_fields["layers"].default)
            )
            reach = [*_NEAR_OFFSETS[: layers - 1], _FAR_OFFSET, *[0] * layers][:layers]
            return {**values, "positions": {"kind": "shaw", "k": reach, "window": True, "values": True}}
        return values

    def task(self) -> TaskName:
        return "replaced"

    def for_context(self, context: int) -> Self:
        return (
            super().for_context(context).model_copy(update={"generator": self.generator.for_context(context)})
        )

    def build(self, vocab_size: int) -> "Electra":
        return Electra(self, vocab_size)


class _BorrowingGenerator(Transformer):
    """Reads and predicts through the discriminator's embedding matrix, which may be of another width."""

    def __init__(self, config: EncoderConfig, embedding: nn.Embedding) -> None:
        super().__init__(config, embedding.num_embeddings)
        inner, outer = config.width, embedding.embedding_dim
        self.embedding = nn.Embedding(embedding.num_embeddings, outer)
        self.head = Linear(outer, embedding.num_embeddings, config.head_bias)
        self.embedding.weight = embedding.weight
        if config.tie:
            self.head.weight = embedding.weight
        self.from_table = nn.Identity() if inner == outer else Linear(outer, inner, bias=False)
        self.to_table = nn.Identity() if inner == outer else Linear(inner, outer, bias=False)

    def looked_up(self, ids: Tensor) -> Tensor:
        rows = self.embedding(ids)
        return self.from_table(rows).to(rows.dtype)  # The residual stays float32 under autocast.

    def forward(
        self, ids: Tensor, state: Any = None, *, remember: bool = False, present: Tensor | None = None
    ) -> Output:
        return Output(self.to_table(super().forward(ids, present=present).hidden))


class Electra(Transformer):
    """Its own pass is the discriminator's, whose two classes are 0 for original and 1 for replaced."""

    def __init__(self, config: ElectraConfig, vocab_size: int) -> None:
        super().__init__(config, vocab_size, headless=True)
        self.detector = nn.Parameter(torch.zeros(config.width))
        self.detector_bias = nn.Parameter(torch.zeros(1))
        shares = config.share_embeddings
        self.generator = (
            _BorrowingGenerator(config.generator, self.embedding)
            if shares
            else config.generator.build(vocab_size)
        )
        limits = [limit for limit in (self.max_context, self.generator.max_context) if limit is not None]
        self.max_context = min(limits, default=None)
        self.skips_parameters |= self.generator.skips_parameters

    def drop_head(self) -> None:
        if hasattr(self, "generator"):
            del self.generator, self.detector, self.detector_bias

    def log_probs(self, hidden: Tensor) -> Tensor:
        return two_classes(functional.linear(hidden, self.detector[None], self.detector_bias).float())

    @torch.no_grad()
    def replaced(self, masked: Batch, generated: Output | None = None) -> Batch:
        """The text with the generator's draw at every selected position. A right draw counts as original."""
        assert masked.noise is not None
        hidden = (generated or self.generator.read(masked)).hidden
        selected, size = masked.targets != IGNORED, chunk_rows(self.vocab_size)
        draws = []
        for some, noise in zip(hidden[selected].split(size), masked.noise[selected].split(size), strict=True):
            totals = self.generator.log_probs(some).exp().cumsum(-1)
            draws.append(torch.searchsorted(totals, noise[:, None] * totals[:, -1:], right=True)[:, 0])
        inputs = masked.inputs.masked_scatter(selected, torch.cat(draws).clamp_max(self.vocab_size - 1))
        labels = (selected & (inputs != masked.targets)).long()
        if masked.present is not None:
            labels[~masked.present] = IGNORED
        return replace(masked, inputs=inputs, targets=labels)


def two_classes(logits: Tensor) -> Tensor:
    """[..., 1] logits of being replaced, to the log-probabilities of original and replaced."""
    return functional.logsigmoid(torch.cat([-logits, logits], -1))
