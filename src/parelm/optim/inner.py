"""Optimizers as plain functions of tensors, so that a gradient can pass back through their steps."""

from typing import Literal

from pydantic import NonNegativeFloat
from torch import Tensor

from parelm.core.config import KindConfig

_BETAS, _EPS = (0.9, 0.999), 1e-8
_TINY = 1e-30  # The root's derivative is infinite at 0, where an unused row's gradient is.


class InnerOptimizerConfig(KindConfig):
    kind: Literal["adam", "sgd"] = "adam"
    """The optimizer of the inner steps."""
    lr: NonNegativeFloat = 3e-4
    """Its constant learning rate."""


class InnerOptimizer:
    """One is made for each task, so no task inherits another's moments."""

    def __init__(self, config: InnerOptimizerConfig) -> None:
        self._config = config
        self._steps = 0
        self._moments: dict[str, tuple[Tensor, Tensor]] = {}

    def stepped(self, weights: dict[str, Tensor], gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        self._steps += 1
        direction = self._adam if self._config.kind == "adam" else lambda _, gradient: gradient
        return weights | {
            name: weights[name] - self._config.lr * direction(name, gradient)
            for name, gradient in gradients.items()
        }

    def _adam(self, name: str, gradient: Tensor) -> Tensor:
        (first, second), (mean, square) = _BETAS, self._moments.get(name, (0.0, 0.0))
        mean, square = (
            first * mean + (1 - first) * gradient,
            second * square + (1 - second) * gradient.square(),
        )
        self._moments[name] = mean, square
        return mean / (1 - first**self._steps) / ((square / (1 - second**self._steps) + _TINY).sqrt() + _EPS)
