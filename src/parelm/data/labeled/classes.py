"""Texts with a label each, in a table or JSON lines, and those rows written back with other labels."""

import csv
import functools
import io
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from parelm.core.errors import UserError, warn_once
from parelm.data.labeled.annotation import Example
from parelm.data.labeled.sentences import Item
from parelm.data.readers.decoding import content_suffix, read_lines
from parelm.data.readers.fields import IDS, LABELS, SHORT_TEXTS, checked_text, choose_field, plain
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.rows import Row, holds_rows, named_by_header, read_rows
from parelm.data.readers.tables import TABLE_SUFFIXES, open_table


def read_class_items(path: Path, options: ReadOptions, labelled: bool) -> Iterator[Item]:
    """Unless `labelled`, the rows need no label, and a plain file may have a text on each line."""
    names, table = _names(options), None
    if options.reader is not None:
        rows = _from_reader(path, options)
    elif content_suffix(path) in TABLE_SUFFIXES:
        rows = named_by_header(table := open_table(path, names), names)
    elif holds_rows(path):
        rows = read_rows(path)
    elif labelled:
        raise UserError(
            f"{path} is plain text. Give a CSV, TSV or JSONL file with a text and a label in each row."
        )
    else:
        yield from _from_lines(path)
        return
    delimiter = None if table is None else table.delimiter
    for number, (place, content) in enumerate(rows):
        if not isinstance(content, dict):
            raise UserError(f'{place} is no object. Give each as {{"text": ..., "label": ...}}.')
        text_field, label_field = _fields_of(Row(place, content), options, labelled)
        if not (text := checked_text(content[text_field], place, "--text-field").strip()) and labelled:
            raise UserError(f"{place} has no text. Complete the row, or remove it.")
        example = Example(place, [text], [_label(content[label_field], place)] if labelled else ())
        if number == 0:  # Each later row must have the same fields.
            options = options.model_copy(update={"text_field": text_field, "label_field": label_field})
            columns = list(map(str.rstrip, content))
            if label_field not in content:
                columns.append(label_field)
            header = "" if delimiter is None else _table_row(columns, delimiter)
        yield Item(
            place,
            [example] if text else [],
            functools.partial(_written, content, label_field, delimiter),
            header,
        )


def _names(options: ReadOptions) -> list[str]:
    texts = [options.text_field] if options.text_field else SHORT_TEXTS
    return [*texts, *([options.label_field] if options.label_field else LABELS)]


def fields_in(path: Path, options: ReadOptions) -> dict[str, str]:
    """Those that a labelled file is read by."""
    row = (
        next(read_rows(path, _names(options)), None) if options.reader is None and holds_rows(path) else None
    )
    return (
        {}
        if row is None
        else dict(zip(("text_field", "label_field"), _fields_of(row, options, True), strict=True))
    )


def as_trained(
    options: ReadOptions, path: Path, trained: dict[str, str], labelled: bool = True
) -> ReadOptions:
    """Unless others are named, the fields that a model was trained on, where the file has them or will."""
    if not trained or options.reader is not None or not holds_rows(path):
        return options
    row = next(read_rows(path, [*_names(options), *trained.values()]), None)
    present = set(map(plain, row.content)) if row is not None and isinstance(row.content, dict) else set()
    found = {
        key: name
        for key, name in trained.items()
        if plain(name) in present or (key == "label_field" and not labelled)
    }
    return options.model_copy(update={key: getattr(options, key) or name for key, name in found.items()})


def _from_reader(path: Path, options: ReadOptions) -> Iterator[Row]:
    assert options.reader is not None
    for number, found in enumerate(options.reader.read(path), start=1):
        parts = [found] if isinstance(found, str) else found
        yield Row(f"{path}, record {number}", dict(zip(("text", "label"), parts, strict=False)))


def _from_lines(path: Path) -> Iterator[Item]:
    for number, line in enumerate(read_lines(path), start=1):
        example = Example(f"{path}, line {number}", [line.strip()])
        if not line.strip():
            yield Item(example.place, [], lambda _: "\n")
        else:
            yield Item(example.place, [example], lambda found: f"{found[0].words[0]}\t{found[0].labels[0]}\n")


def _fields_of(row: Row, options: ReadOptions, labelled: bool) -> tuple[str, str]:
    """Of two fields, one that is known makes the other known."""
    fields = list(row.content)
    text = choose_field(fields, options.text_field, SHORT_TEXTS, row.place)
    is_new = not labelled and plain(options.label_field or "") not in ("", *map(plain, fields))
    label = options.label_field if is_new else choose_field(fields, options.label_field, LABELS, row.place)
    others = [field for field in fields if field not in (text, label)]
    if len(others) == 1 and labelled and (text is None) != (label is None) and plain(others[0]) not in IDS:
        text, label = text or others[0], label or others[0]
        warn_once(f"{row.place}: taking the field '{text}' for the text, and '{label}' for the label")
    if text is None or (label is None and labelled):
        raise UserError(
            f"{row.place}: cannot tell which of the fields {fields[:12]} hold the text and the label. Give the "
            "file a header, or name them with --text-field and --label-field."
        )
    return text, label or "label"


def _label(value: Any, place: str) -> str:
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    is_missing = isinstance(value, float) and not math.isfinite(value)
    if not isinstance(value, str | int | float) or not str(value).strip() or is_missing:
        raise UserError(
            f"{place} has the label {json.dumps(value, default=str)[:40]}. Give it one name or number."
        )
    return value.strip() if isinstance(value, str) else json.dumps(value)


def _table_row(cells: Iterable[Any], delimiter: str) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerow(cells)
    return text.getvalue()


def _written(
    content: dict[str, Any], label_field: str, delimiter: str | None, found: Sequence[Example]
) -> str:
    """A row with no text gets no label. One that was a number stays so."""
    label: Any = found[0].labels[0] if found else ""
    is_number = isinstance(content.get(label_field), int | float) and re.fullmatch(
        r"-?\d+(\.\d+)?|true|false", label
    )
    row = content | {label_field: json.loads(label) if is_number else label}
    return (
        json.dumps(row, ensure_ascii=False, default=str) + "\n"
        if delimiter is None
        else _table_row(row.values(), delimiter)
    )
