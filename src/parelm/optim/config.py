"""Optimizer settings, and the PyTorch optimizers that they stand for."""

from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat
from torch import nn

from parelm.core.config import Config, KindConfig, OneOrMany, Patterns, ProperFraction
from parelm.optim.adam import Adam, AdamW
from parelm.optim.muon import Muon

OptimizerKind = Literal["adamw", "adam", "sgd", "adadelta", "muon"]

_NARROW_WIDTH = 160
_RELATIVE_RATE = 2e-3
# For a new model up to that width, then for one that is already trained.
_DEFAULT_LEARNING_RATES: dict[OptimizerKind, tuple[float, float]] = {
    "adamw": (2e-3, 1e-4),
    "adam": (2e-3, 1e-4),
    "muon": (1e-2, 5e-4),
    "sgd": (0.1, 0.01),
    "adadelta": (1.0, 0.1),
}


class GroupConfig(Config):
    match: Patterns
    """Patterns of its parameters."""
    kind: OptimizerKind | None = None
    """By default, the optimizer's."""
    lr: NonNegativeFloat | None = None
    """By default, the optimizer's. A rate that is given here ignores `layer_decay`."""
    weight_decay: NonNegativeFloat | None = None
    """By default the optimizer's for matrices, and 0 for vectors."""


class OptimizerConfig(KindConfig):
    kind: OptimizerKind | Literal["auto"] = "auto"
    """`auto` is Muon for a new model and AdamW for a trained one. Muon leaves embeddings and vectors to AdamW, at
    the same rate."""
    lr: NonNegativeFloat | None = None
    """By default 0.01 for Muon, 0.002 for Adam, 0.1 for SGD and 1 for Adadelta, times √(160 / width) above that
    width. For a trained model, 5e-4, 1e-4, 0.01 and 0.1. With `relative`, 0.002."""
    relative: bool = False
    """Whether each tensor's rate is multiplied by its median magnitude at the start of the stage."""
    weight_decay: NonNegativeFloat = 0.01
    """On matrices only, unless a group says otherwise."""
    betas: tuple[ProperFraction, ProperFraction] = (0.9, 0.95)
    """Adam's."""
    momentum: ProperFraction = 0.9
    """SGD's and Muon's, and Adadelta's ρ."""
    nesterov: bool = False
    """Whether SGD's momentum is Nesterov's."""
    eps: float = Field(1e-8, gt=0)
    """Adam's ε, and Adadelta's, which is at least 1e-6."""
    layer_decay: float = Field(1.0, gt=0, le=1)
    """Each layer's learning rate, relative to the one above it. Embeddings are the lowest."""
    groups: Annotated[list[GroupConfig], OneOrMany] = Field(default_factory=list)
    """Parameters with settings of their own. The first group that matches wins."""

    def chosen_kind(self, trained: bool) -> OptimizerKind:
        if self.kind == "auto":
            return "adamw" if trained else "muon"
        return self.kind

    def chosen_learning_rate(self, trained: bool, width: int) -> float:
        if self.lr is not None:
            return self.lr
        if self.relative:
            return _RELATIVE_RATE
        lr = _DEFAULT_LEARNING_RATES[self.chosen_kind(trained)][trained]
        # A wider model starts with smaller weights, so the same step would move it further.
        return lr if trained else lr * min(1.0, _NARROW_WIDTH / width) ** 0.5

    def build(
        self, kind: OptimizerKind, parameters: list[nn.Parameter], lr: float, decay: float
    ) -> torch.optim.Optimizer:
        if kind == "muon":
            return Muon(parameters, lr, self.momentum, decay)
        if kind == "sgd":
            nesterov = self.nesterov and self.momentum > 0
            return torch.optim.SGD(parameters, lr, self.momentum, weight_decay=decay, nesterov=nesterov)
        if kind == "adadelta":
            eps = max(self.eps, 1e-6)  # It also sets the size of the first updates.
            return torch.optim.Adadelta(parameters, lr, self.momentum, eps, decay)
        return (AdamW if kind == "adamw" else Adam)(parameters, lr, self.betas, self.eps, decay)
