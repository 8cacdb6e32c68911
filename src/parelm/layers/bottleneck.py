"""The variational information bottleneck (Alemi et al., 2017; Li and Eisner, 2019)."""

from typing import NamedTuple

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional

from parelm.core.config import Config, Count, Size
from parelm.layers.linear import Linear

_LEAST_VARIANCE = 1e-10
_FIRST_SCALE = 0.3  # Noise as wide as the prior would drown a new model's codes.


class BottleneckConfig(Config):
    width: Size = 256
    """The size of each word's latent (Alemi et al., 2017; Li and Eisner, 2019)."""
    samples: Count = 5
    """The draws that the head sees in training. At inference it sees the mean."""
    beta: NonNegativeFloat = 0.1
    """The weight of the divergence from a learned prior."""
    gamma: NonNegativeFloat = 0.0
    """That of the divergence from the code of the word out of context."""
    positions: Size = 512
    """The number of word positions with a prior of their own. Later words share the last."""
    tasks: list[str] = Field(default_factory=list)
    """The names of the tasks with priors of their own."""


class Gaussian(NamedTuple):
    mean: Tensor
    variance: Tensor

    @classmethod
    def of(cls, means_and_scales: Tensor) -> "Gaussian":
        mean, scale = means_and_scales.to(torch.promote_types(means_and_scales.dtype, torch.float32)).chunk(
            2, -1
        )
        return cls(mean, scale.square() + _LEAST_VARIANCE)

    def divergence_from(self, prior: "Gaussian") -> Tensor:
        """KL(self ‖ prior), summed over the last dimension."""
        spread = (self.variance + (self.mean - prior.mean).square()) / prior.variance
        return ((prior.variance / self.variance).log() + spread - 1).sum(-1) / 2


class Coder(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.up, self.down = Linear(inputs, width), Linear(width, 2 * width)
        with torch.no_grad():
            self.down.weight[width:] *= 0.1  # A scale that starts near 0 has a huge gradient.
            self.down.bias[width:] = _FIRST_SCALE

    def forward(self, x: Tensor) -> Gaussian:
        return Gaussian.of(self.down(functional.elu(self.up(x))))


class Bottleneck(nn.Module):
    def __init__(self, config: BottleneckConfig, inputs: int, embedding_width: int) -> None:
        super().__init__()
        self.config = config
        self.coder = Coder(inputs, config.width)
        self.type_coder = Coder(embedding_width, config.width) if config.gamma else None
        # The first is for all tasks, and the others are what each task adds to it.
        self.priors = nn.Parameter(torch.zeros((1 + len(config.tasks)) * config.positions, 2 * config.width))
        self.priors.data[: config.positions, config.width :] = 1

    def prior(self, length: int, task: str | None) -> Gaussian:
        positions = torch.arange(length, device=self.priors.device).clamp_max(self.config.positions - 1)
        own = [1 + self.config.tasks.index(task)] if task in self.config.tasks else []
        return Gaussian.of(
            torch.stack([self.priors[positions + group * self.config.positions] for group in (0, *own)]).sum(
                0
            )
        )

    def forward(
        self, states: Tensor, embedded: Tensor | None, real: Tensor, task: str | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The codes, with the rows repeated for each sample in training; and each KL, summed over the real words."""
        code = self.coder(states)
        divergences = {"kl": code.divergence_from(self.prior(states.shape[1], task))[real].sum()}
        if self.type_coder is not None:
            divergences["type_kl"] = code.divergence_from(self.type_coder(embedded))[real].sum()
        if not self.training:
            return code.mean, divergences
        noise = torch.randn(
            self.config.samples, *code.mean.shape, device=states.device, dtype=code.mean.dtype
        )
        return (code.mean + code.variance.sqrt() * noise).flatten(0, 1), divergences
