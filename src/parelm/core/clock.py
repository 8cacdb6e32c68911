"""How far a stage has come, and how spans such as `10%` or `2 epochs` turn into steps."""

import re
import statistics
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BeforeValidator

_RELATIVE_SPAN = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(%|epochs?)")

# Stands in for the length of a timed stage until its pace is known.
NOMINAL_STEPS = 1000
_RECENT_STEPS = 9  # Their median passes over the one that a validation has made long.
_FEWEST_RECENT_STEPS = 3
_MOST_SLOWDOWN = 4.0  # Beyond it, the plan was wrong about this stage, which says nothing of the others.


def _read_span(value: Any) -> Any:
    if isinstance(value, str) and _RELATIVE_SPAN.fullmatch(value.strip()):
        return value.strip()
    if isinstance(value, int | float) and not isinstance(value, bool) and value >= 0 and value % 1 == 0:
        return int(value)
    raise ValueError(f"{value!r} is no span. Write steps (200), a share of the stage (10%) or '2 epochs'")


Span = Annotated[int | str, BeforeValidator(_read_span)]


@dataclass(frozen=True)
class Deadline:
    """When a command must end, as one of its stages sees it."""

    end: float  # By `time.monotonic`.
    later_seconds: float  # Planned for all that follows the stage.
    # Planned for a step, or for a calibration's pass through all blocks. None if later work runs on other hardware.
    unit_seconds: float | None

    def seconds_left(self, unit_seconds: float = 0.0) -> float:
        """For this stage. If a unit now takes longer than was planned, so will all that follows."""
        slowdown = unit_seconds / self.unit_seconds if self.unit_seconds else 1.0
        return self.end - time.monotonic() - self.later_seconds * min(max(1.0, slowdown), _MOST_SLOWDOWN)


@dataclass
class Clock:
    """`step` counts finished steps. A timed stage has a `time_limit`, and its `total` is an estimate."""

    total: int
    steps_per_epoch: float = 1.0
    span_scale: float = 1.0  # Shrinks absolute spans when a recipe is fitted into fewer steps.
    time_limit: float | None = None
    most_steps: int | None = None  # Of a timed stage that also ends at some epochs.
    deadline: Deadline | None = None
    step: int = 0
    seconds: float = 0.0
    first_seconds: float = 0.0
    _recent: deque[float] = field(
        default_factory=lambda: deque(maxlen=_RECENT_STEPS), compare=False, repr=False
    )

    @property
    def fraction(self) -> float:
        return min(1.0, self.step / self.total) if self.total else 1.0

    @property
    def epoch(self) -> float:
        return self.step / self.steps_per_epoch

    @property
    def finished(self) -> bool:
        return self.step >= self.total

    def steps(self, span: Span) -> int:
        if isinstance(span, int):
            return round(span * self.span_scale)
        match = _RELATIVE_SPAN.fullmatch(span)
        assert match is not None
        amount = float(match[1])
        if match[2] == "%":
            return round(amount / 100 * self.total)
        return round(amount * self.steps_per_epoch * self.span_scale)

    def interval(self, span: Span) -> int:
        return max(1, self.steps(span))

    def progress(self, start: Span, end: Span) -> float:
        """0 up to `start`, 1 from `end` on, linear between."""
        first, last = self.steps(start), self.steps(end)
        if self.step >= last:
            return 1.0
        return max(0.0, (self.step - first) / max(1, last - first))

    def advance(self, seconds: float = 0.0) -> None:
        self.step += 1
        self.seconds += seconds
        if self.step == 1:
            self.first_seconds = seconds
        if self.time_limit is None:
            return
        if self.seconds >= self.time_limit or (self.deadline and time.monotonic() >= self.deadline.end):
            self.total = self.step
        elif self.step > 1:  # The first step includes starting up, so it says nothing of the pace.
            self._recent.append(seconds)
            pace = max(self.seconds - self.first_seconds, 1e-9) / (self.step - 1)
            steps = (self.time_limit - self.seconds) / pace
            if self.deadline is not None and len(self._recent) >= _FEWEST_RECENT_STEPS:
                recent = statistics.median(self._recent)
                steps = min(steps, self.deadline.seconds_left(recent) / max(pace, recent))
            self.total = self.step + max(0, round(steps))
        self.total = min(self.total, self.most_steps or self.total)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("step", "total", "seconds", "first_seconds")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
