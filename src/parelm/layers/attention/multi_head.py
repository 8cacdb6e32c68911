"""Attention, causal or bidirectional, with grouped queries, any scheme of positions and a key-value cache."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from parelm.layers.attention.positions import OffsetVectors, Relative, rotate
from parelm.layers.linear import Linear

# Up to here, plain products are two to four times as fast as the CPU's fused kernel in bfloat16.
_LONGEST_PLAIN_ATTENTION = 512
# That kernel takes keys 512 at a time, and so scores many that are hidden. Fewer queries at once need fewer keys.
_QUERIES_AT_ONCE, _LONGEST_SPLIT_ATTENTION = 128, 1024


class Surroundings(NamedTuple):
    """What every block of one pass is told."""

    start: int = 0  # The position of the first token.
    angles: Tensor | None = None  # Of rotary positions.
    present: Tensor | None = None  # [rows, length]: False at padding.
    source: Tensor | None = None  # The encoder's states.
    source_present: Tensor | None = None


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Causal attention over [batch, heads, length, size]. The queries are the last of the keys' positions."""
    (_, heads, length, size), keys = query.shape, key.shape[2]
    groups = heads // key.shape[1]
    if query.is_cpu and query.dtype == torch.bfloat16 and keys <= _LONGEST_PLAIN_ATTENTION:
        if groups > 1:
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        hidden = query.new_full((length, keys), -torch.inf).triu(keys - length + 1)
        scores = torch.baddbmm(hidden, query.flatten(0, 1), key.flatten(0, 1).mT, alpha=size**-0.5)
        return (scores.softmax(-1) @ value.flatten(0, 1)).unflatten(0, query.shape[:2])
    if query.is_cpu and 2 * _QUERIES_AT_ONCE <= length <= keys <= _LONGEST_SPLIT_ATTENTION:
        ends = [*range(keys - length + _QUERIES_AT_ONCE, keys, _QUERIES_AT_ONCE), keys]
        parts = zip(query.split(_QUERIES_AT_ONCE, 2), ends, strict=True)
        mixed = [attend(part, key[:, :, :end], value[:, :, :end]).transpose(1, 2) for part, end in parts]
        return torch.cat(mixed, 1).transpose(1, 2)
    visible = (
        query.new_ones(length, keys, dtype=torch.bool).tril(keys - length) if 1 < length < keys else None
    )
    return functional.scaled_dot_product_attention(
        query, key, value, attn_mask=visible, is_causal=length == keys, enable_gqa=groups > 1
    )


class HeadShape(NamedTuple):
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    projected: bool = True  # Whether an output layer follows.


class Attention(nn.Module):
    def __init__(
        self,
        width: int,
        shape: HeadShape,
        causal: bool,
        relative: Relative | None = None,
        bias: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.head_size, self.value_size = shape.key_size, shape.value_size
        self.causal = causal
        self.dropout = dropout  # Of the attention weights.
        self.query = Linear(width, shape.heads * shape.key_size, bias)
        self.key = Linear(width, shape.kv_heads * shape.key_size, bias)
        self.value = Linear(width, shape.kv_heads * shape.value_size, bias)
        self.out = Linear(shape.heads * shape.value_size, width, bias) if shape.projected else nn.Identity()
        self.relative = relative

    def forward(
        self, x: Tensor, around: Surroundings, past: list[Tensor] | None
    ) -> tuple[Tensor, list[Tensor]]:
        """`x` is [batch, length, width]; `past` is the keys and values of the positions before it."""
        query, (key, value) = _by_head(self.query(x), self.head_size), self._keys_and_values(x)
        if around.angles is not None:
            query, key = rotate(query, around.angles), rotate(key, around.angles)
        if past:
            key, value = torch.cat([past[0], key], 2), torch.cat([past[1], value], 2)
        return self._output(query, key, value, around.start, around.present), [key, value]

    def _keys_and_values(self, x: Tensor) -> list[Tensor]:
        return [_by_head(self.key(x), self.head_size), _by_head(self.value(x), self.value_size)]

    def _output(
        self, query: Tensor, key: Tensor, value: Tensor, start: int, present: Tensor | None
    ) -> Tensor:
        if self.causal and self.relative is None and not (self.training and self.dropout):
            mixed = attend(query, key, value)
        else:
            mixed = self._mixed(query, key, value, start, present)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def _mixed(self, query: Tensor, key: Tensor, value: Tensor, start: int, present: Tensor | None) -> Tensor:
        relative, dropout = self.relative, self.dropout if self.training else 0.0
        positions = torch.arange(max(start + query.shape[2], key.shape[2]), device=query.device)
        offsets = positions[: key.shape[2]] - positions[start : start + query.shape[2], None]
        # Padding is on the right, so a causal model never sees any.
        mask = offsets <= 0 if self.causal else None if present is None else present[:, None, None]
        if relative is not None:
            if relative.reach is not None:
                near = offsets.abs() <= relative.reach
                mask = near if mask is None else mask & near
            bias = relative(query, offsets).to(query.dtype)
            # Finite, as a window can leave a padded position nothing to attend to.
            mask = bias if mask is None else torch.where(mask, bias, torch.finfo(bias.dtype).min / 2)
        if (groups := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        if not isinstance(relative, OffsetVectors) or relative.values is None:
            return functional.scaled_dot_product_attention(query, key, value, mask, dropout)
        weights = functional.dropout((query @ key.mT * self.head_size**-0.5 + mask).softmax(-1), dropout)
        return weights @ value + relative.mixed_values(weights, offsets)


class SourceAttention(Attention):
    """A decoder's attention to its encoder's states, whose keys and values are made once."""

    def forward(
        self, x: Tensor, around: Surroundings, past: list[Tensor] | None
    ) -> tuple[Tensor, list[Tensor]]:
        assert around.source is not None
        key, value = past or self._keys_and_values(around.source)
        query = _by_head(self.query(x), self.head_size)
        return self._output(query, key, value, around.start, around.source_present), [key, value]


def _by_head(x: Tensor, size: int) -> Tensor:
    return x.unflatten(-1, (-1, size)).transpose(1, 2)
