"""Shows a stage's progress on standard error: a bar on a terminal, and occasional lines elsewhere."""

import logging
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from parelm.core.clock import Clock
from parelm.training.loop import Step

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 20.0
_SMOOTHING = 0.1


class StageProgress:
    """It is silent unless parelm's logger lets INFO through, as it does on the command line."""

    def __init__(self, stage: str, clock: Clock) -> None:
        self._stage = stage
        self._clock = clock
        self._uncounted = 0 if clock.seconds else clock.step  # Steps that a run was started at.
        self._loss: float | None = None
        self._tokens_per_second: float | None = None
        self._last_line = time.monotonic()
        console = Console(stderr=True)
        columns = TextColumn(stage), BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}")
        shown = console.is_terminal and log.isEnabledFor(logging.INFO)
        self._bar = Progress(
            *columns, console=console, disable=not shown, transient=True, refresh_per_second=2
        )
        self._task = self._bar.add_task("", total=clock.total, completed=clock.step)

    def __enter__(self) -> "StageProgress":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def add_step(self, step: Step) -> None:
        if step.skipped:
            return
        clock = self._clock
        self._loss = _smooth(self._loss, float(step.values.get("label_loss", step.values["loss"])))
        self._tokens_per_second = _smooth(self._tokens_per_second, step.tokens / step.seconds)
        left = timedelta(
            seconds=round(clock.seconds / (clock.step - self._uncounted) * (clock.total - clock.step))
        )
        status = f"loss {self._loss:.3f}, {self._tokens_per_second:,.0f} tokens/s, {left} left"
        if not self._bar.disable:
            self._bar.update(self._task, completed=clock.step, total=clock.total, description=status)
        elif time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            log.info("%s: step %d/%d, %s", self._stage, clock.step, clock.total, status)


def _smooth(average: float | None, value: float) -> float:
    return value if average is None else average + _SMOOTHING * (value - average)
