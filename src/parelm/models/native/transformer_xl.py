"""Transformer-XL (Dai et al., 2019). Each layer remembers its own past inputs."""

from typing import Self

import torch
from pydantic import model_validator
from torch import Tensor, nn
from torch.nn import functional

from parelm.core.config import Count, Length, ProperFraction, Size
from parelm.layers.attention.relative import RelativeAttention, sinusoids
from parelm.layers.feed_forward import FeedForward
from parelm.models.base import MODELS
from parelm.models.native.adaptive import AdaptiveConfig, AdaptiveModel


@MODELS.register
class TransformerXLConfig(AdaptiveConfig):
    kind: str = "transformer_xl"
    """Transformer-XL (Dai et al., 2019)."""
    layers: Count = 4
    """The number of blocks."""
    heads: Size = 4
    """The number of attention heads."""
    ffn_width: Size | None = None
    """By default, four times `width`."""
    memory: Length = 128
    """The earlier positions that each block keeps."""
    dropout: ProperFraction = 0.0
    """The dropout rate."""
    pre_norm: bool = False
    """Whether norms come before each layer. The paper has them after each residual sum."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads or self.width % 2:
            raise ValueError(f"width {self.width} must be even, and a multiple of the {self.heads} heads")
        return self

    def build(self, vocab_size: int) -> "TransformerXL":
        return TransformerXL(self, vocab_size)


class XLBlock(nn.Module):
    def __init__(self, config: TransformerXLConfig) -> None:
        super().__init__()
        self.dropout, self.pre_norm = config.dropout, config.pre_norm
        self.attention_norm = nn.LayerNorm(config.width)
        self.attention = RelativeAttention(config.width, config.heads)
        self.ffn_norm = nn.LayerNorm(config.width)
        self.ffn = FeedForward(config.width, config.ffn_width or 4 * config.width, config.dropout)

    def forward(self, seen: Tensor, length: int, distances: Tensor) -> Tensor:
        attended = self.attention(self.attention_norm(seen) if self.pre_norm else seen, length, distances)
        x = seen[:, -length:] + functional.dropout(attended, self.dropout, self.training)
        if self.pre_norm:
            return x + self.ffn(self.ffn_norm(x))
        x = self.attention_norm(x)
        return self.ffn_norm(x + self.ffn(x))


class TransformerXL(AdaptiveModel):
    config: TransformerXLConfig

    def __init__(self, config: TransformerXLConfig, vocab_size: int) -> None:
        super().__init__(config, vocab_size)
        self.blocks = nn.ModuleList(XLBlock(config) for _ in range(config.layers))
        self.final_norm = nn.LayerNorm(config.width) if config.pre_norm else nn.Identity()

    def encode(self, x: Tensor, past: list[Tensor] | None) -> tuple[Tensor, list[Tensor]]:
        length, memories = x.shape[1], []
        distances = sinusoids(length + (past[0].shape[1] if past else 0), self.width, x.device).to(x.dtype)
        x = functional.dropout(x, self.config.dropout, self.training)
        for index, block in enumerate(self.blocks):
            seen = torch.cat([past[index], x], 1) if past else x
            memories.append(seen[:, -self.config.memory :].detach())
            x = block(seen, length, distances)
        return functional.dropout(self.final_norm(x), self.config.dropout, self.training), memories
