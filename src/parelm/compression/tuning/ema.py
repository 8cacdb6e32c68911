"""A moving average of the weights, which is validated and saved in their place."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from parelm.compression.base import METHODS, Method, MethodConfig, MethodSetting
from parelm.core.config import ProperFraction
from parelm.core.sharding import assign, placed_like
from parelm.layers.gates import parameters_without_gates
from parelm.models.record import tuning_of


@METHODS.register
class MovingAverageConfig(MethodConfig):
    changes_weights: ClassVar[bool] = False
    kind: str = "moving_average"
    """An exponential moving average of the weights, which is validated and saved in their place. List it before
    pruning and quantization."""
    decay: ProperFraction = 0.9999
    """The most that it reaches. It starts lower, so that the first weights are soon forgotten."""

    def works_sharded(self) -> bool:
        return True

    def build(self, model: nn.Module, setting: MethodSetting) -> "MovingAverage":
        return MovingAverage(model, self.decay)


class MovingAverage(Method):
    """It averages the master weights. Masks and fake quantization are applied to the average when that is used."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._model = model
        self._decay = decay
        self._updates = 0
        self._averages: dict[str, Tensor] = {}

    @property
    def replaces_weights(self) -> bool:
        return bool(self._averages)

    def _pairs(self) -> list[tuple[nn.Parameter, Tensor]]:
        return [(self._model.get_parameter(name), average) for name, average in self._averages.items()]

    def before_step(self) -> None:
        """Not begun sooner, as a method listed after this one may replace layers. Gates have their own goal."""
        if not self._averages:
            named = parameters_without_gates(self._model).items()
            frozen = tuning_of(self._model).frozen
            self._averages = {
                name: parameter.detach().clone() for name, parameter in named if name not in frozen
            }

    @torch.no_grad()
    def after_step(self) -> None:
        self._updates += 1
        decay = min(self._decay, (1 + self._updates) / (10 + self._updates))
        for parameter, average in self._pairs():
            average.lerp_(parameter, 1 - decay)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        raw = [(parameter, parameter.detach().clone()) for parameter, _ in self._pairs()]
        self.finalize()
        try:
            yield
        finally:
            for parameter, values in raw:
                assign(parameter, values)

    def finalize(self) -> None:
        for parameter, average in self._pairs():
            assign(parameter, average)

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self._updates, "averages": self._averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._updates = state["updates"]
        self._averages = {
            name: placed_like(self._model.get_parameter(name), values)
            for name, values in state["averages"].items()
        }
