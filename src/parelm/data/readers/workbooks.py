"""An Excel workbook's sheets as CSV, which is how every other table is read. Each is converted once."""

import csv
import datetime
import functools
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from parelm.core.errors import UserError
from parelm.core.files import lasting_scratch, version_of
from parelm.data.readers.decoding import opened
from parelm.data.readers.limits import check_expansion
from parelm.data.readers.number_formats import shown
from parelm.data.readers.options import ReadOptions

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_NUMBERED_COLUMNS = 100  # Up to here an empty column keeps its place, as a column may be named by its number.
# Excel shows these two formats in the order of the reader's country, which the file does not hold.
_LOCAL_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}

Cells = dict[int, dict[int, str]]  # By row and column, with none that is empty.


class Sheet(NamedTuple):
    name: str
    is_visible: bool
    csv: Path  # In UTF-8, in a temporary folder.
    numbers: dict[str, float]  # What stands behind the texts, such as 85% or $1,200, that a format made.
    fault: str | None  # It matters only if the sheet is read.


def sheets_of(path: Path, options: ReadOptions) -> list[Sheet]:
    """Those that hold anything, with the visible ones first."""
    return _converted(path, version_of(path), as_shown=not options.before_0_8)


def number_behind(text: Any, path: Path, options: ReadOptions) -> Any:
    return next((sheet.numbers[text] for sheet in sheets_of(path, options) if text in sheet.numbers), text)


@functools.cache
def _converted(path: Path, _version: object, as_shown: bool) -> list[Sheet]:
    import openpyxl

    try:
        with opened(path) as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of styles and extensions, which hold no data.
            with zipfile.ZipFile(file) as archive:
                check_expansion(path, sum(member.file_size for member in archive.infolist()))
            with closing(openpyxl.load_workbook(file, read_only=True)) as book:
                ordered = sorted(book.worksheets, key=lambda sheet: sheet.sheet_state != "visible")
                sheets = [_sheet(sheet, path, as_shown) for sheet in ordered]
                return [sheet for sheet in sheets if sheet.fault or sheet.csv.stat().st_size] or [sheets[0]]
    except UserError:
        raise
    except Exception as error:  # The zip, XML and Excel libraries each raise classes of their own.
        raise UserError(
            f"Cannot read {path} as an Excel workbook: {error}. Save it again, with no password, or as CSV."
        ) from None


def _sheet(sheet: Any, path: Path, as_shown: bool) -> Sheet:
    from openpyxl.cell.read_only import ReadOnlyCell

    code_of = functools.cache(lambda style: ReadOnlyCell(sheet, 1, 1, None, "n", style).number_format)
    cells, numbers, fault = Cells(), dict[str, float](), None
    with sheet._get_source() as source:
        parser = _parser(source, sheet, reads_dates=not as_shown)
        for cell in (cell for _, row in parser.parse() for cell in row if cell["value"] is not None):
            value = cell["value"]
            if cell["data_type"] == "e":
                fault = fault or f"row {cell['row']}: {value[:40]} has no value"
            if as_shown and not isinstance(value, str):
                text = _as_shown(value, code := code_of(cell["style_id"]), sheet.parent.epoch)
                if code != "General" and isinstance(value, int | float):
                    numbers.setdefault(text, value)
            else:
                text = _as_stored(value)
            if text:
                cells.setdefault(cell["row"], {})[cell["column"]] = text
    if as_shown and parser.merged_cells is not None:
        _fill_merged(cells, parser.merged_cells.mergeCell)
    converted = lasting_scratch() / "sheet.csv"
    with converted.open("w", encoding="utf-8", newline="") as file:
        writer, size = csv.writer(file), 0
        for row in _rows(cells):
            check_expansion(path, size := size + writer.writerow(row))
    return Sheet(sheet.title, sheet.sheet_state == "visible", converted, numbers, fault)


def _parser(source: Any, sheet: Any, reads_dates: bool) -> Any:
    """openpyxl's own. Its public rows are padded up to the last formatted cell, and say nothing of merged cells."""
    from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

    class Parser(WorkSheetParser):  # type: ignore[misc]
        def parse_cell(self, element: Any) -> dict[str, Any]:
            cell = super().parse_cell(element)
            if cell["value"] is None and cell["data_type"] == "n" and element.find(FORMULA_TAG) is not None:
                return cell | {"data_type": "e", "value": f"={element.findtext(FORMULA_TAG)}"}
            return cell

    book = sheet.parent
    dates = book._date_formats if reads_dates else set()
    return Parser(source, sheet._shared_strings, data_only=True, epoch=book.epoch, date_formats=dates)


def _as_shown(value: Any, code: str, epoch: datetime.datetime) -> str:
    from openpyxl.utils.datetime import to_excel

    if isinstance(value, bool):
        return str(value).upper()
    number = value if isinstance(value, int | float) else to_excel(value, epoch)
    return shown(number, _LOCAL_DATES.get(code, code), epoch)


def _as_stored(value: Any) -> str:
    from openpyxl.utils.escape import unescape

    return str(int(value)) if isinstance(value, float) and value.is_integer() else unescape(str(value))


def _fill_merged(cells: Cells, ranges: list[Any]) -> None:
    """A cell that is merged down belongs to each of its rows. One that is merged across is a title, and stays one."""
    starts: dict[int, list[Any]] = {}
    for merged in ranges:
        starts.setdefault(merged.min_row, []).append(merged)
    reaching: dict[int, tuple[str, int]] = {}  # By column: the text, and its last row.
    for number in sorted(cells):
        reaching = {column: merged for column, merged in reaching.items() if merged[1] >= number}
        cells[number] |= {column: text for column, (text, _) in reaching.items()}
        for merged in starts.get(number, ()):
            if merged.min_col in cells[number]:
                reaching[merged.min_col] = cells[number][merged.min_col], merged.max_row


def _rows(cells: Cells) -> Iterator[list[str]]:
    used = {column for row in cells.values() for column in row}
    near = max((column for column in used if column <= _NUMBERED_COLUMNS), default=0)
    columns = sorted(used.union(range(1, near)))
    last = 0
    for number in sorted(cells):
        yield from [[]] * min(number - last - 1, 1 << 20)  # So that messages give the sheet's row numbers.
        yield [cells[number].get(column, "") for column in columns]
        last = number
