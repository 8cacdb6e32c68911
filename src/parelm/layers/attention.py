"""Causal self-attention with rotary positions, grouped queries and a key-value cache."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from parelm.layers.linear import Linear

# Up to here, plain products are two to four times as fast as the CPU's fused kernel in bfloat16.
_LONGEST_PLAIN_ATTENTION = 512


def rotary_angles(start: int, length: int, head_size: int, base: float, device: torch.device) -> Tensor:
    """[2, length, head_size]: cosines, then sines with the sign that `rotate` needs."""
    frequencies = 1 / base ** (torch.arange(0, head_size, 2, device=device).float() / head_size)
    angles = torch.outer(torch.arange(start, start + length, device=device).float(), frequencies)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)])


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    """Turn channel i together with channel i + size/2, as Hugging Face's Llama does."""
    cos, sin = angles.to(heads.dtype)
    return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, -1), sin)


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Causal attention over [batch, heads, length, size]. The queries are the last of the keys' positions."""
    (_, heads, length, size), keys = query.shape, key.shape[2]
    groups = heads // key.shape[1]
    if query.is_cpu and query.dtype == torch.bfloat16 and keys <= _LONGEST_PLAIN_ATTENTION:
        if groups > 1:
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        hidden = query.new_full((length, keys), -torch.inf).triu(keys - length + 1)
        scores = torch.baddbmm(hidden, query.flatten(0, 1), key.flatten(0, 1).mT, alpha=size**-0.5)
        return (scores.softmax(-1) @ value.flatten(0, 1)).view_as(query)
    visible = (
        query.new_ones(length, keys, dtype=torch.bool).tril(keys - length) if 1 < length < keys else None
    )
    return functional.scaled_dot_product_attention(
        query, key, value, attn_mask=visible, is_causal=length == keys, enable_gqa=groups > 1
    )


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, kv_heads: int, head_size: int, dropout: float) -> None:
        super().__init__()
        self.head_size = head_size
        self.dropout = dropout
        self.query = Linear(width, heads * head_size, bias=False)
        self.key = Linear(width, kv_heads * self.head_size, bias=False)
        self.value = Linear(width, kv_heads * self.head_size, bias=False)
        self.out = Linear(heads * head_size, width, bias=False)

    def forward(self, x: Tensor, angles: Tensor, past: list[Tensor] | None) -> tuple[Tensor, list[Tensor]]:
        """`x` is [batch, length, width]; `past` is the keys and values of the positions before it."""
        batch, length, _ = x.shape
        query, key, value = (
            projection(x).view(batch, length, -1, self.head_size).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        query, key = rotate(query, angles), rotate(key, angles)
        if past is not None:
            key, value = torch.cat([past[0], key], 2), torch.cat([past[1], value], 2)
        mixed = attend(query, key, value)
        output = self.out(mixed.transpose(1, 2).reshape(batch, length, -1))
        return functional.dropout(output, self.dropout, self.training), [key, value]
