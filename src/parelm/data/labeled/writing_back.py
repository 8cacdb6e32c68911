"""Rows with their predictions, as one table or as JSON Lines. No value of the input is replaced."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable
from typing import Any

from parelm.core.errors import warn_once
from parelm.data.readers.fields import plain

_FORMULA = re.compile(r"\s*[=+\-@].", re.DOTALL)
_NUMBER = re.compile(r"[+-]?[\d.,]+(e[+-]?\d+)?%?", re.IGNORECASE)


def is_missing(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    return value is None or value != value or (isinstance(value, str) and not value.strip())


class AllFields:
    """The fields of all the rows of all the files, in the order in which they first occur."""

    def __init__(self) -> None:
        self.names: dict[str, None] = {}
        self._spellings: dict[str, str] = {}  # From another file's spelling to that of the first.
        self._by_plain_name: dict[str, str] = {}
        self._empty: set[str] = set()

    def add(self, row: dict[str, Any]) -> None:
        if not row.keys() <= self.names.keys():
            for key in row:
                first = self._by_plain_name.setdefault(plain(key), key)
                if first not in row and key not in self.names:
                    self._spellings[key] = first
                elif key not in self.names:
                    self.names[key] = None
                    self._empty.add(key)
        if self._empty:
            self._empty -= {name for name, value in self.aligned(row).items() if not is_missing(value)}

    def aligned(self, row: dict[str, Any]) -> dict[str, Any]:
        if not self._spellings:
            return row
        return {key if key in self.names else self._spellings[key]: value for key, value in row.items()}

    def free_name(self, wanted: str) -> str:
        """That of the predictions: `wanted` if no row has a value there, or else `predicted_` and that."""
        numbered = (f"predicted_{wanted}_{number}" for number in itertools.count(2))
        for name in itertools.chain((wanted, f"predicted_{wanted}"), numbered):
            if (taken := self._by_plain_name.get(plain(name))) is None or taken in self._empty:
                return taken or name
        raise AssertionError


class RowWriter:
    """With a delimiter it writes a table, and without one JSON Lines."""

    def __init__(
        self,
        columns: AllFields,
        answer_field: str,
        delimiter: str | None,
        text_field: str = "text",
        has_header: bool = True,
    ) -> None:
        self.text_field, self.has_header = (
            text_field,
            has_header,
        )  # The first is for the lines of a plain file.
        self._columns, self._delimiter = columns, delimiter
        self._answer = columns.free_name(answer_field)
        self._names = list(columns.names | {self._answer: None})
        self.header = _table_row(map(str.rstrip, self._names), delimiter) if delimiter and has_header else ""

    def line(self, row: dict[str, Any], answer: Any) -> str:
        if self._delimiter is None:
            return json.dumps(row | {self._answer: answer}, ensure_ascii=False, default=str) + "\n"
        cells = self._columns.aligned(row) | {self._answer: answer}
        return _table_row((cells.get(name, "") for name in self._names), self._delimiter)


def _cell(value: Any) -> Any:
    """A spreadsheet would run what looks like a formula, unless an apostrophe comes first."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    if is_formula:
        warn_once(
            "Cells that a spreadsheet would run as formulas get an apostrophe first. --json changes none"
        )
    return f"'{value}" if is_formula else value


def _table_row(cells: Iterable[Any], delimiter: str) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerow(map(_cell, cells))
    return text.getvalue()
