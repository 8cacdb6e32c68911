"""Reads files of records: JSON lines, tables, Parquet and TFRecord."""

import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from parelm.core.errors import UserError, suggest
from parelm.data.decoding import content_suffix, opened, read_lines
from parelm.data.tfrecord import read_tfrecord

TABLE_SUFFIXES = (".csv", ".tsv")
ROW_SUFFIXES = (".jsonl", ".ndjson", ".parquet", *TABLE_SUFFIXES)
SHARD_SUFFIXES = (".json", ".tfrecord")  # MEAD's.
_LONGEST_FIELD = (1 << 31) - 1
_PARQUET_ROWS_AT_ONCE = 256


class Row(NamedTuple):
    place: str  # For messages.
    content: Any  # Its fields by name. A JSON line may be any other value.


def read_rows(path: Path) -> Iterator[Row]:
    suffix = content_suffix(path)
    if suffix == ".tfrecord":
        return itertools.starmap(Row, read_tfrecord(path))
    if suffix == ".parquet":
        return _parquet_rows(path)
    return _named_by_header(path) if suffix in TABLE_SUFFIXES else _json_rows(path)


def choose_field(fields: Sequence[str], wanted: str | None, usual: Sequence[str], place: str) -> str | None:
    """The field that is asked for, which must be there, or else the first of the usual ones that is."""
    by_plain_name = {field.strip().lower(): field for field in fields}
    if wanted is None:
        return next((by_plain_name[name] for name in usual if name in by_plain_name), None)
    if wanted in fields:
        return wanted
    if wanted.lower() not in by_plain_name:
        raise UserError(f"{place} has no field '{wanted}'. {suggest(wanted, fields)}")
    return by_plain_name[wanted.lower()]


def checked_text(value: Any, place: str, option: str) -> str:
    if not isinstance(value, str):
        raise UserError(
            f"{place}: the text must be a string, not {json.dumps(value, default=str)[:40]}. "
            f"Correct the record, or name another field with {option}."
        )
    if re.search("[\ud800-\udfff]", value):
        raise UserError(f"{place} escapes half of a surrogate pair. Correct or remove the record.")
    return value


def _json_rows(path: Path) -> Iterator[Row]:
    for number, line in enumerate(read_lines(path), start=1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            content = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise UserError(f"{place} is not JSON ({reason}). Put one whole object on each line.") from None
        yield Row(place, content)


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    from pyarrow import parquet

    try:
        with opened(path) as file:
            batches = parquet.ParquetFile(file, page_checksum_verification=True).iter_batches(
                _PARQUET_ROWS_AT_ONCE
            )
            rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            for number, content in enumerate(rows, start=1):
                yield Row(f"{path}, row {number}", content)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {path} as Parquet: {error}. Copy or write the file again.") from None


def _named_by_header(path: Path) -> Iterator[Row]:
    rows = table_cells(path)
    for _, header in itertools.islice(rows, 1):
        # Reversed, so that the first of two columns with one name counts.
        columns = list(reversed(list(enumerate(header))))
        for place, cells in rows:
            yield Row(place, dict.fromkeys(header) | {name: cells[index] for index, name in columns})


def _has_bare_quotes(path: Path) -> bool:
    """Many tab-separated files quote nothing. In one, each line is a row, and a quotation mark is only text."""
    widths, bare = set(), False
    for line in filter(str.strip, read_lines(path)):
        cells = line.rstrip("\n").split("\t")
        widths.add(len(cells))
        bare = bare or any(cell.startswith('"') and not re.fullmatch(r'("[^"]*")+', cell) for cell in cells)
    return bare and len(widths) == 1 and widths != {1}


def delimiter_of(path: Path) -> str:
    first = next(filter(str.strip, read_lines(path)), "")
    return max(",\t;" if content_suffix(path) == ".csv" else "\t,;", key=first.count)


def table_cells(path: Path, tabs_first: bool = False) -> Iterator[Row]:
    """Each row as a list, the header too. With `tabs_first`, a tab in the first line settles the delimiter."""
    csv.field_size_limit(_LONGEST_FIELD)
    first = next(filter(str.strip, read_lines(path)), None)
    if first is None:
        return
    delimiter = delimiter_of(path)
    if tabs_first and ("\t" in first or content_suffix(path) not in TABLE_SUFFIXES):
        delimiter = "\t"
    quoting: Any = csv.QUOTE_NONE if delimiter == "\t" and _has_bare_quotes(path) else csv.QUOTE_MINIMAL
    reader = csv.reader(read_lines(path), delimiter=delimiter, quoting=quoting, strict=True)
    width = None
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                width = width or len(cells)
                if len(cells) != width:
                    raise csv.Error(f"it has {len(cells)} fields and the first row has {width}")
                yield Row(f"{path}, line {reader.line_num}", cells)
    except csv.Error as error:
        raise UserError(
            f"{path}, line {reader.line_num}: {error}. Put fields that hold a {delimiter!r}, a quote or a "
            "line break in double quotes, and double the quotes inside them."
        ) from None
