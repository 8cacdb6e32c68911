"""Reads Parquet and Arrow files, and finds those of a folder that `datasets` saved."""

import itertools
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from parelm.core.errors import UserError
from parelm.core.files import read_json
from parelm.data.readers.decoding import content_suffix, opened
from parelm.data.readers.limits import LONGEST_RECORD, check_expansion, check_record

COLUMNAR_SUFFIXES = (".parquet", ".arrow", ".feather")
_ROWS_AT_ONCE = 64
_BESIDE_A_DATASET = ("state.json", "dataset_info.json")


def read_columnar(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    import pyarrow

    kind = "Parquet" if content_suffix(path) == ".parquet" else "Arrow"
    try:
        with opened(path) as file:
            batches, features = (_parquet_batches if kind == "Parquet" else _arrow_batches)(file, path)
            numbers, size = itertools.count(1), 0
            for batch in batches:
                check_expansion(path, size := size + batch.nbytes)  # A dictionary can stand for far more.
                is_large = batch.nbytes > LONGEST_RECORD // _ROWS_AT_ONCE
                parts = (batch.slice(at, 1) for at in range(len(batch))) if is_large else [batch]
                for row in (row for part in parts for row in part.to_pylist()):
                    place = f"{path}, row {next(numbers)}"
                    if batch.nbytes > LONGEST_RECORD:
                        check_record(place, _length_of(row))
                    yield (
                        place,
                        {key: _with_label_names(value, features.get(key)) for key, value in row.items()},
                    )
    except (pyarrow.ArrowException, ValueError, OverflowError, IndexError, MemoryError) as error:
        raise UserError(f"Cannot read {path} as {kind}: {error}. Copy or write the file again.") from None


def _length_of(value: Any) -> int:
    """In characters, bytes and numbers. Arrow's own count includes the buffers that a row shares with others."""
    if isinstance(value, dict | list | tuple):
        return sum(map(_length_of, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 1


def _parquet_batches(file: Any, path: Path) -> tuple[Iterable[Any], dict[str, Any]]:
    """Its classes stay numbers, as the models that were trained on such files know them."""
    from pyarrow import parquet

    table = parquet.ParquetFile(file, page_checksum_verification=True)
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    check_expansion(path, sum(group.total_byte_size for group in groups))
    return table.iter_batches(_ROWS_AT_ONCE), {}


def _arrow_batches(file: Any, path: Path) -> tuple[Iterable[Any], dict[str, Any]]:
    """With the features that `datasets` describes in it."""
    from pyarrow import ipc

    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    reader = ipc.open_stream(file) if is_stream else ipc.open_file(file)
    features = {}
    with suppress(KeyError, TypeError, ValueError):
        features = dict(json.loads(reader.schema.metadata[b"huggingface"])["info"]["features"])

    def batches() -> Iterator[Any]:
        for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
            batch.validate(full=True)  # Nothing else stops a damaged offset from crashing the process.
            yield from (batch.slice(start, _ROWS_AT_ONCE) for start in range(0, len(batch), _ROWS_AT_ONCE))

    return batches(), features


def _with_label_names(value: Any, feature: Any) -> Any:
    """`datasets` holds classes by number, with -1 for none."""
    if not isinstance(feature, dict):
        return value
    if isinstance(value, list):
        return [_with_label_names(part, feature.get("feature")) for part in value]
    if isinstance(value, int) and isinstance(names := feature.get("names"), list):
        return None if value < 0 else names[value]
    return value


def without_dataset_paperwork(files: list[Path]) -> list[Path]:
    """Of a folder from `save_to_disk`, only the files that it lists. Others there are descriptions and caches."""
    unwanted = {file for file in files if file.name == "dataset_dict.json"}
    for folder in {file.parent for file in files if file.name == "dataset_info.json"}:
        if not (folder / "state.json").is_file():
            continue
        try:
            listed = {folder / entry["filename"] for entry in read_json(folder / "state.json")["_data_files"]}
        except (KeyError, TypeError):
            continue
        if missing := [file for file in sorted(listed) if not file.is_file()]:
            raise UserError(f"{missing[0]} is missing from the saved data set. Copy or save that again.")
        unwanted |= {folder / name for name in _BESIDE_A_DATASET} | set(folder.glob("*.arrow")) - listed
    return [file for file in files if file not in unwanted]
