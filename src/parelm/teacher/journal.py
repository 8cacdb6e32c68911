"""JSON lines that are appended as answers arrive, so that a kill loses none that was paid for."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from parelm.core.files import write_text
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.rows import read_rows

Row = dict[str, Any]


def _line(row: Row) -> str:
    return json.dumps(row, ensure_ascii=False) + "\n"


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def is_empty(self) -> bool:
        return not (self.path.is_file() and self.path.read_bytes().strip())

    def rows(self) -> list[Row]:
        return [] if self.is_empty else [row.content for row in read_rows(self.path, ReadOptions(), ())]

    def write(self, rows: Iterable[Row]) -> None:
        write_text(self.path, "".join(map(_line, rows)))

    def append(self, row: Row) -> None:
        with self.path.open("ab") as file:
            file.write(_line(row).encode())

    def repair(self) -> None:
        """A kill may leave part of a last line, and an editor a whole one with no line break."""
        whole, end, last = (self.path.read_bytes() if self.path.is_file() else b"").rpartition(b"\n")
        if not last:
            return
        with self.path.open("ab") as file:
            try:
                json.loads(last)
                file.write(b"\n")
            except ValueError:
                file.truncate(len(whole + end))
