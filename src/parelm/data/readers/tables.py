"""Reads tables as spreadsheets save them: with any usual delimiter, and perhaps a title above the header."""

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from parelm.core.errors import UserError, warn_once
from parelm.data.readers.decoding import content_suffix, read_lines
from parelm.data.readers.fields import KNOWN_NAMES, plain
from parelm.data.readers.limits import LONGEST_RECORD
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.workbooks import WORKBOOK_SUFFIXES, as_csv

TABLE_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES)
_MOST_TITLE_LINES = 10
_SAMPLE_LINES = 200


class Table(NamedTuple):
    path: Path
    options: ReadOptions
    delimiter: str
    title_lines: int
    is_named: bool  # Whether its first row has one of the names that were looked for.

    def rows(self) -> Iterator[tuple[str, list[str]]]:
        """Each row's place and cells, the header's too."""
        csv.field_size_limit(LONGEST_RECORD)
        bare = self.delimiter == "\t" and _has_bare_quotes(self._lines())
        quoting: Any = csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL
        # A header such as `id, text` shows that the space belongs to the delimiter.
        first = next(self._lines(), "")
        spaced = self.is_named and 0 < first.count(self.delimiter) == first.count(f"{self.delimiter} ")
        reader = csv.reader(self._lines(), delimiter=self.delimiter, quoting=quoting, strict=True)
        width, line = None, self.title_lines + 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    width = width or len(cells)
                    if len(cells) != width:
                        raise csv.Error(f"it has {len(cells)} fields and the first row has {width}")
                    if spaced:
                        cells = [cell.removeprefix(" ") for cell in cells]
                    yield f"{self.path}, line {line}", cells
                line = self.title_lines + reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f"{self.path}, line {line}: {error}. Put fields that hold a {self.delimiter!r}, a quote or a "
                "line break in double quotes, and double the quotes inside them."
            ) from None

    def _lines(self) -> Iterator[str]:
        return itertools.islice(_lines_of(self.path, self.options.encoding), self.title_lines, None)


def _lines_of(path: Path, encoding: str | None) -> Iterator[str]:
    if content_suffix(path) in WORKBOOK_SUFFIXES:
        return read_lines(as_csv(path), "utf-8")
    return read_lines(path, encoding)


def _has_bare_quotes(lines: Iterable[str]) -> bool:
    """Many tab-separated files quote nothing. In one, each line is a row, and a quotation mark is only text."""
    widths, bare = set(), False
    for line in filter(str.strip, lines):
        cells = line.rstrip("\n").split("\t")
        widths.add(len(cells))
        bare = bare or any(cell.startswith('"') and not re.fullmatch(r'("[^"]*")+', cell) for cell in cells)
    return bare and len(widths) == 1 and widths != {1}


def _cells(lines: list[str], delimiter: str) -> list[list[str]]:
    """Of the rows that are not blank. It forgives what reading the table will refuse."""
    csv.field_size_limit(LONGEST_RECORD)
    try:
        return [row for row in csv.reader(lines, delimiter=delimiter) if "".join(row).strip()] or [[""]]
    except csv.Error:
        return [[""]]


def open_table(path: Path, options: ReadOptions, names: Collection[str], tabs_first: bool = False) -> Table:
    """The header is the row with one of `names` and the most known names, if only titles come before it.

    With `tabs_first`, a tab in the first line settles the delimiter.
    """
    lines = [line[: 1 << 16] for line in itertools.islice(_lines_of(path, options.encoding), _SAMPLE_LINES)]
    filled = [number for number, line in enumerate(lines) if line.strip(" \t\n,;")]
    first, wanted = lines[filled[0]] if filled else "", set(map(plain, names))
    delimiters = ",\t;" if content_suffix(path) == ".csv" else "\t,;"
    if tabs_first and ("\t" in first or content_suffix(path) not in TABLE_SUFFIXES):
        delimiters = "\t"
    if content_suffix(path) in WORKBOOK_SUFFIXES:
        delimiters = ","
    fits = {}
    for (titles, start), delimiter in itertools.product(
        enumerate(filled[: 1 + _MOST_TITLE_LINES]), delimiters
    ):
        header, *body = _cells(lines[start:], delimiter)
        known = len((wanted | KNOWN_NAMES).intersection(map(plain, header)))
        above = (_cells([lines[number]], delimiter)[0] for number in filled[:titles])
        titled = known > 1 or all(len(row) != len(header) or sum(map(bool, row)) == 1 for row in above)
        # In one column any row looks like a title, so only one is taken for that.
        if titled and not wanted.isdisjoint(map(plain, header)) and (len(header) > 1 or titles < 2):
            is_plain = not titles and len(header) > 1 and all(header)
            alike = sum(len(row) == len(header) for row in body)
            fits[Table(path, options, delimiter, start, True)] = is_plain, known, -titles, len(header), alike
    if not fits:
        even = [
            delimiter
            for delimiter in delimiters
            if len(widths := set(map(len, _cells(lines, delimiter)))) == 1 and widths != {1}
        ]
        delimiter = max(delimiters, key=first.count)
        if len(even) > 1:
            warn_once(
                f"{path} has no header, and its columns may be parted by any of {even}. Taking {delimiter!r}"
            )
        return Table(path, options, delimiter, 0, False)
    table = max(fits, key=fits.__getitem__)
    if table.title_lines > filled[0]:
        warn_once(
            f"{path}: the header is on line {table.title_lines + 1}, and what is above it is taken for a title"
        )
    return table
