"""The one way in for files of records: JSON, tables, Parquet, Arrow and TFRecord."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from parelm.core.errors import warn_once
from parelm.data.readers.columnar import COLUMNAR_SUFFIXES, read_columnar
from parelm.data.readers.decoding import content_suffix
from parelm.data.readers.fields import plain
from parelm.data.readers.json_rows import read_json_records
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.tables import TABLE_SUFFIXES, Table, open_table
from parelm.data.readers.tfrecord import read_tfrecord
from parelm.data.readers.workbooks import WORKBOOK_SUFFIXES

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jl")
KEYED_SUFFIXES = (*JSON_LINES_SUFFIXES, ".json", ".tfrecord", *COLUMNAR_SUFFIXES)
# Those that are looked for in a folder.
ROW_SUFFIXES = (*JSON_LINES_SUFFIXES, *COLUMNAR_SUFFIXES, *TABLE_SUFFIXES)
# Beside other data these may be its source or its cache, so there they are looked into first.
ORIGINAL_SUFFIXES = (*WORKBOOK_SUFFIXES, ".arrow", ".feather")
PLAIN_ROW_SUFFIXES = tuple(suffix for suffix in ROW_SUFFIXES if suffix not in ORIGINAL_SUFFIXES)


class Row(NamedTuple):
    place: str  # For messages.
    content: Any  # Its fields by name. A JSON record may be any other value.


def holds_rows(path: Path) -> bool:
    return content_suffix(path) in (*KEYED_SUFFIXES, *TABLE_SUFFIXES)


def read_rows(path: Path, options: ReadOptions | None = None, names: Collection[str] = ()) -> Iterator[Row]:
    """`names` are the fields that may be wanted, by which a table's header is known."""
    suffix, options = content_suffix(path), options or ReadOptions()
    if suffix in TABLE_SUFFIXES:
        return named_by_header(open_table(path, options, names), names)
    if suffix in COLUMNAR_SUFFIXES:
        rows = read_columnar(path)
    elif suffix == ".tfrecord":
        rows = read_tfrecord(path)
    else:
        rows = read_json_records(path, options.encoding)
    keeps_headers = options.lenient
    return (Row(*row) for row in rows if keeps_headers or not _is_header(row[1], path))


def _is_header(content: Any, path: Path) -> bool:
    """One that became a record when joined tables were converted."""
    if not isinstance(content, dict) or len(content) < 2:
        return False
    if is_header := all(
        isinstance(value, str) and plain(value) == plain(key) for key, value in content.items()
    ):
        _remark_on_repeated_header(path)
    return is_header


def _remark_on_repeated_header(path: Path) -> None:
    warn_once(f"{path} repeats its header, as joined files do. Those rows are not read as examples")


def named_by_header(table: Table, names: Collection[str]) -> Iterator[Row]:
    return itertools.chain.from_iterable(_named_rows(part, names) for part in (table, *table.others))


def _named_rows(table: Table, names: Collection[str]) -> Iterator[Row]:
    """Excel writes commas up to its last formatted column, so those after the last name count only where filled."""
    rows = table.rows()
    for place, header in itertools.islice(rows, 1):
        width = 1 + max(at for at, name in enumerate(header) if name.strip())
        header = header[:width]
        counts = Counter(map(plain, header))
        for name in (name for name in map(plain, names) if counts[name] > 1):
            warn_once(
                f"{place} has two columns named '{name}', and the first is read. To read the other, rename it"
            )
        keys = first_keys = _keys(header)
        for where, cells in rows:
            cells, rest = cells[:width], cells[width:]
            # The file that was joined on may have had its columns in another order.
            if (
                plain(cells[0]) in counts
                and Counter(map(plain, cells)) == counts
                and not table.options.lenient
            ):
                _remark_on_repeated_header(table.path)
                spelled = {plain(name): name for name in header}
                keys = _keys([spelled[plain(cell)] for cell in cells]) if len(counts) == len(header) else keys
            else:
                content = dict(zip(keys, cells, strict=True))
                unnamed = enumerate(rest if any(rest) else (), start=width + 1)
                further = {f"column {number}": cell for number, cell in unnamed if cell}
                yield Row(where, {key: content[key] for key in first_keys} | further)


def _keys(header: list[str]) -> list[str]:
    """Spaces make a name that repeats a key of its own, so that no column is lost."""
    keys, seen = [], Counter[str]()
    for name in header:
        keys.append(name + " " * seen[name])
        seen[name] += 1
    return keys
