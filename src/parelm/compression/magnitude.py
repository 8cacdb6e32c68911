"""Gradual magnitude pruning: the smallest weights go first, and never come back."""

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from parelm.compression.base import METHODS, Method, MethodSetting, Phase
from parelm.compression.masks import drop_lowest_overall, pruned_count
from parelm.compression.ramp import RampConfig
from parelm.compression.targets import TargetedConfig
from parelm.core.clock import Clock
from parelm.models.record import record_of
from parelm.models.weights import Weight


@METHODS.register
class GradualMagnitudeConfig(RampConfig, TargetedConfig):
    phase: ClassVar[Phase] = Phase.MASK
    kind: str = "gradual_magnitude"
    scope: Literal["tensor", "global"] = "tensor"
    embeddings: bool = False

    def build(self, model: nn.Module, setting: MethodSetting) -> "GradualMagnitude":
        return GradualMagnitude(self, model, setting.clock)


class GradualMagnitude(Method):
    def __init__(self, config: GradualMagnitudeConfig, model: nn.Module, clock: Clock) -> None:
        self._config = config
        self._clock = clock
        self._masks = record_of(model).masks
        weights = config.chosen_weights(model)
        self._ranked_together = [weights] if config.scope == "global" else [[weight] for weight in weights]
        # A model that is already sparse ramps on from where it is.
        self._initial = [
            max(config.initial_sparsity, self._pruned(group) / _size(group))
            for group in self._ranked_together
        ]
        self._progress: float | None = None
        self.after_step()

    def after_step(self) -> None:
        progress = self._config.progress_at(self._clock)
        if progress is not None and (self._progress is None or progress > self._progress):
            self._prune_to(progress)

    def finalize(self) -> None:
        if not self.settled:
            self._prune_to(1.0)

    @property
    def settled(self) -> bool:
        return self._progress == 1.0

    def _prune_to(self, progress: float) -> None:
        self._progress = progress
        for group, initial in zip(self._ranked_together, self._initial, strict=True):
            count = pruned_count(initial + (self._config.sparsity - initial) * progress, _size(group))
            if count > self._pruned(group):
                masks = drop_lowest_overall([self._scores(weight) for weight in group], count)
                self._masks.update({weight.name: mask for weight, mask in zip(group, masks, strict=True)})

    def _scores(self, weight: Weight) -> Tensor:
        magnitudes = weight.parameter.detach().abs()
        if weight.name in self._masks:
            return torch.where(self._masks[weight.name].to(magnitudes.device), magnitudes, -1.0)
        return magnitudes

    def _pruned(self, group: list[Weight]) -> int:
        masks = [self._masks[weight.name] for weight in group if weight.name in self._masks]
        return sum(mask.numel() - int(mask.count_nonzero()) for mask in masks)

    def metrics(self) -> dict[str, float]:
        weights = [weight for group in self._ranked_together for weight in group]
        return {"sparsity": self._pruned(weights) / _size(weights)}

    def state_dict(self) -> dict[str, Any]:
        return {"progress": self._progress}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._progress = state["progress"]


def _size(group: list[Weight]) -> int:
    return sum(weight.parameter.numel() for weight in group)
