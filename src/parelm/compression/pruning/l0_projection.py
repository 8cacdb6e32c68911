"""Projected gradient descent onto the k-sparse weights, as in PyText. A zeroed weight may come back.

Projecting onto the final k from the first step to the last does badly. One update is too small to bring a weight back
past the k largest, and the gradients of the zeroed weights crowd the others out of Muon's orthogonalization. So k falls
gradually, and then the mask is held.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import Field, model_validator
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from parelm.compression.base import METHODS, Method, MethodSetting
from parelm.compression.pruning.masks import apply_mask, drop_lowest_overall, magnitudes, pruned_count
from parelm.compression.pruning.schedule import schedule_progress
from parelm.compression.targets import PruningConfig
from parelm.core.clock import Clock, Span
from parelm.core.config import ProperFraction
from parelm.core.errors import UserError, suggest
from parelm.core.sharding import assign, placed_like
from parelm.models.record import record_of
from parelm.models.weights import Weight

_REGROWTH_STEPS = 10  # In which a new model's weight can grow from 0 past the smallest that are kept.


@METHODS.register
class L0ProjectionConfig(PruningConfig):
    kind: str = "l0_projection"
    """Projected gradient descent, after PyText: all but the largest weights are zeroed from time to time, and can
    return."""
    sparsity: ProperFraction = 0.9
    """The share to zero, of the weights that `mask` keeps."""
    scope: Literal["tensor", "global"] = "tensor"
    """Whether weights are ranked within each tensor, or all together."""
    start: Span | None = None
    """By default after an epoch or 10% of the stage, whichever is sooner, and at 0 on a trained model."""
    end: Span | None = None
    """From here the mask is held. By default, a third of the way from `start` to the stage's end."""
    every: Span | None = None
    """The time between projections. By default 10 steps, or 1 with `remember` or `accumulate`."""
    remember: bool = False
    """Whether a zeroed weight gets its value back for each update (Lin et al., 2020), which holds a copy of the
    weights. By default, only on a trained model."""
    gradual: bool = True
    """Whether the sparsity rises on the cubic schedule. If not, each projection is to all of it."""
    accumulate: bool = False
    """Whether zeroed weights stay zero."""
    rate: ProperFraction | None = Field(None, gt=0)
    """With `accumulate`, the share of the remaining weights that each projection removes."""
    mask: str | None = None
    """A safetensors file with a Boolean tensor for some parameters, where true keeps."""

    @model_validator(mode="after")
    def _check_rate(self) -> Self:
        if self.rate is not None and not self.accumulate:
            raise ValueError("'rate' is the share that each accumulated mask cuts, so set accumulate: true")
        return self

    def works_sharded(self) -> bool:
        return True

    def for_trained_model(self) -> Self:
        """Its updates are too small for a weight to grow back from 0."""
        defaults = {"start": 0, "remember": True}
        return self.model_copy(update={key: defaults[key] for key in defaults.keys() - self.model_fields_set})

    def interval(self, clock: Clock) -> int:
        usual = 1 if self.remember or self.accumulate else _REGROWTH_STEPS
        return clock.interval(usual if self.every is None else self.every)

    def timing(self, clock: Clock) -> tuple[int, int]:
        start = (
            min(clock.steps("1 epoch"), clock.steps("10%")) if self.start is None else clock.steps(self.start)
        )
        return start, start + max(0, clock.total - start) // 3 if self.end is None else clock.steps(self.end)

    def starting_masks(self, weights: list[Weight]) -> dict[str, Tensor]:
        if self.mask is None:
            return {}
        try:
            masks = load_file(Path(self.mask).expanduser())
        except (OSError, SafetensorError) as error:
            raise UserError(f"Cannot read the mask {self.mask}: {error}. Give a safetensors file.") from None
        shapes = {weight.name: weight.parameter.shape for weight in weights}
        for name, mask in masks.items():
            if name not in shapes:
                raise UserError(
                    f"{self.mask} has a mask for '{name}', which is no target. {suggest(name, shapes)}"
                )
            if mask.shape != shapes[name]:
                raise UserError(
                    f"{self.mask}: make {name} of shape {list(shapes[name])}, not {list(mask.shape)}."
                )
        return {name: mask != 0 for name, mask in masks.items()}

    def rehearse(self, model: nn.Module) -> None:
        self.starting_masks(self.chosen_weights(model))
        super().rehearse(model)

    def build(self, model: nn.Module, setting: MethodSetting) -> "L0Projection":
        return L0Projection(self, model, setting.clock)


class L0Projection(Method):
    def __init__(self, config: L0ProjectionConfig, model: nn.Module, clock: Clock) -> None:
        self._config = config
        self._clock = clock
        self._masks = record_of(model).masks
        self._weights = config.chosen_weights(model)
        self._groups = [self._weights] if config.scope == "global" else [[weight] for weight in self._weights]
        supplied = config.starting_masks(self._weights)
        for name, mask in supplied.items():
            self._masks[name] = mask & self._masks[name].cpu() if name in self._masks else mask
        self._survivors = [sum(_kept(weight, supplied) for weight in group) for group in self._groups]
        self._projected = self._held = False
        self._removed: dict[str, Tensor] = {}  # By the last projection.

    @torch.no_grad()
    def before_step(self) -> None:
        for weight in self._weights:
            if (removed := self._removed.pop(weight.name, None)) is not None:
                weight.parameter.add_(removed)

    def after_step(self) -> None:
        clock, config = self._clock, self._config
        start, end = config.timing(clock)
        if clock.step >= end and not self._held:
            self.finalize()
        elif clock.step > start and clock.step % config.interval(clock) == 0 and not self.settled:
            is_gradual = config.gradual and config.rate is None
            progress = schedule_progress(clock.step, start, end, 1) if is_gradual else 1.0
            remembers = config.remember and not config.accumulate
            before = [weight.parameter.detach().clone() for weight in self._weights] if remembers else []
            self._project(config.accumulate, config.rate, progress or 0.0)
            for weight, values in zip(self._weights, before, strict=False):
                self._removed[weight.name] = values.sub_(weight.parameter.detach())
            self._projected = True

    def _goals(self, progress: float = 1.0) -> list[int]:
        return [count - pruned_count(progress * self._config.sparsity, count) for count in self._survivors]

    @torch.no_grad()
    def _project(self, hold: bool, rate: float | None = None, progress: float = 1.0) -> None:
        for group, goal in zip(self._groups, self._goals(progress), strict=True):
            alive = sum(_kept(weight, self._masks) for weight in group)
            keep = min(alive, goal if rate is None else max(goal, alive - max(1, pruned_count(rate, alive))))
            scores = [magnitudes(weight, self._masks) for weight in group]
            masks = drop_lowest_overall(scores, sum(map(torch.numel, scores)) - keep)
            for weight, mask in zip(group, masks, strict=True):
                apply_mask(weight.parameter, mask)
                if hold:
                    self._masks[weight.name] = mask

    @property
    def settled(self) -> bool:
        if self._held or not self._config.accumulate:
            return self._held
        alive = (sum(_kept(weight, self._masks) for weight in group) for group in self._groups)
        return all(count <= goal for count, goal in zip(alive, self._goals(), strict=True))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Between projections weights grow back, and validation should see the model that would be saved."""
        if self._config.accumulate or self._held or not self._projected:
            yield
            return
        originals = [weight.parameter.detach().clone() for weight in self._weights]
        self._project(hold=False)
        try:
            yield
        finally:
            for weight, original in zip(self._weights, originals, strict=True):
                assign(weight.parameter, original)

    def finalize(self) -> None:
        self._project(hold=True)
        self._held = True

    def metrics(self) -> dict[str, float]:
        live = sum(int(weight.matrix.count_nonzero()) for weight in self._weights)
        return {"sparsity": 1 - live / sum(weight.parameter.numel() for weight in self._weights)}

    def state_dict(self) -> dict[str, Any]:
        return {"projected": self._projected, "held": self._held, "removed": dict(self._removed)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._projected, self._held = state["projected"], state.get("held", False)
        removed = state.get("removed", {})
        self._removed = {
            weight.name: placed_like(weight.parameter, removed[weight.name])
            for weight in self._weights
            if weight.name in removed
        }


def _kept(weight: Weight, masks: dict[str, Tensor]) -> int:
    return int(masks[weight.name].count_nonzero()) if weight.name in masks else weight.parameter.numel()
