"""Reads tables as spreadsheets save them: with any usual delimiter, and perhaps a title above the header."""

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from parelm.core.errors import UserError, warn_once
from parelm.data.readers.decoding import content_suffix, read_lines
from parelm.data.readers.fields import KNOWN_NAMES, SPLIT_WORDS, plain
from parelm.data.readers.limits import LONGEST_RECORD
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.workbooks import WORKBOOK_SUFFIXES, Sheet, sheets_of

TABLE_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES)
_MOST_TITLE_LINES = 10
_SAMPLE_LINES = 200
_BLANK = " \t\n,;"


class Table(NamedTuple):
    path: Path
    options: ReadOptions
    delimiter: str
    title_lines: int
    is_named: bool  # Whether its first row has one of the names that were looked for.
    sheet: Sheet | None = None  # Of a workbook.
    others: tuple["Table", ...] = ()  # The workbook's further sheets with such columns.

    @property
    def place(self) -> str:
        is_first = self.sheet is None or self.sheet is sheets_of(self.path, self.options)[0]
        return str(self.path) if is_first or self.sheet is None else f"{self.path}, sheet '{self.sheet.name}'"

    def rows(self) -> Iterator[tuple[str, list[str]]]:
        """Each row's place and cells, the header's too."""
        place = self.place
        if self.sheet is not None and self.sheet.fault:
            raise UserError(f"{place}, {self.sheet.fault}. Correct it in a spreadsheet, and save that.")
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
                    yield f"{place}, line {line}", cells
                line = self.title_lines + reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f"{place}, line {line}: {error}. Put fields that hold a {self.delimiter!r}, a quote or a "
                "line break in double quotes, and double the quotes inside them."
            ) from None

    def header(self) -> list[str]:
        return next(_cells(self._lines(), self.delimiter), [""])

    def _lines(self) -> Iterator[str]:
        return itertools.islice(_lines_of(self.path, self.options, self.sheet), self.title_lines, None)


def _lines_of(path: Path, options: ReadOptions, sheet: Sheet | None) -> Iterator[str]:
    return read_lines(path, options.encoding) if sheet is None else read_lines(sheet.csv, "utf-8")


def _has_bare_quotes(lines: Iterable[str]) -> bool:
    """Many tab-separated files quote nothing. In one, each line is a row, and a quotation mark is only text."""
    widths, bare = set(), False
    for line in filter(str.strip, lines):
        cells = line.rstrip("\n").split("\t")
        widths.add(len(cells))
        bare = bare or any(cell.startswith('"') and not re.fullmatch(r'("[^"]*")+', cell) for cell in cells)
    return bare and len(widths) == 1 and widths != {1}


def _cells(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    """Of the rows that are not blank. It forgives what reading the table will refuse."""
    csv.field_size_limit(LONGEST_RECORD)
    with suppress(csv.Error):
        yield from (row for row in csv.reader(lines, delimiter=delimiter) if "".join(row).strip())


def open_table(path: Path, options: ReadOptions, names: Collection[str], tabs_first: bool = False) -> Table:
    """The header is the row with one of `names` and the most known names, if only titles come before it.

    With `tabs_first`, a tab in the first line settles the delimiter.
    """
    if content_suffix(path) in WORKBOOK_SUFFIXES:
        table = _open_workbook(path, options, names)
    else:
        table = _open_sheet(path, options, names, tabs_first, None)
    for part in (table, *table.others):
        above = itertools.islice(_lines_of(path, options, part.sheet), part.title_lines)
        if any(line.strip(_BLANK) for line in above):
            warn_once(
                f"{part.place}: the header is on line {part.title_lines + 1}, and what is above it is taken for a title"
            )
    return table


def _open_workbook(path: Path, options: ReadOptions, names: Collection[str]) -> Table:
    """The visible sheets whose headers have the same ones of `names` are one table."""
    tables = {
        sheet.name: _open_sheet(path, options, names, False, sheet) for sheet in sheets_of(path, options)
    }
    wanted = set(map(plain, names))
    found = {
        name: wanted.intersection(map(plain, table.header()))
        for name, table in tables.items()
        if table.is_named and table.sheet and table.sheet.is_visible and not options.before_0_8
    }
    most = max(found.values(), key=len, default=None)
    first, *others = [name for name in found if found[name] == most] or list(tables)[:1]
    if others and any(
        SPLIT_WORDS.get(word, "train") != "train"
        for word in re.findall(r"[a-z]+", " ".join([first, *others]).lower())
    ):
        raise UserError(
            f"{path} has its splits in the sheets {[first, *others]}. Save each as a file, such as train.csv "
            "and test.csv, and give their folder."
        )
    if unread := [name for name in tables if name not in (first, *others)]:
        warn_once(
            f"{path}: reading the sheets {[first, *others]}, and not {unread}, which are hidden or have other columns"
        )
    return tables[first]._replace(others=tuple(tables[name] for name in others))


def _open_sheet(
    path: Path, options: ReadOptions, names: Collection[str], tabs_first: bool, sheet: Sheet | None
) -> Table:
    lines = [line[: 1 << 16] for line in itertools.islice(_lines_of(path, options, sheet), _SAMPLE_LINES)]
    filled = [number for number, line in enumerate(lines) if line.strip(_BLANK)]
    first, wanted = lines[filled[0]] if filled else "", set(map(plain, names))
    delimiters = ",\t;" if content_suffix(path) == ".csv" else "\t,;"
    if tabs_first and ("\t" in first or content_suffix(path) not in TABLE_SUFFIXES):
        delimiters = "\t"
    if sheet is not None:
        delimiters = ","
    fits = {}
    for (titles, start), delimiter in itertools.product(
        enumerate(filled[: 1 + _MOST_TITLE_LINES]), delimiters
    ):
        body = _cells(lines[start:], delimiter)
        header = next(body, [""])
        known = len((wanted | KNOWN_NAMES).intersection(map(plain, header)))
        above = (next(_cells([lines[number]], delimiter), [""]) for number in filled[:titles])
        titled = known > 1 or all(len(row) != len(header) or sum(map(bool, row)) == 1 for row in above)
        # In one column any row looks like a title, so only one is taken for that.
        if titled and not wanted.isdisjoint(map(plain, header)) and (len(header) > 1 or titles < 2):
            is_plain = not titles and len(header) > 1 and all(header)
            alike = sum(len(row) == len(header) for row in body)
            fits[delimiter, start] = is_plain, known, -titles, len(header), alike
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
        return Table(path, options, delimiter, 0, False, sheet)
    return Table(path, options, *max(fits, key=fits.__getitem__), True, sheet)
