"""Transformer-XL's attention (Dai et al., 2019)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from parelm.layers.attention.positions import frequencies
from parelm.layers.linear import Linear


def sinusoids(count: int, width: int, device: torch.device) -> Tensor:
    """[count, width] for the distances count − 1 down to 0: sines, then cosines."""
    angles = torch.outer(
        torch.arange(count - 1, -1, -1, device=device).float(), frequencies(width, device=device)
    )
    return torch.cat([angles.sin(), angles.cos()], -1)


class RelativeAttention(nn.Module):
    """score(i, j) = ((q_i + u)·k_j + (q_i + v)·W·R_{i−j}) / √size."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = Linear(width, width, bias=False)
        self.key_value = Linear(width, 2 * width, bias=False)
        self.position = Linear(width, width, bias=False)
        self.out = Linear(width, width, bias=False)
        self.content_bias = nn.Parameter(torch.zeros(width))
        self.position_bias = nn.Parameter(torch.zeros(width))

    def forward(self, seen: Tensor, length: int, distances: Tensor) -> Tensor:
        """`seen` is [rows, memory + length, width]. Its last `length` positions are the queries."""
        total = seen.shape[1]

        def by_head(x: Tensor) -> Tensor:
            return x.unflatten(-1, (self.heads, -1)).transpose(-3, -2)

        query = self.query(seen[:, -length:])
        key, value = map(by_head, self.key_value(seen).chunk(2, -1))
        by_distance = by_head(query + self.position_bias) @ by_head(self.position(distances)).mT
        # Shift row i left by length − 1 − i, so that columns are keys. The future is filled from the −∞.
        padded = functional.pad(by_distance, (0, length), value=-torch.inf).flatten(-2)
        stride = total + length - 1
        by_key = padded[..., length - 1 : length - 1 + length * stride].unflatten(-1, (length, stride))[
            ..., :total
        ]
        scores = (by_head(query + self.content_bias) @ key.mT + by_key) * key.shape[-1] ** -0.5
        return self.out((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))
