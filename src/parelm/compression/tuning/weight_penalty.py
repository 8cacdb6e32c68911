"""L1 and L2 penalties on chosen parameters. Unlike weight decay, they are part of the loss and are clipped."""

from functools import cached_property
from typing import Self

import torch
from pydantic import NonNegativeFloat, model_validator
from torch import Tensor, nn

from parelm.compression.base import METHODS, Method, MethodSetting
from parelm.compression.targets import TargetedConfig


@METHODS.register
class WeightPenaltyConfig(TargetedConfig):
    kind: str = "weight_penalty"
    """Adds a penalty on the weights to each step's loss. Give `l1`, `l2` or both."""
    l1: NonNegativeFloat = 0.0
    """The factor on the sum of their magnitudes."""
    l2: NonNegativeFloat = 0.0
    """The factor on the sum of their squares."""

    @model_validator(mode="after")
    def _check_one_is_given(self) -> Self:
        if not (self.l1 or self.l2):
            raise ValueError("give 'l1' or 'l2', such as 0.01")
        return self

    def build(self, model: nn.Module, setting: MethodSetting) -> "WeightPenalty":
        return WeightPenalty(self, model)


class WeightPenalty(Method):
    def __init__(self, config: WeightPenaltyConfig, model: nn.Module) -> None:
        self._config = config
        self._model = model

    @cached_property
    def _parameters(self) -> list[nn.Parameter]:
        """Looked up late, as a method listed after this one may replace layers."""
        return [weight.parameter for weight in self._config.chosen_weights(self._model)]

    def penalty(self) -> Tensor:
        factors = [
            (factor, power) for factor, power in ((self._config.l1, 1), (self._config.l2, 2)) if factor
        ]
        return torch.stack(
            [
                factor * parameter.abs().pow(power).sum()
                for parameter in self._parameters
                for factor, power in factors
            ]
        ).sum()
