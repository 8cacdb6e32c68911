"""A stage's progress: its steps, loss, speed and time left."""

from datetime import timedelta

from parelm.core.clock import Clock
from parelm.core.progress import ProgressBar
from parelm.training.loop import Step

_SMOOTHING = 0.1


class StageProgress(ProgressBar):
    def __init__(self, stage: str, clock: Clock) -> None:
        super().__init__(stage, "step", clock.step, clock.total)
        self._clock = clock
        self._uncounted = 0 if clock.seconds else clock.step  # Steps that a run was started at.
        self._loss: float | None = None
        self._tokens_per_second: float | None = None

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
        self.show(clock.step, clock.total, status)


def _smooth(average: float | None, value: float) -> float:
    return value if average is None else average + _SMOOTHING * (value - average)
