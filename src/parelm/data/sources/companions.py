"""Workbooks, Arrow files and JSON beside other data may be more data, or only its source, cache or description."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from parelm.core.errors import UserError
from parelm.data.readers.decoding import content_name, content_suffix
from parelm.data.readers.fields import CHATS, SHORT_TEXTS, plain
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.rows import ORIGINAL_SUFFIXES, holds_rows, read_rows
from parelm.data.readers.workbooks import WORKBOOK_SUFFIXES

_UNREADABLE_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers")
_USUAL_FIELDS = (*SHORT_TEXTS, *CHATS, "prompt", "instruction")


def further_data(found: Sequence[Path], others: Sequence[Path], options: ReadOptions) -> list[Path]:
    """Those of `others` that hold data like that of `found`, and are no copy of one."""
    row_files = [file for file in found if holds_rows(file)]
    namesakes = {_without_suffix(file): file for file in row_files}
    further, fields = [], None
    for file in others:
        suffix, namesake = content_suffix(file), namesakes.get(_without_suffix(file))
        if suffix in _UNREADABLE_WORKBOOKS and row_files and namesake is None:
            raise UserError(
                f"{file} is a kind of workbook that is not read. Save it as .xlsx, or move it away."
            )
        if suffix not in (*ORIGINAL_SUFFIXES, ".json"):
            continue
        if fields is None:
            fields = _fields_in(row_files[0], options) if row_files else set()
        own = _fields_in(file, options)
        is_data = (fields and fields <= own) or not own.isdisjoint(map(plain, _wanted(options)))
        if (is_data or (row_files and suffix in WORKBOOK_SUFFIXES)) and not _is_copy(file, namesake, options):
            further.append(file)
    return further


def _without_suffix(file: Path) -> Path:
    return file.parent / Path(content_name(file)).stem


def _wanted(options: ReadOptions) -> list[str]:
    return [*_USUAL_FIELDS, *filter(None, (options.text_field, options.source_field))]


def _records(file: Path, options: ReadOptions) -> Iterator[Any]:
    """As any format would hold them."""
    for _, content in read_rows(file, options, _wanted(options)):
        if isinstance(content, dict):
            content = {
                plain(name): "" if value is None else plain(str(value)) for name, value in content.items()
            }
        yield content


def _fields_in(file: Path, options: ReadOptions) -> set[str]:
    try:
        first = next(_records(file, options), None)
    except UserError:
        if content_suffix(file) != ".json":  # One object over several lines, which is no file of records.
            raise
        return set()
    return set(first) if isinstance(first, dict) else set()


def _is_copy(file: Path, namesake: Path | None, options: ReadOptions) -> bool:
    return namesake is not None and all(
        ours == theirs
        for ours, theirs in itertools.zip_longest(_records(file, options), _records(namesake, options))
    )
