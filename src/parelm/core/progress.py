"""Shows progress on standard error: a bar on a terminal, and occasional lines elsewhere."""

import logging
import time
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 20.0


class ProgressBar:
    """It is silent unless parelm's logger lets INFO through, as it does on the command line."""

    def __init__(self, title: str, unit: str, done: int, total: int) -> None:
        self._title, self._unit, self._done_before, self._total = title, unit, done, total
        self._began = self._last_line = time.monotonic()
        console = Console(stderr=True)
        status = TextColumn("{task.description}", markup=False)
        columns = TextColumn(title), BarColumn(20), MofNCompleteColumn(), status
        shown = console.is_terminal and log.isEnabledFor(logging.INFO)
        self._bar = Progress(
            *columns, console=console, disable=not shown, transient=True, refresh_per_second=2
        )
        self._task = self._bar.add_task("", total=total, completed=done)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, done: int, total: int, status: str) -> None:
        if not self._bar.disable:
            self._bar.update(self._task, completed=done, total=total, description=status)
        elif time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            log.info("%s: %s %d/%d, %s", self._title, self._unit, done, total, status)

    def advance_to(self, done: int) -> None:
        """For units that take equally long."""
        pace = (time.monotonic() - self._began) / (done - self._done_before)
        self.show(done, self._total, f"{timedelta(seconds=round(pace * (self._total - done)))} left")
