"""What the benchmarks share: their arguments, and a verdict that sets the exit status."""

import argparse
import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import parelm
from parelm.cli.run_table import print_report
from parelm.core.allocator import reuse_memory


def arguments(
    description: str | None,
    name: str,
    cases: Sequence[str] = (),
    rounds: int | None = None,
    parents: Sequence[argparse.ArgumentParser] = (),
) -> argparse.Namespace:
    """A benchmark with `cases` takes some of their names. Any other takes overrides. One in `rounds` keeps no runs."""
    parser = argparse.ArgumentParser(description=description, parents=parents)
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("PARELM_DATA"), help="the data sets' folder"
    )
    if rounds is None:
        parser.add_argument(
            "--out", type=Path, default=Path("runs") / name, help="finished runs in it are reused"
        )
    else:
        parser.add_argument("--rounds", type=int, default=rounds, help="of the work that takes minutes")
    if cases:
        parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    else:
        parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="applied to every run")
    found = parser.parse_args()
    if found.data is None:
        parser.error("give --data, or set PARELM_DATA")
    reuse_memory()  # As the commands do.
    logging.basicConfig(format="%(message)s")
    logging.getLogger("parelm").setLevel(logging.INFO)
    return found


@contextmanager
def timed() -> Iterator[None]:
    began = time.perf_counter()
    yield
    print(f"The run took {(time.perf_counter() - began) / 60:.1f} minutes.")


def rows_of(run: parelm.Run) -> dict[str, dict[str, Any]]:
    """Prints the run's table, and gives its rows by name."""
    print_report(run.report, str(run.folder))
    return {row["name"]: row for row in (*run.report["stages"], *run.report["exports"])}


def at_least(what: str, value: float, target: float) -> bool:
    return _verdict(value >= target, f"{what}: {value:.3f} (at least {target})")


def at_most(what: str, value: float, target: float) -> bool:
    return _verdict(value <= target, f"{what}: {value:.4f} (at most {target})")


def _verdict(met: bool, line: str) -> bool:
    print("met   " if met else "MISSED", line, flush=True)
    return met


def finish(*verdicts: bool) -> None:
    sys.exit(0 if all(verdicts) else 1)
