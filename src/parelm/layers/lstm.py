"""LSTM layers that read right-padded rows in either direction."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from parelm.core.derivatives import needs_second_order


def reversal(present: Tensor | None, like: Tensor) -> Tensor:
    """[rows, length, 1]: the positions that turn each row round, and leave its padding at the end."""
    rows, length = like.shape[:2]
    positions = torch.arange(length, device=like.device).expand(rows, length)
    lengths = length if present is None else present.sum(1, keepdim=True)
    return torch.where(positions < lengths, lengths - 1 - positions, positions)[..., None]


class Lstm(nn.Module):
    """One direction. The gates are in PyTorch's order: input, forget, cell, output."""

    def __init__(self, inputs: int, units: int, backward: bool) -> None:
        super().__init__()
        self.backward = backward
        self.input_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(4 * units, inputs)))
        self.recurrent_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(4 * units, units)))
        # Remembers at first.
        self.bias = nn.Parameter(torch.tensor([0.0, 1.0, 0.0, 0.0]).repeat_interleave(units))

    def forward(self, x: Tensor, turned: Tensor) -> Tensor:
        x = (x.take_along_dim(turned, 1) if self.backward else x).to(self.bias.dtype)
        start = x.new_zeros(1, len(x), self.recurrent_weight.shape[1])
        weights = [self.input_weight, self.recurrent_weight, self.bias, torch.zeros_like(self.bias)]
        with ExitStack() as settings:
            settings.enter_context(torch.autocast(x.device.type, enabled=False))
            # cuDNN wants the weights in one buffer, and has no second derivative.
            settings.enter_context(torch.backends.cudnn.flags(enabled=False))
            if needs_second_order():
                settings.enter_context(torch.backends.mkldnn.flags(enabled=False, allow_tf32=None))
            y = torch.lstm(x, (start, start), weights, True, 1, 0.0, torch.is_grad_enabled(), False, True)[0]
        return y.take_along_dim(turned, 1) if self.backward else y
