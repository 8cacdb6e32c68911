"""The `parelm` command, and its exit statuses: 0 done, 1 failed, 2 bad input, 130 interrupted."""

import atexit
import functools
import inspect
import io
import logging
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Annotated, Any, NoReturn

import typer

import parelm
from parelm.cli import chatting, distilling, measuring, training, using
from parelm.cli.options import Trusting
from parelm.cli.output import NoticeHandler, show
from parelm.core.allocator import collect_seldom
from parelm.core.errors import RunError, UserError, is_relayed, torchrun_rank
from parelm.core.trust import trust_remote_code

_RANK_ZERO_SECONDS = 10

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _leave(message: str, status: int, said_elsewhere: bool = False) -> NoReturn:
    """Under torchrun, a process other than the first speaks only of what it alone has met."""
    rank = torchrun_rank()
    if rank != "0" and status == 2:
        # Rank zero has most likely met it too, and then torchrun ends this one.
        time.sleep(_RANK_ZERO_SECONDS)
    if rank == "0" or not said_elsewhere:
        show(message if rank == "0" else f"Process {rank}: {message}", file=sys.stderr)
    raise typer.Exit(status)


def _memory_remedy(arguments: dict[str, Any]) -> str:
    """It names only what the command, whose `arguments` these are, can be told."""
    if "overrides" in arguments and "device" in arguments:
        return "Lower data.context or batch_size, raising accumulation to match."
    flags = [
        f"--{name.replace('_', '-')}"
        for name in ("size", "context", "batch_size", "workers")
        if name in arguments
    ]
    lower = f"Lower {' or '.join(flags)}, close" if flags else "Close"
    return f"{lower} other programs, or use a smaller model."


def _with_exit_statuses(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        logger, handler = logging.getLogger("parelm"), NoticeHandler()
        level = logger.level
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        try:
            command(**arguments)
        except UserError as error:
            _leave(f"Error: {error}", 2, is_relayed(error))
        except BrokenPipeError:
            raise  # The reader has left, which Typer handles quietly.
        except RunError as error:
            _leave(f"Failed: {error}", 1, is_relayed(error))
        except OSError as error:
            _leave(f"Failed: {error}. Check the disk's room and permissions, then run the command again.", 1)
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not re.search("out of memory|can't allocate", str(error)):
                raise
            _leave(f"Failed: out of memory. {_memory_remedy(arguments)}", 1)
        except KeyboardInterrupt as interruption:
            _leave(f"Interrupted. {interruption}".strip(), 130, said_elsewhere=True)
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)

    return run


# Each with an example for its help.
COMMANDS: dict[str, tuple[Callable[..., None], str]] = {
    "demo": (training.demo, "--out runs/demo"),
    "train": (training.train, "lm --data corpus/ --out runs/mine model.layers=6"),
    "shrink": (training.shrink, "HuggingFaceTB/SmolLM2-135M --data corpus/ --size 80MB --out runs/small"),
    "distill": (distilling.distill, "--data tickets.csv --size 2MB --out runs/router"),
    "adapt": (training.adapt, "runs/mine --data few.txt --out runs/fitted"),
    "eval": (using.evaluate, "runs/mine --data test.txt"),
    "generate": (using.generate, "runs/mine --prompt 'The river'"),
    "chat": (chatting.chat, "runs/helper --system 'Answer briefly.'"),
    "predict": (using.predict, "runs/intents --data new.csv"),
    "export": (using.export, "runs/mine --format onnx --out mine.onnx"),
    "compare": (
        measuring.compare,
        "HuggingFaceTB/SmolLM2-135M runs/small/model.gguf theirs.gguf --data test.txt",
    ),
    "inspect": (measuring.inspect, "runs/mine"),
    "bench": (measuring.bench, "runs/mine mine.onnx"),
    "prepare": (training.prepare, "--data corpus/ --out shards/"),
    "recipes": (training.recipes, "lm"),
}


def _with_trust_flag(command: Callable[..., None]) -> Callable[..., None]:
    """For every command that takes a model."""
    signature = inspect.signature(command)
    if {"model", "models"}.isdisjoint(signature.parameters):
        return command

    def run(*, trusting: bool, **arguments: Any) -> None:
        with trust_remote_code() if trusting else nullcontext():
            command(**arguments)

    flag = inspect.Parameter("trusting", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Trusting)
    vars(run)["__signature__"] = signature.replace(parameters=[*signature.parameters.values(), flag])
    run.__doc__, run.__annotations__ = command.__doc__, command.__annotations__ | {"trusting": Trusting}
    return run


def _example(name: str) -> str:
    return f"\b\nExample:\n  parelm {name} {COMMANDS[name][1]}"  # \b keeps it from being wrapped.


for name, (function, _) in COMMANDS.items():
    app.command(name, epilog=_example(name))(_with_trust_flag(_with_exit_statuses(function)))


def _print_version(wanted: bool) -> None:
    if wanted:
        show(f"parelm {parelm.__version__}")
        raise typer.Exit


@app.callback(epilog=_example("shrink"))
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train small language models, and pare them down to a file that is smaller, faster and measured."""


def _interrupt(*_: object) -> NoReturn:
    raise KeyboardInterrupt


def _exit_at_once(succeeded: threading.Event) -> None:
    """The last exit handler. Freeing PyTorch's and transformers' objects one by one would take a second more."""
    if succeeded.is_set():
        with suppress(OSError):  # Python's own exit reports a stream that cannot be flushed.
            logging.shutdown()
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            os._exit(0)


def main() -> None:
    # In an ASCII locale Python could hand no accented path or prompt to a library.
    if sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})
    collect_seldom()
    signal.signal(signal.SIGTERM, _interrupt)  # So that half-written files are cleared away.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # Generated text need not fit the locale.
    for stream in (sys.stdin, sys.stdout) if os.name == "nt" else ():
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            # Else a pipe has the ANSI code page.
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    atexit.register(_exit_at_once, succeeded := threading.Event())
    try:
        app(prog_name="parelm", windows_expand_args=False)  # A quoted glob is ours to expand.
    except SystemExit as ending:
        # The user's own code may hold open files, which only the usual exit flushes.
        registry = sys.modules.get("parelm.core.registry")
        if ending.code == 0 and not (registry and registry.outside_modules):
            succeeded.set()
        raise
