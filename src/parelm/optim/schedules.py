"""Learning rate schedules: the factor on the peak learning rate at each step."""

import math
from typing import Any, Literal

from pydantic import PositiveInt, model_validator

from parelm.core.clock import Clock, Span
from parelm.core.config import Config, Fraction, KindConfig, expand_bare_kind

_SLANTED_DEFAULTS = {"warmup": "10%", "floor": 1 / 32}


class MomentumSchedule(Config):
    cool_down: PositiveInt
    """The epochs in which it falls."""
    warm_up: PositiveInt
    """Those in which it rises again."""

    def factor(self, clock: Clock) -> float:
        epoch = math.floor(clock.step / (clock.steps_per_epoch * clock.span_scale) + 1e-9)
        depth = (
            epoch / self.cool_down if epoch <= self.cool_down else 1 - (epoch - self.cool_down) / self.warm_up
        )
        return 1 - 0.9 * max(0.0, depth)


class ScheduleConfig(KindConfig):
    kind: Literal[
        "constant", "cosine", "linear", "exponential", "inverse_time", "inverse_root", "noam", "slanted"
    ] = "linear"
    """How the rate falls after the warm-up. `exponential` halves in each `decay`, `inverse_time` is 1 / (1 + steps
    / `decay`), and `inverse_root` is √(`warmup` / step). With `noam`, `lr` is Noam's factor, or 1. `slanted` is a
    triangle (Howard and Ruder, 2018)."""
    warmup: Span = "5%"
    """The rate rises linearly for so long. By default 5%, or 10% for `slanted`."""
    start: Span = 0
    """The rate is 0 before this, and the warm-up counts from it."""
    decay: Span | None = None
    """For `cosine` and `linear`, the time to the floor. By default the rest of the stage, and one epoch for
    `exponential` and `inverse_time`."""
    floor: Fraction = 0.0
    """The lowest share of `lr`, except for `noam`. By default 0, or 1/32 for `slanted`."""
    staircase: bool = False
    """Whether `exponential` and `inverse_time` fall in whole steps."""
    unfreeze: Span | None = None
    """Gradual unfreezing: the top layer trains first, and one more joins after each such duration."""
    momentum: MomentumSchedule | None = None
    """Lowers SGD's or Muon's momentum to a tenth and raises it again, changing once an epoch."""

    @model_validator(mode="before")
    @classmethod
    def _slant_as_published(cls, values: Any) -> Any:
        values = expand_bare_kind(values)
        return (
            _SLANTED_DEFAULTS | values
            if isinstance(values, dict) and values.get("kind") == "slanted"
            else values
        )

    def open_layers(self, clock: Clock) -> float:
        if self.unfreeze is None:
            return math.inf
        return 1 + max(0, clock.step - clock.steps(self.start)) // clock.interval(self.unfreeze)

    def _slanted(self, clock: Clock, layers: int) -> float:
        """While layers are still to open, each span has a triangle of its own. One more covers the rest."""
        begin, end = clock.steps(self.start), clock.total
        if self.unfreeze is not None:
            span, opened = clock.interval(self.unfreeze), int(min(layers, self.open_layers(clock)))
            begin += (opened - 1) * span
            end = begin + span if opened < layers else end
        length, done = max(1, end - begin), clock.step - begin
        cut = math.floor(length * clock.steps(self.warmup) / max(1, clock.total) + 1e-9)
        height = done / cut if done < cut else 1 - (done - cut) / max(1, length - cut)
        return self.floor + (1 - self.floor) * max(0.0, height)

    def factor(self, clock: Clock, width: int = 1, layers: int = 1) -> float:
        """For the update that the clock is about to make. `width` is the model's, which Noam divides by."""
        start, warmup = clock.steps(self.start), clock.steps(self.warmup)
        update = clock.step - start + 1
        if update < 1:
            return 0.0
        if self.kind == "slanted":
            return self._slanted(clock, layers)
        if self.kind == "noam":
            return width**-0.5 * min(update**-0.5, update * max(1, warmup) ** -1.5)
        if update <= warmup:
            return update / warmup
        if self.kind == "inverse_root":
            return max(self.floor, math.sqrt(max(1, warmup) / update))
        since_peak = update - warmup - 1
        if self.kind in ("cosine", "linear"):
            length = (
                max(1, clock.total - start - warmup) if self.decay is None else clock.interval(self.decay)
            )
            done = min(1.0, since_peak / length)
            left = 1 - done if self.kind == "linear" else (1 + math.cos(math.pi * done)) / 2
            return self.floor + (1 - self.floor) * left
        if self.kind == "constant":
            return 1.0
        periods = since_peak / clock.interval("1 epoch" if self.decay is None else self.decay)
        if self.staircase:
            periods = math.floor(periods)
        return max(self.floor, 0.5**periods if self.kind == "exponential" else 1 / (1 + periods))
