"""What every benchmark shares: its folder, its timers, its targets, and the rows that it adds to the results."""

import json
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from parelm.core.files import remove, write_text

PEERS = Path(__file__).with_name("peers")


class Finished(NamedTuple):
    output: str
    seconds: float
    gigabytes: float  # The peak of its resident memory, without the files that it maps.


def finished(*command: object) -> Finished:
    """Times a whole process, with its start-up."""
    peaks, ended, began = [0], threading.Event(), time.perf_counter()
    process = subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stdin=subprocess.DEVNULL, text=True
    )

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            watched = psutil.Process(process.pid)
            while not ended.wait(0.1):
                memory = watched.memory_info()
                peaks.append(memory.rss - memory.shared)

    threading.Thread(target=watch, daemon=True).start()
    output, _ = process.communicate()
    seconds = time.perf_counter() - began
    ended.set()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args, output)
    return Finished(output, seconds, max(peaks) / 1e9)


def python(*arguments: object) -> Finished:
    return finished(sys.executable, *arguments)


def in_turns(
    contenders: Sequence[Callable[[], object]], rounds: int, warm_up: int = 1, rest: float = 0
) -> list[list[float]]:
    """Each one's seconds in each round. They take turns, so that a busy machine slows them alike.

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


def median_ratio(above: Sequence[float], below: Sequence[float]) -> float:
    return statistics.median(top / bottom for top, bottom in zip(above, below, strict=True))


@dataclass
class Bench:
    """One case while it runs."""

    data: Path
    out: Path
    seeds: Sequence[int] = (0, 1, 2)
    split: str = "test"  # Settings are chosen on `valid`.
    rows: list[dict[str, Any]] = field(default_factory=list)
    targets: list[dict[str, Any]] = field(default_factory=list)

    def once(self, name: str, measure: Callable[[], Any]) -> Any:
        """A figure that has been measured is kept, so an interrupted case goes on after it."""
        path = self.out / "measured.json"

        def kept() -> dict[str, Any]:
            return json.loads(path.read_text("utf-8")) if path.exists() else {}

        if name not in kept():
            value = measure()
            write_text(path, json.dumps(kept() | {name: value}))
        return kept()[name]

    def run(self, name: str, *command: object) -> Finished:
        return Finished(*self.once(name, lambda: finished(*command)))

    def parelm(self, name: str, *arguments: object) -> Finished:
        """A command with `--out NAME`. It starts afresh, since a resumed one would take less time."""

        def measure() -> Finished:
            remove(self.out / name)
            return python("-m", "parelm", *arguments, "--out", self.out / name)

        return Finished(*self.once(name, measure))

    def report(self, name: str) -> dict[str, Any]:
        return json.loads((self.out / name / "report.json").read_text("utf-8"))

    def written(self, name: str | Path, records: Sequence[str], end: str = "\n") -> Path:
        (path := self.out / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(record + end for record in records), "utf-8")
        return path

    def row(self, table: str, **cells: Any) -> None:
        print(table, cells, flush=True)
        self.rows.append({"table": table, **cells})

    def at_least(self, what: str, value: float, target: float) -> None:
        self.judge(value >= target, f"{what}: {value:.4g} (at least {target:.4g})")

    def at_most(self, what: str, value: float, target: float) -> None:
        self.judge(value <= target, f"{what}: {value:.4g} (at most {target:.4g})")

    def judge(self, is_met: bool, text: str) -> None:
        print("met   " if is_met else "MISSED", text, flush=True)
        self.targets.append({"met": bool(is_met), "text": text})


class Case(NamedTuple):
    measure: Callable[[Bench], None]
    minutes: float  # Roughly, on one core with fast bf16. The longest cases start first.
    is_headline: bool = False  # Whether the page of results has its rows.
    cores: int = 1
