"""The cubic sparsity schedule of automated gradual pruning (Zhu and Gupta, 2017)."""

from typing import Self

from pydantic import model_validator

from parelm.core.clock import Clock, Span
from parelm.core.config import Config, ProperFraction

_DEFAULT_UPDATES = 25


def schedule_progress(step: int, start: int, end: int, every: int) -> float | None:
    """How far from the initial sparsity (0) to the final (1), or None before the start.

    Sparsity rises at start, start + every, … below `end`. With room for one update, pruning is one-shot.
    """
    if step < start:
        return None
    span = (end - start - 1) // every * every
    if span <= 0:
        return 1.0
    last_update = min(span, (step - start) // every * every)
    return 1 - (1 - last_update / span) ** 3


class SparsityScheduleConfig(Config):
    sparsity: ProperFraction
    """The share of the targets' weights to remove in the end."""
    initial_sparsity: ProperFraction = 0.0
    """The share at `start`."""
    start: Span = 0
    """When pruning begins."""
    end: Span = "70%"
    """When it reaches `sparsity`. The rest of the stage recovers. With 0, it prunes in one shot."""
    every: Span | None = None
    """The time between updates. By default there are 25."""

    @model_validator(mode="after")
    def _check_rises(self) -> Self:
        if self.initial_sparsity > self.sparsity:
            raise ValueError(
                f"initial_sparsity {self.initial_sparsity} must not exceed sparsity {self.sparsity}"
            )
        return self

    def timing(self, clock: Clock) -> tuple[int, int]:
        return clock.steps(self.start), clock.steps(self.end)

    def progress_at(self, clock: Clock) -> float | None:
        start, end = self.timing(clock)
        every = (
            max(1, (end - start) // _DEFAULT_UPDATES) if self.every is None else clock.interval(self.every)
        )
        return schedule_progress(clock.step, start, end, every)
