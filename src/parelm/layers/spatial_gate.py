"""gMLP's spatial gating unit (Liu et al., 2021): half of the channels, mixed across positions, gate the rest."""

import torch
from torch import Tensor, nn

from parelm.layers.attention.multi_head import Surroundings


class SpatialGate(nn.Module):
    """With `toeplitz`, a weight depends only on the offset between two positions, which is learned sooner."""

    def __init__(self, channels: int, length: int, causal: bool, toeplitz: bool, eps: float) -> None:
        super().__init__()
        self.causal = causal
        self.norm = nn.LayerNorm(channels // 2, eps)
        # The unit starts by passing the first half through.
        shape = (2 * length - 1,) if toeplitz else (length, length)
        self.mixing = nn.Parameter(torch.empty(shape).uniform_(-1e-3 / length, 1e-3 / length))
        self.bias = nn.Parameter(torch.ones(length))

    def matrix(self, start: int, stop: int) -> Tensor:
        """How the positions from `start` up to `stop` read all those up to `stop`."""
        if self.mixing.ndim == 1:
            positions = torch.arange(stop, device=self.mixing.device)
            matrix = self.mixing[positions - positions[start:, None] + len(self.bias) - 1]
        else:
            matrix = self.mixing[start:stop, :stop]
        return matrix.tril(start) if self.causal else matrix

    def forward(
        self, x: Tensor, around: Surroundings, past: list[Tensor] | None
    ) -> tuple[Tensor, list[Tensor]]:
        gated, gating = x.chunk(2, -1)
        gating = self.norm(gating)
        if around.present is not None:
            gating = gating * around.present[..., None]
        if past:
            gating = torch.cat([past[0][:, 0], gating], 1)
        start, stop = around.start, around.start + x.shape[1]
        gate = self.matrix(start, stop) @ gating + self.bias[start:stop, None]
        return gated * gate, [gating[:, None]]  # Laid out as the keys of one head.
