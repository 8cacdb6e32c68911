"""Results go to standard output, and everything else to standard error."""

import json
import logging
import math
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_COMMANDS = re.compile("[\x07\x1b\x90\x9b\x9d]")  # No text needs these, and a file is later shown somewhere.


def printable(text: str, to_terminal: bool = True) -> str:
    """With the characters spelled out that would move a terminal's cursor, recolor it or reorder a line."""
    return (_CONTROLS if to_terminal else _COMMANDS).sub(
        lambda found: found[0].encode("unicode_escape").decode(), text
    )


def show(*parts: object, **options: Any) -> None:
    """`print`, for what may hold a user's or a model's text."""
    file = options.get("file", sys.stdout)
    to_terminal = file is not None and file.isatty()
    print(*(printable(str(part), to_terminal) for part in parts), **options)


class NoticeHandler(logging.Handler):
    """Looks standard error up for each line, because a progress bar replaces it to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        show(prefix + record.getMessage(), file=sys.stderr, flush=True)


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(_without_infinities(content), indent=2))


def _without_infinities(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_infinities(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_infinities(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> None:
    """The first `left` columns hold names, and the others numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for index, header in enumerate(headers):
        table.add_column(printable(header), justify="left" if index < left else "right")
    for row in rows:
        table.add_row(*map(printable, row))
    # Wider than any table: a line that wraps is better than a figure cut short.
    Console(width=1000, markup=False, highlight=False, emoji=False).print(table)


def repository_name(name: str) -> str:
    """One that both Ollama and the hub accept."""
    return re.sub(r"[^a-z0-9]+", "-", name.lower())[:64].strip("-") or "model"
