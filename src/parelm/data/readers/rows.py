"""The one way in for files of records: JSON, tables, Parquet and TFRecord."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from parelm.core.errors import UserError, warn_once
from parelm.data.readers.decoding import content_suffix, opened
from parelm.data.readers.fields import plain
from parelm.data.readers.json_rows import read_json_records
from parelm.data.readers.limits import check_expansion
from parelm.data.readers.tables import TABLE_SUFFIXES, Table, open_table
from parelm.data.readers.tfrecord import read_tfrecord

KEYED_SUFFIXES = (".jsonl", ".ndjson", ".parquet", ".json", ".tfrecord")
ROW_SUFFIXES = (".jsonl", ".ndjson", ".parquet", *TABLE_SUFFIXES)  # Those that are looked for in a folder.
_PARQUET_ROWS_AT_ONCE = 64


class Row(NamedTuple):
    place: str  # For messages.
    content: Any  # Its fields by name. A JSON record may be any other value.


def holds_rows(path: Path) -> bool:
    return content_suffix(path) in (*KEYED_SUFFIXES, *TABLE_SUFFIXES)


def read_rows(path: Path, names: Collection[str] = ()) -> Iterator[Row]:
    """`names` are the fields that may be wanted, by which a table's header is known."""
    suffix = content_suffix(path)
    if suffix == ".parquet":
        return _parquet_rows(path)
    if suffix in TABLE_SUFFIXES:
        return named_by_header(open_table(path, names), names)
    return itertools.starmap(Row, read_tfrecord(path) if suffix == ".tfrecord" else read_json_records(path))


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    from pyarrow import parquet

    try:
        with opened(path) as file:
            table = parquet.ParquetFile(file, page_checksum_verification=True)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            check_expansion(path, sum(group.total_byte_size for group in groups))
            numbers, size = itertools.count(1), 0
            for batch in table.iter_batches(_PARQUET_ROWS_AT_ONCE):
                check_expansion(path, size := size + batch.nbytes)  # A dictionary can stand for far more.
                yield from (Row(f"{path}, row {next(numbers)}", content) for content in batch.to_pylist())
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {path} as Parquet: {error}. Copy or write the file again.") from None


def named_by_header(table: Table, names: Collection[str]) -> Iterator[Row]:
    rows = table.rows()
    for place, header in itertools.islice(rows, 1):
        counts = Counter(map(plain, header))
        for name in (name for name in map(plain, names) if counts[name] > 1):
            warn_once(
                f"{place} has two columns named '{name}', and the first is read. To read the other, rename it"
            )
        # Spaces make any other name that repeats a key of its own, so that no column is lost.
        keys = [name + " " * header[:index].count(name) for index, name in enumerate(header)]
        yield from (Row(where, dict(zip(keys, cells, strict=True))) for where, cells in rows)
