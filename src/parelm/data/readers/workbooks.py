"""An Excel workbook as CSV, which is how every other table is read. It is converted once, into a temporary file."""

import csv
import functools
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from parelm.core.errors import UserError, warn_once
from parelm.core.files import lasting_scratch, version_of
from parelm.data.readers.decoding import opened
from parelm.data.readers.limits import check_expansion

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")


def as_csv(path: Path) -> Path:
    """The first visible sheet that holds anything, in UTF-8."""
    converted, (read, *others) = _converted(path, version_of(path))
    if others:
        warn_once(f"{path}: reading the sheet '{read}', and not {others}. To read those, save each as a file")
    return converted


@functools.cache
def _converted(path: Path, _version: object) -> tuple[Path, list[str]]:
    """With the names of the sheets that hold anything."""
    import openpyxl

    converted = lasting_scratch() / "sheet.csv"
    try:
        with opened(path) as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of styles and extensions, which hold no data.
            with zipfile.ZipFile(file) as archive:
                check_expansion(path, sum(member.file_size for member in archive.infolist()))
            with (
                closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as values,
                closing(openpyxl.load_workbook(file, read_only=True)) as formulas,
                converted.open("w", encoding="utf-8", newline="") as text,
            ):
                sheets = sorted(formulas.worksheets, key=lambda sheet: sheet.sheet_state != "visible")
                names = [sheet.title for sheet in sheets if any(map(any, _rows(sheet)))] or [sheets[0].title]
                width = max(map(len, _rows(formulas[names[0]])), default=0)
                rows = _computed_rows(values[names[0]], formulas[names[0]], path)
                csv.writer(text).writerows(row + [""] * (width - len(row)) for row in rows)
    except UserError:
        raise
    except Exception as error:  # The zip, XML and Excel libraries each raise classes of their own.
        raise UserError(
            f"Cannot read {path} as an Excel workbook: {error}. Save it again, with no password, or as CSV."
        ) from None
    return converted, names


def _rows(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some programs state them wrongly, which would cut rows off.
    return ([_as_text(value) for value in row] for row in sheet.iter_rows(values_only=True))


def _as_text(value: Any) -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else unescape(str(value))


def _computed_rows(values: Any, formulas: Any, path: Path) -> Iterator[list[str]]:
    values.reset_dimensions()
    for number, (row, typed) in enumerate(zip(values.iter_rows(), _rows(formulas), strict=True), start=1):
        for cell, formula in zip(row, typed, strict=True):
            if cell.data_type == "e" or (cell.value is None and formula and cell.data_type == "n"):
                raise UserError(
                    f"{path}, row {number}: {formula[:40]} has no value. Correct it in a spreadsheet, and save that."
                )
        yield [_as_text(cell.value) for cell in row]
