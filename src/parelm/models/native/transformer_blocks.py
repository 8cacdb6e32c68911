"""The blocks of our Transformer. Each gives its output and what it would cache."""

from torch import Tensor, nn
from torch.nn import functional

from parelm.layers.attention.multi_head import Attention, SourceAttention, Surroundings
from parelm.layers.linear import Linear
from parelm.layers.rms_norm import RmsNorm
from parelm.layers.spatial_gate import SpatialGate
from parelm.models.native.transformer_shape import TransformerShape


def make_norm(config: TransformerShape) -> nn.Module:
    return (RmsNorm if config.norm == "rms" else nn.LayerNorm)(config.width, config.norm_eps)


def _start_as_identity(block: nn.Module, *last_layers: nn.Module) -> None:
    """That lets the first steps take a high learning rate."""
    for layer in block.modules():
        if isinstance(layer, Linear):
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
            if layer in last_layers:
                nn.init.zeros_(layer.weight)


class FeedForward(nn.Module):
    def __init__(self, config: TransformerShape) -> None:
        super().__init__()
        width, inner = config.width, config.chosen_ffn_width
        self.activation, self.dropout = config.activation, config.ffn_dropout
        self.gate = Linear(width, inner, config.bias) if config.activation == "swiglu" else None
        self.up = Linear(width, inner, config.bias)
        self.down = Linear(inner, width, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is not None:
            inner = functional.silu(self.gate(x)) * self.up(x)
        else:
            inner = functional.gelu(self.up(x)) if self.activation == "gelu" else self.up(x).relu()
        return self.down(functional.dropout(inner, self.dropout, self.training))


class Block(nn.Module):
    def __init__(self, config: TransformerShape, layer: int, causal: bool, reads_source: bool) -> None:
        super().__init__()
        self.placement, self.dropout = config.norm_placement, config.dropout
        shape, options = config.head_shape, (config.bias, config.attention_dropout)
        sizes = shape.key_size, shape.value_size
        self.attention_norm = make_norm(config)
        relative = config.positions.relative(layer, shape.heads, sizes, causal)
        self.attention = Attention(config.width, shape, causal, relative, *options)
        self.source_attention = None
        if reads_source:
            self.source_norm = make_norm(config)
            in_source = config.positions.in_source
            relative = (
                config.positions.relative(layer, shape.heads, sizes, causal=False) if in_source else None
            )
            self.source_attention = SourceAttention(config.width, shape, False, relative, *options)
        self.ffn_norm = make_norm(config)
        self.ffn = FeedForward(config)
        attentions = [child for child in self.children() if isinstance(child, Attention)]
        _start_as_identity(self, self.ffn.down, *(attention.out for attention in attentions))

    def forward(
        self, x: Tensor, around: Surroundings, past: list[Tensor] | None
    ) -> tuple[Tensor, list[Tensor]]:
        x, read = self._entering(self.attention_norm, x)
        added, cache = self.attention(read, around, past and past[:2])
        x = self._leaving(self.attention_norm, x, added)
        if self.source_attention is not None:
            x, read = self._entering(self.source_norm, x)
            added, of_source = self.source_attention(read, around, past and past[2:])
            x, cache = self._leaving(self.source_norm, x, added), cache + of_source
        x, read = self._entering(self.ffn_norm, x)
        return self._leaving(self.ffn_norm, x, self.ffn(read)), cache

    def _entering(self, norm: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        """The residual, and what the layer reads."""
        read = x if self.placement == "post" else norm(x)
        return x if self.placement == "pre" else read, read

    def _leaving(self, norm: nn.Module, x: Tensor, added: Tensor) -> Tensor:
        x = x + functional.dropout(added, self.dropout, self.training)
        return norm(x) if self.placement == "post" else x


class GatedMlpBlock(nn.Module):
    def __init__(self, config: TransformerShape, causal: bool) -> None:
        super().__init__()
        assert config.chosen_max_length is not None
        inner = config.chosen_ffn_width
        self.dropout, self.ffn_dropout = config.dropout, config.ffn_dropout
        self.norm = make_norm(config)
        self.up = Linear(config.width, inner, config.bias)
        self.spatial = SpatialGate(inner, config.chosen_max_length, causal, config.toeplitz, config.norm_eps)
        self.down = Linear(inner // 2, config.width, config.bias)
        _start_as_identity(self, self.down)

    def forward(
        self, x: Tensor, around: Surroundings, past: list[Tensor] | None
    ) -> tuple[Tensor, list[Tensor]]:
        inner = functional.dropout(functional.gelu(self.up(self.norm(x))), self.ffn_dropout, self.training)
        gated, cache = self.spatial(inner, around, past)
        return x + functional.dropout(self.down(gated), self.dropout, self.training), cache
