"""Runs the main jobs on a GPU, on random models of real shapes, and sets their results beside the CPU's."""

import argparse
import faulthandler
import filecmp
import functools
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import parelm.api  # noqa: F401  # Once, for every process that is forked from this.
from parelm.core.units import format_bytes

import gpu_jobs
from gpu_jobs import Finished, command
from random_models import TEXT, Shape, write_bert, write_examples, write_llama

_MOST_SHARE = 0.75  # Of the time that is left, for one process.
_EXIT_SECONDS = 10

# How far a loss or a KL divergence may be from the one that it is compared with, as a share of that.
_RESCORED = 0.001  # The same weights, in float32 on both.
_REPEATED = 0.01  # The same steps on the same kind of device, whose sums may come in another order.
_TRAINED = 0.05  # The same steps, perhaps in another precision.
_QUANTIZED = 0.25  # The same plan, on other self-generated text.


class Sizes(NamedTuple):
    models: dict[str, Shape]
    context: int
    rows: int
    steps: int
    examples: int
    pruned: str  # A size that the small model reaches only by pruning.
    minutes: float  # For that.


_8B = Shape(32, 4096, 14_336, 32, 8, 128_256, is_tied=False)
REAL = Sizes(
    {
        "1.7b": Shape(24, 2048, 8192, 32, 32, 49_152),
        "8b-wide": _8B._replace(layers=2),
        "8b": _8B,
        "small": Shape(6, 576, 1536, 9, 3, 49_152),
        "encoder": Shape(6, 384, 1536, 12, 12, 30_522),
        "lm": Shape(12, 768, 2048, 12, 4, 4096),
    },
    context=1024,
    rows=32,
    steps=30,
    examples=1000,
    pruned="24MB",
    minutes=0.75,
)
TINY = Sizes(
    dict.fromkeys(REAL.models, Shape(2, 64, 128, 4, 2, 320))
    | {"1.7b": Shape(1, 64, 128, 2, 2, 320), "8b-wide": Shape(1, 64, 256, 4, 1, 320, is_tied=False)},
    context=32,
    rows=4,
    steps=6,
    examples=100,
    pruned="50kB",
    minutes=0.5,
)


class Distance(NamedTuple):
    what: str
    found: float
    wanted: float
    allowed: float

    @property
    def share(self) -> float:
        return abs(self.found - self.wanted) / max(abs(self.wanted), 1e-6)

    def __str__(self) -> str:
        return f"{self.what} {self.share:.3%} (at most {self.allowed:.1%})"


class Result(NamedTuple):
    finished: Finished | None = None
    distances: tuple[Distance, ...] = ()
    note: str = ""


class Failed(Exception):
    pass


class Killed(Failed):
    pass


class Skipped(Exception):
    pass


def _serve(sender: Connection, log: Path, work: Callable[[], Any]) -> None:
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    faulthandler.enable()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("parelm").setLevel(logging.INFO)
    sys.modules["llama_cpp"] = None  # So that the times do not depend on its build.
    try:
        sender.send(work())
    except Exception as error:
        traceback.print_exc()
        sender.send(Failed(f"{type(error).__name__}: {error}".splitlines()[0]))


def _last_loss(finished: Finished) -> float:
    return finished.report["stages"][-1]["valid"]["loss"]


def _divergence(finished: Finished) -> float:
    return finished.report["stages"][-1]["divergence"]["nats"]


def _steps(finished: Finished) -> int:
    if not (steps := sum(stage["training"]["steps"] for stage in finished.report["stages"])):
        raise Failed("Its plan trained nothing")
    return steps


def _run_tests() -> str:
    """Those that are skipped without CUDA."""
    tests = "tests/training/test_acceleration.py", "tests/layers/sru"
    line = [sys.executable, "-m", "pytest", "-q", "--all", "--numprocesses=auto", "--maxprocesses=12", *tests]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        line, cwd=Path(__file__).parents[1], env=environment, stdout=subprocess.PIPE, text=True, check=False
    )
    print(result.stdout)
    outcome = result.stdout.strip().rpartition("\n")[2] or "pytest did not start"
    if result.returncode:
        raise Failed(outcome)
    return outcome


class Check:
    """This process never touches the device, so that no fault there can end it."""

    def __init__(self, sizes: Sizes, folder: Path, log: Path, minutes: float, device: str | None) -> None:
        self._sizes, self._folder, self._log = sizes, folder, log
        self._end = time.monotonic() + 60 * minutes
        self._text = folder / "text.txt"
        self._text.write_text(TEXT, "utf-8")
        self._labeled, self._chats = write_examples(folder, sizes.examples)
        self.machine = self._apart(gpu_jobs.machine, device)
        self._device = self.machine.device

    def _apart(self, work: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """The result of a call in a new process. One that hangs must leave time for the rest."""
        if (left := self._end - time.monotonic()) <= 0:
            raise Failed("No time was left. Raise --minutes")
        context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
        context.set_forkserver_preload(["gpu_check", "transformers.models.llama.modeling_llama"])
        receiver, sender = context.Pipe(duplex=False)
        call = functools.partial(work, *arguments, **keywords)
        child = context.Process(target=_serve, args=(sender, self._log, call))
        child.start()
        sender.close()
        try:
            if not receiver.poll(seconds := left * _MOST_SHARE):
                raise Failed(f"Stopped after {seconds:.0f} s. Raise --minutes")
            answer = receiver.recv()
            child.join(_EXIT_SECONDS)
        except EOFError:
            child.join()
            fault = Killed if child.exitcode == -signal.SIGKILL else Failed
            raise fault(f"Its process ended with status {child.exitcode}") from None
        finally:
            if child.is_alive():
                with suppress(psutil.NoSuchProcess):
                    for process in psutil.Process(child.pid).children(recursive=True):
                        process.kill()
                child.kill()
        if isinstance(answer, Failed):
            raise answer
        return answer

    def _kill(self, work: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        with suppress(Killed):
            self._apart(work, *arguments, device=self._device, **keywords)
            raise Failed("It ended before it could be killed")

    def _model(self, name: str) -> Path:
        if not (folder := self._folder / name).exists():
            self._apart(write_llama, folder, self._sizes.models[name], self._device)
        return folder

    def _rescored(self, run: Path, data: Path) -> Distance:
        losses = self._apart(gpu_jobs.rescored, run / "model", data, self._device)
        return Distance("rescored loss", *losses, _RESCORED)

    def _shrinking(self, run: str) -> dict[str, Any]:
        return {"data": self._text, "out": self._folder / run, "quick": True}

    def _shrink(self, model: str, run: str, device: str) -> Finished:
        return self._apart(command, "shrink", self._model(model), device=device, **self._shrinking(run))

    def shrink(self, model: str) -> Result:
        finished, run = self._shrink(model, f"shrunk-{model}", self._device), self._folder / f"shrunk-{model}"
        written = (run / "model.gguf").stat().st_mtime - finished.began
        note = f"File written after {written:.0f} s, with KL {_divergence(finished):.3g}"
        return Result(finished, (self._rescored(run, self._text),), note)

    @functools.cached_property
    def _small_shrunk(self) -> Finished:
        return self._shrink("small", "unbroken", self._device)

    def shrink_small(self) -> Result:
        there, here = self._small_shrunk, self._shrink("small", "shrunk-on-cpu", "cpu")
        distance = Distance("KL", _divergence(there), _divergence(here), _QUANTIZED)
        return Result(there, (distance,), f"The CPU takes {here.seconds:.0f} s")

    def resume_shrink(self) -> Result:
        wanted = _divergence(self._small_shrunk)
        self._kill(gpu_jobs.shrink_until_killed, self._model("small"), **self._shrinking("killed"))
        finished = self._shrink("small", "killed", self._device)
        if not filecmp.cmp(
            *(self._folder / run / "model.gguf" for run in ("killed", "unbroken")), shallow=False
        ):
            raise Failed(
                f"Its file differs from the unbroken run's: KL {_divergence(finished):.4g} and {wanted:.4g}"
            )
        return Result(finished, note="The same bytes as the unbroken run's")

    def shrink_pruned(self) -> Result:
        model, out = self._model("small"), self._folder / "pruned"
        settings = {"data": self._text, "size": self._sizes.pruned, "minutes": self._sizes.minutes}
        finished = self._apart(command, "shrink", model, out=out, device=self._device, **settings)
        note = f"{_steps(finished)} steps, to a KL of {_divergence(finished):.3g}"
        return Result(finished, (self._rescored(out, self._text),), note)

    def distill(self) -> Result:
        self._apart(write_bert, model := self._folder / "encoder", self._sizes.models["encoder"])
        out = self._folder / "distilled"
        finished = self._apart(command, "distill", self._labeled, model=model, out=out, device=self._device)
        accuracy = finished.report["exports"][0]["valid"]["accuracy"]
        note = f"{_steps(finished)} steps, to an accuracy of {accuracy:.0%}"
        return Result(finished, (self._rescored(out, self._labeled),), note)

    def lora(self) -> Result:
        settings = {"epochs": None, "steps": self._sizes.steps, "report.max_tokens": 512, "export": ["gguf"]}
        train = functools.partial(
            self._apart, command, "train", "lora", settings, model=self._model("small"), data=self._chats
        )
        there = train(out=self._folder / "lora", device=self._device)
        here = train(out=self._folder / "lora-on-cpu", device="cpu")
        distance = Distance("loss", _last_loss(there), _last_loss(here), _TRAINED)
        return Result(there, (distance,), f"With an export. The CPU takes {here.seconds:.0f} s")

    def _lm_settings(self, model: str) -> dict[str, Any]:
        shape = self._sizes.models[model]
        sizes = {"layers": shape.layers, "width": shape.width, "ffn_width": shape.ffn_width}
        return {
            "model": {"kind": "transformer", "heads": shape.heads, "kv_heads": shape.key_heads} | sizes,
            "data.tokenizer.vocab_size": self._sizes.models["lm"].vocabulary,
            "data.context": self._sizes.context,
            "batch_size": self._sizes.rows,
            "epochs": None,
            "steps": self._sizes.steps,
            "optimizer": "adamw",
            "report": {"speed": False, "max_tokens": 2 * self._sizes.context},
        }

    def lm(self) -> Result:
        settings, out = (
            self._lm_settings("lm") | {"compile": bool(self.machine.cuda_devices)},
            self._folder / "lm",
        )
        finished = self._apart(
            gpu_jobs.timed_training, "lm", settings, data=self._text, out=out, device=self._device
        )
        plain = self._apart(gpu_jobs.plain_step_seconds, settings, self._device)
        loop = "a plain compiled loop" if settings["compile"] else "a plain loop"
        note = f"{1000 * finished.step_seconds:.0f} ms a step, and {1000 * plain:.0f} in {loop}"
        return Result(finished, (self._rescored(out, self._text),), note)

    def _small_lm(self, run: str, **options: Any) -> Finished:
        settings, out = self._lm_settings("small"), self._folder / run
        return self._apart(
            command, "train", "lm", settings, data=self._text, out=out, device=self._device, **options
        )

    @functools.cached_property
    def _small_lm_loss(self) -> float:
        return _last_loss(self._small_lm("lm-unbroken"))

    def resume_training(self) -> Result:
        every, places = self._sizes.steps // 3, {"data": self._text, "out": self._folder / "lm-killed"}
        self._kill(
            gpu_jobs.train_until_killed,
            2 * every,
            "lm",
            self._lm_settings("small"),
            save_every=every,
            **places,
        )
        finished = self._small_lm("lm-killed", save_every=every)
        distance = Distance(
            "loss, from the unbroken run's", _last_loss(finished), self._small_lm_loss, _REPEATED
        )
        return Result(finished, (distance,))

    def nccl(self) -> Result:
        if self.machine.cuda_devices < 2:
            raise Skipped("It needs two CUDA GPUs")
        finished = self._small_lm("lm-shared", processes=2)
        distance = Distance("loss, from one GPU's", _last_loss(finished), self._small_lm_loss, _REPEATED)
        return Result(finished, (distance,), "DDP on two GPUs")

    def tests(self) -> Result:
        if not self.machine.cuda_devices:
            raise Skipped("They need CUDA")
        return Result(note=self._apart(_run_tests))


JOBS: dict[str, Callable[[Check], Result]] = {
    "shrink-small": Check.shrink_small,
    "resume-shrink": Check.resume_shrink,
    "shrink-pruned": Check.shrink_pruned,
    "distill": Check.distill,
    "lora": Check.lora,
    "resume-training": Check.resume_training,
    "shrink-1.7b": functools.partial(Check.shrink, model="1.7b"),
    "shrink-8b-wide": functools.partial(Check.shrink, model="8b-wide"),
    "lm": Check.lm,
    "nccl": Check.nccl,
    "tests": Check.tests,
}
LONG_JOBS = {"shrink-8b": functools.partial(Check.shrink, model="8b")}


def _outcome(job: Callable[[Check], Result], check: Check) -> tuple[str, Result]:
    try:
        result = job(check)
    except Skipped as reason:
        return "skipped", Result(note=str(reason))
    except Failed as fault:
        return "FAILED", Result(note=str(fault))
    except (OSError, KeyError) as error:  # A run left less than it should have.
        return "FAILED", Result(note=repr(error))
    is_near = all(distance.share <= distance.allowed for distance in result.distances)
    return "passed" if is_near else "FAILED", result


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/check-gpu", description=__doc__)
    parser.add_argument("--device", help="by default cuda, or mps on a Mac")
    parser.add_argument(
        "--jobs", nargs="+", choices=JOBS | LONG_JOBS, default=list(JOBS), help="by default all but shrink-8b"
    )
    parser.add_argument("--minutes", type=float, default=9.5, help="for all jobs together")
    parser.add_argument("--tiny", action="store_true", help="tiny models, to try the script itself")
    parser.add_argument("--log", type=Path, default=Path(tempfile.gettempdir(), "parelm-check-gpu.log"))
    args, verdicts = parser.parse_args(), []
    args.log.write_text("")
    with tempfile.TemporaryDirectory(prefix="parelm-") as scratch:
        try:
            check = Check(TINY if args.tiny else REAL, Path(scratch), args.log, args.minutes, args.device)
        except Failed as fault:
            sys.exit(str(fault))
        print(f"| On {check.machine.name} | | Seconds | Peak memory | Distance from the CPU's | Notes |")
        print("|---|---|--:|--:|---|---|", flush=True)
        for name in args.jobs:
            verdict, (finished, distances, note) = _outcome((JOBS | LONG_JOBS)[name], check)
            cost = (
                ("", "")
                if finished is None
                else (f"{finished.seconds:.0f}", format_bytes(finished.peak_bytes))
            )
            cells = name, verdict, *cost, "; ".join(map(str, distances)), note
            print(f"| {' | '.join(cells)} |", flush=True)
            verdicts.append(verdict)
    if "FAILED" in verdicts:
        sys.exit(f"The details are in {args.log}")


if __name__ == "__main__":
    main()
