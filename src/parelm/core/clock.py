"""How far a stage has come, and how spans such as `10%` or `2 epochs` turn into steps."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator

_RELATIVE_SPAN = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(%|epochs?)")

# Stands in for the length of a timed stage until its pace is known.
NOMINAL_STEPS = 1000


def _read_span(value: Any) -> Any:
    if isinstance(value, str) and _RELATIVE_SPAN.fullmatch(value.strip()):
        return value.strip()
    if isinstance(value, int | float) and not isinstance(value, bool) and value >= 0 and value % 1 == 0:
        return int(value)
    raise ValueError(f"{value!r} is no span. Write steps (200), a share of the stage (10%) or '2 epochs'")


Span = Annotated[int | str, BeforeValidator(_read_span)]


@dataclass
class Clock:
    """`step` counts finished steps. A timed stage has a `time_limit`, and its `total` is an estimate."""

    total: int
    steps_per_epoch: float = 1.0
    span_scale: float = 1.0  # Shrinks absolute spans when a recipe is fitted into fewer steps.
    time_limit: float | None = None
    step: int = 0
    seconds: float = 0.0
    first_seconds: float = 0.0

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
        if self.seconds >= self.time_limit:
            self.total = self.step
        elif self.step > 1:  # The first step includes starting up, so it says nothing of the pace.
            throughput = max(self.seconds - self.first_seconds, 1e-9) / (self.step - 1)
            self.total = self.step + round((self.time_limit - self.seconds) / throughput)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("step", "total", "seconds", "first_seconds")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
