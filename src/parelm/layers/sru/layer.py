"""One Simple Recurrent Unit layer: a single product for all time steps, then an element-wise recurrence."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from parelm.layers.factorized import FactorizedLinear
from parelm.layers.linear import Linear
from parelm.layers.sru.recurrence import Inputs, recur


class SRULayer(nn.Module):
    def __init__(
        self,
        inputs: int,
        width: int,
        rank: int | None = None,
        *,
        dropout: float = 0.0,
        input_dropout: float = 0.0,
        highway_bias: float = 0.0,
        layer_norm: bool = False,
        rescale: bool = False,
        tanh: bool = False,
    ) -> None:
        super().__init__()
        self.width, self.tanh = width, tanh
        self.dropout, self.input_dropout = dropout, input_dropout
        self.skip_scale = math.sqrt(1 + 2 * math.exp(highway_bias)) if rescale else 1.0
        self.norm = nn.LayerNorm(inputs) if layer_norm else nn.Identity()
        # Its outputs are the candidate, the two gates, and the skip path if the widths differ.
        last = _evenly_spread(rank or inputs, (3 if inputs == width else 4) * width)
        last.weight.data[width : 3 * width] *= 0.5**0.5
        self.projection: nn.Module = (
            last if rank is None else FactorizedLinear(_evenly_spread(inputs, rank), last)
        )
        self.state_weights = nn.Parameter(torch.empty(2 * width).uniform_(-(1.5**0.5), 1.5**0.5))
        self.bias = nn.Parameter(torch.cat([torch.zeros(width), torch.full((width,), highway_bias)]))

    def forward(
        self, x: Tensor, state: Tensor | None = None, real: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`x` is [rows, length, inputs]; `real` is False at padding. Gives the outputs and the last state."""
        rows, length, _ = x.shape
        read = self.norm(x)
        if self.training and self.input_dropout:
            read = read * functional.dropout(x.new_ones(rows, 1, x.shape[2]), self.input_dropout)
        u = self.projection(read).to(self.bias.dtype).unflatten(2, (-1, self.width))
        if u.shape[2] == 4:
            u, skip = u[:, :, :3], u[:, :, 3]
        else:
            skip = x.to(u.dtype) if self.skip_scale == 1 else x.to(u.dtype) * self.skip_scale
        inputs = Inputs(
            u,
            skip,
            self.state_weights.view(2, -1),
            self.bias.view(2, -1),
            u.new_zeros(rows, self.width) if state is None else state.expand(rows, self.width),
            functional.dropout(u.new_ones(rows, self.width), self.dropout, self.training),
            u.new_ones(rows, length, dtype=torch.bool) if real is None else real.expand(rows, length),
        )
        return recur(inputs, self.tanh)


def _evenly_spread(inputs: int, outputs: int) -> Linear:
    """Uniform with variance 1/inputs."""
    layer = Linear(inputs, outputs, bias=False)
    nn.init.uniform_(layer.weight, -math.sqrt(3 / inputs), math.sqrt(3 / inputs))
    return layer
