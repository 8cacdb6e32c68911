"""What the benchmarks share: their arguments, and a verdict that sets the exit status."""

import argparse
import logging
import os
import sys
from pathlib import Path
from typing import Any

import parelm
from parelm.cli.run_table import print_report


def arguments(description: str | None, name: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("PARELM_DATA"), help="the data sets' folder"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("runs") / name, help="finished runs in it are reused"
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="applied to every run")
    found = parser.parse_args()
    if found.data is None:
        parser.error("give --data, or set PARELM_DATA")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("parelm").setLevel(logging.INFO)
    return found


def rows_of(run: parelm.Run) -> dict[str, dict[str, Any]]:
    """Prints the run's table, and gives its rows by name."""
    print_report(run.report, str(run.folder))
    return {row["name"]: row for row in (*run.report["stages"], *run.report["exports"])}


def at_least(what: str, value: float, target: float) -> bool:
    return _verdict(value >= target, f"{what}: {value:.3f} (at least {target})")


def at_most(what: str, value: float, target: float) -> bool:
    return _verdict(value <= target, f"{what}: {value:.3f} (at most {target})")


def _verdict(met: bool, line: str) -> bool:
    print("met   " if met else "MISSED", line)
    return met


def finish(*verdicts: bool) -> None:
    sys.exit(0 if all(verdicts) else 1)
