"""Rate schedules: the factor on an optimizer's rate at each step."""

import math
from typing import Literal

from parelm.core.clock import Clock, Span
from parelm.core.config import Fraction, KindConfig


class ScheduleConfig(KindConfig):
    kind: Literal["constant", "cosine", "linear", "exponential", "inverse_time", "inverse_root", "noam"] = (
        "linear"
    )
    warmup: Span = "5%"
    start: Span = 0  # The rate is 0 before this, and the warm-up counts from it.
    # Cosine and linear: time to the floor (the rest of the stage). Exponential and inverse time: time to
    # halve (one epoch).
    decay: Span | None = None
    floor: Fraction = 0.0
    staircase: bool = False

    def factor(self, clock: Clock, width: int = 1) -> float:
        """For the update that the clock is about to make. `width` is the model's, which Noam divides by."""
        start, warmup = clock.steps(self.start), clock.steps(self.warmup)
        update = clock.step - start + 1
        if update < 1:
            return 0.0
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
