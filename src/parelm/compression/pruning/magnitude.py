"""Gradual magnitude pruning: the smallest weights go first, and never come back."""

from typing import Any, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from parelm.compression.base import METHODS, Method, MethodSetting
from parelm.compression.pruning.masks import drop_lowest_overall, magnitudes, pruned_count
from parelm.compression.pruning.patterns import (
    KeepInGroups,
    SparsityPattern,
    read_pattern,
    with_patterns_sparsity,
)
from parelm.compression.pruning.schedule import SparsityScheduleConfig
from parelm.compression.targets import PruningConfig
from parelm.core.clock import Clock, Span
from parelm.core.config import Fraction
from parelm.core.patterns import settings_by_name
from parelm.models.record import record_of
from parelm.models.weights import Weight


@METHODS.register
class GradualMagnitudeConfig(SparsityScheduleConfig, PruningConfig):
    kind: str = "gradual_magnitude"
    """Magnitude pruning on a cubic schedule (Zhu and Gupta, 2017)."""
    end: Span = "45%"
    """When it reaches `sparsity`. Much later, the learning rate has decayed too far to recover. With 0, it prunes
    in one shot."""
    scope: Literal["tensor", "global"] = "tensor"
    """Whether weights are ranked within each tensor, or all together."""
    per_tensor: dict[str, Fraction] = Field(default_factory=dict)
    """Patterns with their own sparsity. The first match wins."""
    pattern: str | None = None
    """`2:4` keeps two of every four inputs, and sets `sparsity`. `4x8` removes blocks of 4 outputs by 8 inputs."""

    @model_validator(mode="before")
    @classmethod
    def _take_sparsity_from_pattern(cls, values: Any) -> Any:
        return with_patterns_sparsity(values)

    @model_validator(mode="after")
    def _check_goals(self) -> Self:
        if self.per_tensor and self.scope == "global":
            raise ValueError(
                "a global ranking decides each tensor's sparsity, so drop 'per_tensor' or 'scope'"
            )
        return self

    def works_sharded(self) -> bool:
        return True

    def goals(self, model: nn.Module) -> list[tuple[list[Weight], float]]:
        """The weights that are ranked together, and their final sparsity."""
        weights = self.chosen_weights(model)
        for weight in weights:
            read_pattern(self.pattern).check(weight)
        if self.scope == "global":
            return [(weights, self.sparsity)]
        own = settings_by_name(
            [weight.name for weight in weights], self.per_tensor, f"{self.kind}.per_tensor"
        )
        return [([weight], own.get(weight.name, self.sparsity)) for weight in weights]

    def rehearse(self, model: nn.Module) -> None:
        self.goals(model)
        super().rehearse(model)

    def build(self, model: nn.Module, setting: MethodSetting) -> "GradualMagnitude":
        return GradualMagnitude(self, model, setting.clock)


class GradualMagnitude(Method):
    def __init__(self, config: GradualMagnitudeConfig, model: nn.Module, clock: Clock) -> None:
        self._config = config
        self._clock = clock
        self._pattern: SparsityPattern = read_pattern(config.pattern)
        self._masks = record_of(model).masks
        self._goals = config.goals(model)
        # For a model that is already sparse, the schedule starts from its sparsity.
        self._initial = [max(config.initial_sparsity, self._sparsity(group)) for group, _ in self._goals]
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
        for (group, final), initial in zip(self._goals, self._initial, strict=True):
            sparsity = final + (min(initial, final) - final) * (1 - progress)
            if sparsity == 0:
                continue
            scores = [self._pattern.scores(weight, magnitudes(weight, self._masks)) for weight in group]
            count = pruned_count(sparsity, sum(map(torch.numel, scores)))
            if progress == 1 and isinstance(self._pattern, KeepInGroups):
                # Also if earlier masks were uneven.
                count = sum(int(score.isfinite().sum()) for score in scores)
            for weight, units in zip(group, drop_lowest_overall(scores, count), strict=True):
                self._narrow(weight, self._pattern.mask(weight, units))

    def _narrow(self, weight: Weight, mask: Tensor) -> None:
        old = self._masks.get(weight.name)
        self._masks[weight.name] = mask if old is None else mask & old.to(mask.device)

    def _sparsity(self, weights: list[Weight]) -> float:
        masks = [self._masks[weight.name] for weight in weights if weight.name in self._masks]
        pruned = sum(mask.numel() - int(mask.count_nonzero()) for mask in masks)
        return pruned / sum(weight.parameter.numel() for weight in weights)

    def metrics(self) -> dict[str, float]:
        return {"sparsity": self._sparsity([weight for group, _ in self._goals for weight in group])}

    def state_dict(self) -> dict[str, Any]:
        return {"progress": self._progress}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._progress = state["progress"]
