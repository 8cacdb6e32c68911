"""Results go to standard output, and everything else to standard error."""

import json
import logging
import math
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table


def torchrun_rank() -> str:
    return os.environ.get("RANK", "0") if "MASTER_ADDR" in os.environ else "0"


class NoticeHandler(logging.Handler):
    """Looks standard error up for each line, because a progress bar replaces it to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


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
        table.add_column(header, justify="left" if index < left else "right")
    for row in rows:
        table.add_row(*row)
    # Wider than any table: a line that wraps is better than a figure cut short.
    Console(width=1000, markup=False, highlight=False, emoji=False).print(table)
