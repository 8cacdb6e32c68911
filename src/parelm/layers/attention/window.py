"""MicroNet's attention: each position sees itself and a fixed number before it, by learned distances."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from parelm.layers.activation_quantizer import QuantizationPoint
from parelm.layers.linear import Linear


class WindowAttention(nn.Module):
    """score(i, j) = q_i·(k_j + r_{i−j}) / √size. Its cost is linear in the length."""

    def __init__(self, width: int, heads: int, head_size: int, window: int) -> None:
        super().__init__()
        self.heads, self.head_size, self.window = heads, head_size, window
        self.qkv = Linear(width, 3 * heads * head_size)
        self.out = Linear(heads * head_size, width, bias=False)
        self.distances = nn.Parameter(0.02 * torch.randn(window + 1, head_size))  # Row n is for i − j = n.
        self.after_qkv = QuantizationPoint()
        self.after_softmax = QuantizationPoint()
        self.after_mixing = QuantizationPoint()

    def forward(self, x: Tensor, past: Tensor | None) -> tuple[Tensor, Tensor]:
        """`past` and the returned state are keys and values: [2, rows, heads, up to `window`, size]."""
        rows, length, _ = x.shape
        projected = self.after_qkv(self.qkv(x)).view(rows, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        known = projected[1:] if past is None else torch.cat([past.to(projected.dtype), projected[1:]], 3)
        before_text = self.window - (known.shape[3] - length)

        # Queries go in blocks, each with the keys of its own positions and of the window before them.
        block = min(length, self.window)
        span, padding = block + self.window, -length % block
        queries = functional.pad(projected[0] * self.head_size**-0.5, (0, 0, 0, padding)).unflatten(
            2, (-1, block)
        )
        keys, values = self._blocks(functional.pad(known, (0, 0, before_text, padding)), block)
        scores = queries @ keys.mT + self._band(queries @ self.distances.flip(0).T, block)
        if before_text:
            key_positions = (
                torch.arange(span, device=x.device)
                + block * torch.arange(scores.shape[2], device=x.device)[:, None, None]
            )
            scores = scores + torch.where(key_positions < before_text, -torch.inf, 0.0).to(scores.dtype)
        mixed = (self.after_softmax(scores.softmax(-1)) @ values).flatten(2, 3)[:, :, :length]
        output = self.out(self.after_mixing(mixed.transpose(1, 2).flatten(2)))
        return output, known[:, :, :, -self.window :].detach()

    def _blocks(self, padded: Tensor, block: int) -> Tensor:
        """[..., positions, size] to [..., blocks, window + block, size]."""
        if padded.shape[-2] == self.window + block:
            return padded.unsqueeze(-3)
        tiles = padded.unflatten(-2, (-1, block))  # With several blocks, each is one window long.
        return torch.cat([tiles[..., :-1, :, :], tiles[..., 1:, :, :]], -2)

    def _band(self, by_distance: Tensor, block: int) -> Tensor:
        """Shift row i right by i, so that columns are keys. What lies outside the window becomes −∞."""
        span = block + self.window
        padded = functional.pad(by_distance, (0, block), value=-torch.inf)
        return padded.flatten(-2)[..., : block * span].unflatten(-1, (block, span))
