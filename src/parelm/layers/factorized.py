"""Linear layers that can lose components: ranks of a factorized one, or inputs of a whole one."""

import torch
from torch import Tensor

from parelm.layers.gates import Gateable
from parelm.layers.linear import Linear


def same_size_rank(inputs: int, outputs: int) -> int:
    """The rank at which two factors hold no more parameters than the whole matrix."""
    return max(1, inputs * outputs // (inputs + outputs))


class FactorizedLinear(Gateable):
    """y = ((x·P) ⊙ z)·Q + bias (Wang et al., 2020)."""

    def __init__(self, first: Linear, second: Linear) -> None:
        super().__init__()
        self.first = first
        self.second = second

    @classmethod
    def from_matrix(cls, matrix: Tensor, bias: Tensor | None, rank: int) -> "FactorizedLinear":
        """The best approximation of that rank to `matrix` [outputs, inputs]."""
        left, values, right = torch.linalg.svd(matrix.detach().cpu(), full_matrices=False)
        # With both factors at 0 a component would never get a gradient, as in a newly zeroed projection.
        first_scale = torch.where(values[:rank] > 0, values[:rank].sqrt(), 1.0)
        first, second = right[:rank] * first_scale[:, None], left[:, :rank] * values[:rank] / first_scale
        return cls(Linear.holding(first.to(matrix.device)), Linear.holding(second.to(matrix.device), bias))

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.gated(self.first(x)))

    @property
    def components(self) -> int:
        return self.first.out_features

    def component_norms(self) -> Tensor:
        return self.first.weight.detach().norm(dim=1) * self.second.weight.detach().norm(dim=0)

    def component_costs(self) -> dict[str, int]:
        return {"layers": self.first.in_features + self.second.out_features}

    def fold(self, factors: Tensor) -> None:
        live = factors != 0
        self.first = Linear.holding(self.first.weight[live])
        self.second = Linear.holding((self.second.weight * factors)[:, live], self.second.bias)


class SelectiveLinear(Gateable):
    """A whole matrix that reads only the input features in `selected`."""

    selected: Tensor

    def __init__(self, layer: Linear) -> None:
        super().__init__()
        self.layer = layer
        self.register_buffer("selected", torch.arange(layer.in_features, device=layer.weight.device).int())

    def forward(self, x: Tensor) -> Tensor:
        if len(self.selected) < x.shape[-1]:
            x = x.index_select(-1, self.selected)
        return self.layer(self.gated(x))

    @property
    def components(self) -> int:
        return self.layer.in_features

    def component_norms(self) -> Tensor:
        return self.layer.weight.detach().norm(dim=0)

    def component_costs(self) -> dict[str, int]:
        return {"layers": self.layer.out_features}

    def fold(self, factors: Tensor) -> None:
        live = factors != 0
        self.layer = Linear.holding((self.layer.weight * factors)[:, live], self.layer.bias)
        self.selected = self.selected[live]
