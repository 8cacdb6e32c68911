"""The ways a command can end badly. Each maps to one exit status."""

import difflib
import functools
import logging
import os
from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar

E = TypeVar("E", bound=BaseException)
P = ParamSpec("P")
R = TypeVar("R")


class UserError(Exception):
    """The input is at fault. The message names the cause and the remedy."""


class RunError(Exception):
    """The input was acceptable, but the work failed."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, after a checkpoint was saved."""


def torchrun_rank() -> str:
    return os.environ.get("RANK", "0") if "MASTER_ADDR" in os.environ else "0"


def relayed(error: E) -> E:
    """Marks an error that rank zero reports too, so that the other ranks need not."""
    vars(error)["relayed"] = True
    return error


def is_relayed(error: BaseException) -> bool:
    return "relayed" in vars(error)


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known name, or else lists them."""
    choices = sorted(known)
    if close := difflib.get_close_matches(name, choices, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(choices)}."


@functools.lru_cache(maxsize=256)
def warn_once(message: str, level: int = logging.WARNING) -> None:
    """For a remark on a file or a model, which one command opens several times."""
    logging.getLogger("parelm").log(level, "%s", message)


def warning_afresh(command: Callable[P, R]) -> Callable[P, R]:
    """What `warn_once` said during an earlier command, this one says again."""

    @functools.wraps(command)
    def run(*arguments: P.args, **options: P.kwargs) -> R:
        warn_once.cache_clear()
        return command(*arguments, **options)

    return run
