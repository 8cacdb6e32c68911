"""MicroNet (Yan et al., 2020): a Transformer-XL variant whose attention is a short sliding window."""

from torch import Tensor, nn
from torch.nn import functional

from parelm.core.config import Count, Length, ProperFraction, Size
from parelm.layers.activation_quantizer import QuantizationPoint
from parelm.layers.attention.window import WindowAttention
from parelm.layers.feed_forward import FeedForward
from parelm.models.base import MODELS
from parelm.models.native.adaptive import AdaptiveConfig, AdaptiveModel


@MODELS.register
class MicroNetConfig(AdaptiveConfig):
    kind: str = "micronet"
    """A pre-norm Transformer with sliding-window attention and learned relative positions (Yan et al., 2020)."""
    layers: Count = 4
    """The number of blocks."""
    heads: Size = 4
    """The number of attention heads."""
    head_size: Size = 24
    """The size of each."""
    ffn_width: Size | None = None
    """By default, three times `width`."""
    window: Length = 96
    """The tokens that attention reaches back."""
    dropout: ProperFraction = 0.0
    """The dropout rate."""

    def build(self, vocab_size: int) -> "MicroNet":
        return MicroNet(self, vocab_size)


class MicroNetBlock(nn.Module):
    def __init__(self, config: MicroNetConfig) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.attention_norm = nn.LayerNorm(config.width)
        self.attention = WindowAttention(config.width, config.heads, config.head_size, config.window)
        self.ffn_norm = nn.LayerNorm(config.width)
        self.ffn = FeedForward(config.width, config.ffn_width or 3 * config.width, config.dropout, True)
        self.after_attention_norm = QuantizationPoint()
        self.after_ffn_norm = QuantizationPoint()

    def forward(self, x: Tensor, past: Tensor | None) -> tuple[Tensor, Tensor]:
        attended, state = self.attention(self.after_attention_norm(self.attention_norm(x)), past)
        x = x + functional.dropout(attended, self.dropout, self.training)
        return x + self.ffn(self.after_ffn_norm(self.ffn_norm(x))), state


class MicroNet(AdaptiveModel):
    config: MicroNetConfig

    def __init__(self, config: MicroNetConfig, vocab_size: int) -> None:
        super().__init__(config, vocab_size)
        self.blocks = nn.ModuleList(MicroNetBlock(config) for _ in range(config.layers))
        self.after_blocks = QuantizationPoint()

    def encode(self, x: Tensor, past: list[Tensor] | None) -> tuple[Tensor, list[Tensor]]:
        x, states = functional.dropout(x, self.config.dropout, self.training), []
        for index, block in enumerate(self.blocks):
            x, state = block(x, past[index] if past else None)
            states.append(state)
        return self.after_blocks(x), states

    def position_tables(self) -> list[nn.Parameter]:
        return [module.distances for module in self.modules() if isinstance(module, WindowAttention)]

    def attention_products(self) -> int:
        """Multiply-adds a token outside the weight matrices: keys, distances, values and the cache."""
        config = self.config
        windows = 3 * config.layers * config.heads * config.head_size * (config.window + 1)
        return windows + (0 if self.cache is None else int(self.cache.size) * config.width)
