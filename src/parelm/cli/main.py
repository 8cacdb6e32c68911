"""The `parelm` command, and its exit statuses: 0 done, 1 failed, 2 bad input, 130 interrupted."""

import functools
import io
import logging
import re
import sys
import time
from collections.abc import Callable
from typing import Annotated, Any, NoReturn

import typer

import parelm
from parelm.cli import measuring, training, using
from parelm.cli.output import NoticeHandler, torchrun_rank
from parelm.core.errors import RunError, UserError, is_relayed

_FIRST_PROCESS_SECONDS = 10

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _leave(message: str, status: int, said_elsewhere: bool = False) -> NoReturn:
    """Under torchrun, a process other than the first speaks only of what it alone has met."""
    rank = torchrun_rank()
    if rank != "0" and status == 2:
        # The first has most likely met it too, and then torchrun ends this one.
        time.sleep(_FIRST_PROCESS_SECONDS)
    if rank == "0" or not said_elsewhere:
        print(message if rank == "0" else f"Process {rank}: {message}", file=sys.stderr)
    raise typer.Exit(status)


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
            _leave(
                "Failed: out of memory. Lower the context or the batch size, raising accumulation to match.",
                1,
            )
        except KeyboardInterrupt as interruption:
            _leave(f"Interrupted. {interruption}".strip(), 130, said_elsewhere=True)
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)

    return run


_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": training.demo,
    "train": training.train,
    "shrink": training.shrink,
    "adapt": training.adapt,
    "eval": using.evaluate,
    "generate": using.generate,
    "predict": using.predict,
    "export": using.export,
    "inspect": measuring.inspect,
    "bench": measuring.bench,
    "prepare": training.prepare,
    "recipes": training.recipes,
}
for name, function in _COMMANDS.items():
    app.command(name)(_with_exit_statuses(function))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"parelm {parelm.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train small language models, and pare them down to a file that is smaller, faster and measured."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # Generated text need not fit the locale.
    app(prog_name="parelm")
