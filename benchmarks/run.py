"""Runs benchmarks, each beside its peers. With no names, it remakes the tables and plots of docs/results.md.

Repeat the command to go on where it stopped. It exits with 1 if a case fails or misses a target.
"""

import argparse
import datetime
import hashlib
import json
import logging
import os
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import parelm
from parelm.core.allocator import reuse_memory
from parelm.core.devices import has_fast_bf16
from parelm.core.files import write_text

import commands
import distilling
import encoders
import meta
import overheads
import page
import pruning
import quantizing
import recipes
import specializing
import training
from harness import Bench, Case

MODULES = (
    quantizing,
    distilling,
    specializing,
    encoders,
    training,
    commands,
    overheads,
    pruning,
    meta,
    recipes,
)
CASES: dict[str, Case] = {name: case for module in MODULES for name, case in module.CASES.items()}
HEADLINE = [name for name, case in CASES.items() if case.is_headline]


def arguments() -> argparse.Namespace:
    listed = [
        f"  {name:22}{case.minutes:4.0f} minutes{', on the page' if case.is_headline else ''}"
        for name, case in CASES.items()
    ]
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(["cases:", *listed]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("cases", nargs="*", metavar="CASE")
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("PARELM_DATA"), help="the data sets' folder"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--jobs", type=int, default=2, help="cases at a time, each on a core of its own")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="of a paired comparison")
    parser.add_argument("--split", choices=("valid", "test"), default="test", help="that it scores")
    parser.add_argument(
        "--here", action="store_true", help="run the cases in this process, and print their work"
    )
    args = parser.parse_args()
    if args.data is None:
        parser.error("give --data, or set PARELM_DATA")
    if unknown := [name for name in args.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}; --help lists them")
    return args


def folder_of(args: argparse.Namespace) -> Path:
    """It is named for the code and the settings, so that no figure outlives what it measured."""
    digest = hashlib.sha256(repr((args.seeds, args.split, machine())).encode())
    for path in sorted(Path(parelm.__file__).parent.rglob("*")):
        if path.is_file() and path.parent.name != "__pycache__":
            digest.update(path.read_bytes())
    return args.out.absolute() / digest.hexdigest()[:10]


def machine() -> str:
    name = torch.cpu.get_capabilities().get("cpu_name", "CPU")
    bf16 = " and fast bf16" if has_fast_bf16(torch.device("cpu")) else ""
    return f"{name} with {torch.backends.cpu.get_cpu_capability()}{bf16}"


def measure(name: str, args: argparse.Namespace, folder: Path) -> None:
    reuse_memory()  # As the commands do.
    logging.basicConfig(format="%(message)s")
    (folder / name).mkdir(exist_ok=True)
    bench = Bench(args.data.absolute(), folder / name, args.seeds, args.split)
    CASES[name].measure(bench)
    write_text(folder / f"{name}.json", json.dumps({"rows": bench.rows, "targets": bench.targets}))


def measure_apart(name: str, cores: list[int], args: argparse.Namespace, folder: Path) -> None:
    """In a process of its own, which with its peers is held to those cores."""
    flags = ["--data", args.data, "--out", args.out, "--split", args.split, "--seeds", *args.seeds]
    command = ["taskset", "-c", ",".join(map(str, cores)), sys.executable, __file__, name, "--here", *flags]
    environment = os.environ | {"OMP_NUM_THREADS": str(len(cores))}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Else every command would compile the package again.
    print(f"{name}: about {CASES[name].minutes:.0f} minutes, logged in {folder / name}.log", flush=True)
    with (folder / f"{name}.log").open("a") as log:
        subprocess.run(list(map(str, command)), env=environment, stdout=log, stderr=log, check=False)


def measure_all(names: list[str], args: argparse.Namespace, folder: Path) -> None:
    cores, free = sorted(os.sched_getaffinity(0)), queue.SimpleQueue()
    for core in cores[: args.jobs]:
        free.put(core)

    def on_a_free_core(name: str) -> None:
        core = free.get()
        measure_apart(name, [core], args, folder)
        free.put(core)

    longest_first = sorted(names, key=lambda name: -CASES[name].minutes)
    pool = ThreadPoolExecutor(free.qsize())
    try:
        list(pool.map(on_a_free_core, [name for name in longest_first if CASES[name].cores == 1]))
    finally:
        pool.shutdown(cancel_futures=True)
    for name in names:
        if CASES[name].cores > 1:
            measure_apart(name, cores[: CASES[name].cores], args, folder)


def main() -> int:
    args = arguments()
    names, folder = args.cases or HEADLINE, folder_of(args)
    folder.mkdir(parents=True, exist_ok=True)
    unfinished = [name for name in names if not (folder / f"{name}.json").exists()]
    if args.here:
        for name in unfinished:
            measure(name, args, folder)
    else:
        measure_all(unfinished, args, folder)
    results: dict[str, Any] = {}
    for name in names:
        if (path := folder / f"{name}.json").exists():
            results[name] = json.loads(path.read_text("utf-8"))
            for target in results[name]["targets"]:
                print("met   " if target["met"] else "MISSED", f"{name}: {target['text']}")
        else:
            print(f"FAILED {name}: see {folder / name}.log")
    if len(results) < len(names):
        return 1
    if not args.cases:
        about = {"version": parelm.__version__, "machine": machine(), "date": str(datetime.date.today())}
        page.RESULTS.write_text(json.dumps(about | {"cases": results}, indent=1) + "\n", "utf-8")
        page.write()
    return 0 if all(target["met"] for result in results.values() for target in result["targets"]) else 1


if __name__ == "__main__":
    sys.exit(main())
