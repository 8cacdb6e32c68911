"""Ratios between contenders that take turns, so that a busy machine slows them alike."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

# A child's peak starts from its parent's memory, so a small process stands between.
_WATCHER = """
import resource, subprocess, sys, time
began = time.perf_counter()
status = subprocess.run(sys.argv[1:]).returncode
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


class Setting(NamedTuple):
    data: Path
    out: Path  # An empty folder.
    rounds: int  # Of work that takes minutes. Quicker work has more.


class Row(NamedTuple):
    work: str
    ratios: Sequence[float]
    target: float
    higher_is_better: bool
    detail: str = ""

    @property
    def met(self) -> bool:
        median = statistics.median(self.ratios)
        return median >= self.target if self.higher_is_better else median <= self.target

    def __str__(self) -> str:
        spread = f" ({min(self.ratios):.2f} to {max(self.ratios):.2f})" if len(self.ratios) > 1 else ""
        target = f"{'at least' if self.higher_is_better else 'at most'} {self.target:.3g}"
        verdict = "met" if self.met else "MISSED"
        return f"| {self.work} | {statistics.median(self.ratios):.2f}{spread} | {target} | {verdict} | {self.detail} |"


class Finished(NamedTuple):
    output: str
    seconds: float
    peak_bytes: int


def whole_process(*arguments: object) -> Finished:
    """Runs Python with those arguments."""
    command = [sys.executable, "-S", "-c", _WATCHER, sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as errors:
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=errors, text=True, check=False)
        if result.returncode:
            errors.seek(0)
            sys.exit(f"{command[5:]} failed:\n{errors.read()[-3000:]}")
    output, _, usage = result.stdout.rstrip("\n").rpartition("\n")
    seconds, peak = usage.split()
    return Finished(output, float(seconds), int(peak) * (1 if sys.platform == "darwin" else 1024))


def command(*arguments: object) -> Finished:
    return whole_process("-m", "parelm", *arguments)


def in_turns(
    contenders: Sequence[Callable[[], object]], rounds: int, warm_up: int = 1, rest: float = 0
) -> list[list[float]]:
    """Each one's seconds in each round. The order turns round from one to the next.

    `rest` is a pause before each turn, for a runtime whose idle threads go on spinning into the other's.
    """
    seconds: list[list[float]] = [[] for _ in contenders]
    for number in range(warm_up + rounds):
        for index in sorted(range(len(contenders)), reverse=bool(number % 2)):
            time.sleep(rest)
            began = time.perf_counter()
            contenders[index]()
            seconds[index].append(time.perf_counter() - began)
    return [timings[warm_up:] for timings in seconds]


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]


def against(ours: Sequence[float], theirs: Sequence[float], unit: str = "s", scale: float = 1) -> str:
    return f"{scale * statistics.median(ours):.3g} {unit} against {scale * statistics.median(theirs):.3g}"
