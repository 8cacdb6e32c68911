"""Texts with a label each, in a table or JSON lines, and those rows written back with other labels."""

import csv
import functools
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from parelm.core.errors import UserError
from parelm.data.annotation import Example
from parelm.data.decoding import content_suffix, read_lines
from parelm.data.fields import LABELS, SHORT_TEXTS, checked_text, choose_field
from parelm.data.reading import Reading
from parelm.data.rows import Row, holds_rows, read_rows
from parelm.data.sentences import Item
from parelm.data.tables import TABLE_SUFFIXES, open_table


def read_class_items(path: Path, reading: Reading, labelled: bool) -> Iterator[Item]:
    """Unless `labelled`, the rows need no label, and a plain file may have a text on each line."""
    names = [
        *([reading.text_field] if reading.text_field else SHORT_TEXTS),
        *([reading.label_field] if reading.label_field else LABELS),
    ]
    if reading.reader is not None:
        rows = _from_reader(path, reading)
    elif holds_rows(path):
        rows = read_rows(path, names)
    elif labelled:
        raise UserError(
            f"{path} is plain text. Give a CSV, TSV or JSONL file with a text and a label in each row."
        )
    else:
        yield from _from_lines(path)
        return
    delimiter = open_table(path, names).delimiter if content_suffix(path) in TABLE_SUFFIXES else None
    for number, (place, content) in enumerate(rows):
        if not isinstance(content, dict):
            raise UserError(f'{place} is no object. Give each as {{"text": ..., "label": ...}}.')
        text_field, label_field = _fields_of(Row(place, content), reading, labelled)
        if not (text := checked_text(content[text_field], place, "--text-field").strip()):
            raise UserError(f"{place} has no text. Complete the row, or remove it.")
        example = Example(place, [text], [_label(content[label_field], place)] if labelled else ())
        yield Item(
            place, [example], functools.partial(_written, content, label_field, delimiter, number == 0)
        )


def _from_reader(path: Path, reading: Reading) -> Iterator[Row]:
    assert reading.reader is not None
    for number, found in enumerate(reading.reader.read(path), start=1):
        parts = [found] if isinstance(found, str) else found
        yield Row(f"{path}, record {number}", dict(zip(("text", "label"), parts, strict=False)))


def _from_lines(path: Path) -> Iterator[Item]:
    for number, line in enumerate(read_lines(path), start=1):
        if line.strip():
            example = Example(f"{path}, line {number}", [line.strip()])
            yield Item(example.place, [example], lambda found: f"{found[0].words[0]}\t{found[0].labels[0]}\n")


def _fields_of(row: Row, reading: Reading, labelled: bool) -> tuple[str, str]:
    """Of two fields, one that is known makes the other known."""
    fields = list(row.content)
    text = choose_field(fields, reading.text_field, SHORT_TEXTS, row.place)
    is_new = not labelled and (reading.label_field or "").lower() not in ("", *map(str.lower, fields))
    label = reading.label_field if is_new else choose_field(fields, reading.label_field, LABELS, row.place)
    others = [field for field in fields if field not in (text, label)]
    if len(others) == 1 and labelled and (text or label):
        text, label = text or others[0], label or others[0]
    if text is None or (label is None and labelled):
        raise UserError(
            f"{row.place}: cannot tell which of the fields {fields[:12]} hold the text and the label. Give the "
            "file a header, or name them with --text-field and --label-field."
        )
    return text, label or "label"


def _label(value: Any, place: str) -> str:
    if not isinstance(value, str | int | float) or not str(value).strip():
        raise UserError(
            f"{place} has the label {json.dumps(value, default=str)[:40]}. Give it one name or number."
        )
    return value.strip() if isinstance(value, str) else json.dumps(value)


def _written(
    content: dict[str, Any], label_field: str, delimiter: str | None, first: bool, found: Sequence[Example]
) -> str:
    row = content | {label_field: found[0].labels[0]}
    if delimiter is None:
        return json.dumps(row, ensure_ascii=False, default=str) + "\n"
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([*([row] * first), row.values()])
    return text.getvalue()
