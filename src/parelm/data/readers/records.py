"""Reads data that comes as separate examples: lines, pairs, and shards that already hold ids."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from parelm.core.errors import UserError, warn_once
from parelm.data.chat.reading import read_conversations
from parelm.data.labeled.layout import Item
from parelm.data.readers.decoding import as_lines, content_suffix
from parelm.data.readers.documents import read_documents
from parelm.data.readers.fields import (
    CHATS,
    SOURCES,
    TARGETS,
    TEXTS,
    chat_lines,
    checked_text,
    choose_field,
    turns_in,
    value_of,
)
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.rows import KEYED_SUFFIXES, Row, named_by_header, read_rows
from parelm.data.readers.tables import Table, open_table
from parelm.data.task_spec import is_labeled, layout_for, reads_rows

_ROWS_COMPARED = 200


class Record(NamedTuple):
    """Both parts are text, or both are lists of ids. Or the source is a list of examples, dialogues or chats."""

    place: str
    source: Any
    target: Any = None


_REMEMBERED = ContextVar[dict[tuple[Path, str], list[Record]] | None]("records", default=None)


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and set(map(type, value)) == {int}


def holds_ids(path: Path, options: ReadOptions) -> bool:
    """By its first record. One that has text too is read as text, unless `source_field` names the ids."""
    if options.reader or options.text_field or is_labeled(options.layout) or options.layout == "chats":
        return False
    if content_suffix(path) not in KEYED_SUFFIXES:
        return False
    first = next(read_rows(path, options), None)
    if first is None or not isinstance(first.content, dict):
        return False
    content = _flattened(first)
    fields = list(content)
    if options.source_field is None and choose_field(fields, None, TEXTS, first.place):
        return False
    field = choose_field(fields, options.source_field, SOURCES, first.place)
    return field is not None and _is_ids(content[field])


def read_items(path: Path, options: ReadOptions, labelled: bool | None) -> Iterator[Item]:
    return layout_for(options.layout).read(path, options, labelled)


@contextmanager
def remembering_records() -> Iterator[None]:
    """Meanwhile a file of examples or chats is parsed once, where a plan and its run would read it ten times."""
    token = _REMEMBERED.set({})
    try:
        yield
    finally:
        _REMEMBERED.reset(token)


def read_records(path: Path, options: ReadOptions) -> Iterator[Record]:
    if (remembered := _REMEMBERED.get()) is None or not (
        is_labeled(options.layout) or options.layout == "chats"
    ):
        return _records(path, options)
    if (key := (path, options.model_dump_json())) not in remembered:
        remembered[key] = list(_records(path, options))
    return iter(remembered[key])


def _records(path: Path, options: ReadOptions) -> Iterator[Record]:
    if is_labeled(options.layout):
        if options.reader is not None and not (reads_rows(options.layout) or options.labeled_by):
            raise UserError(f"A reader of your own gives texts or pairs, and not {options.layout}. Drop it.")
        items = read_items(path, options, options.wants_labels)
        return (Record(item.place, item.examples) for item in items if item.examples)
    if options.layout == "chats":
        return (Record(chat.place, [chat]) for chat in read_conversations(path, options))
    if holds_ids(path, options):
        return _id_records(path, options)
    if options.layout == "pairs":
        return _pairs(path, options)
    return map(_halved, _lines(path, options)) if options.layout == "halves" else _lines(path, options)


def _flattened(row: Row) -> dict[str, Any]:
    """A pair may also lie one level down, as in {"translation": {"en": ..., "de": ...}}."""
    content = row.content if isinstance(row.content, dict) else {}
    for inner in [value for value in content.values() if isinstance(value, dict)]:
        content = inner | content
    return content


def _fields_of(row: Row, options: ReadOptions, needs_target: bool) -> tuple[Any, Any]:
    content = _flattened(row)
    source = choose_field(list(content), options.source_field, SOURCES, row.place, "data.source_field")
    target = choose_field(list(content), options.target_field, TARGETS, row.place, "data.target_field")
    if (
        source is None
        and options.target_field is None
        and isinstance(chat := value_of(content, CHATS), list)
        and chat
    ):
        return "\n".join(chat_lines(chat[:-1], row.place)), turns_in(chat, row.place)[-1][1]
    if source is None or (needs_target and target is None):
        raise UserError(
            f"{row.place}: cannot tell which of the fields {list(content)[:12]} hold the source and the "
            "target. Name them with data.source_field and data.target_field."
        )
    return content[source], None if target is None else content[target]


def _id_records(path: Path, options: ReadOptions) -> Iterator[Record]:
    for row in read_rows(path, options):
        source, target = _fields_of(row, options, options.is_paired)
        if not _is_ids(source) or not (target is None or _is_ids(target)):
            raise UserError(f"{row.place} does not hold lists of token ids, as the first does. Correct it.")
        yield Record(row.place, source, target)


def _lines(path: Path, options: ReadOptions) -> Iterator[Record]:
    documents = read_documents(path, options)
    lines = (line for blocks in documents for line in as_lines(blocks, path))
    for number, line in enumerate(lines, start=1):
        if line.strip():
            yield Record(f"{path}, line {number}", line.strip())


def _halved(line: Record) -> Record:
    words = line.source.split()
    return Record(line.place, " ".join(words[: len(words) // 2]), " ".join(words[len(words) // 2 :]))


def _pairs(path: Path, options: ReadOptions) -> Iterator[Record]:
    if options.reader is not None:
        for number, pair in enumerate(options.reader.read(path), start=1):
            if isinstance(pair, str) or [type(side) for side in pair] != [str, str]:
                raise UserError(f"{options.reader.kind} gave {pair!r:.60} for {path}, and not two strings.")
            yield Record(f"{path}, pair {number}", *pair)
        return
    for row in (
        read_rows(path, options) if content_suffix(path) in KEYED_SUFFIXES else _columns(path, options)
    ):
        source, target = _fields_of(row, options, needs_target=True)
        source = checked_text(source, row.place, "data.source_field").strip()
        target = checked_text(target, row.place, "data.target_field").strip()
        if not (source and target):
            raise UserError(
                f"{row.place} has no {'target' if source else 'source'}. Complete the pair, or remove it if it "
                "is a title or a note."
            )
        yield Record(row.place, source, target)


def _remark_on_header(table: Table) -> None:
    """Two bare words above sentences, such as `English` and `German`."""
    (place, first), *others = itertools.islice(table.rows(), _ROWS_COMPARED)
    phrases = sum(not "".join(cells).isalpha() for _, cells in others)
    if "".join(first).isalpha() and phrases > 0.9 * len(others):
        warn_once(
            f"{place} is read as a pair. If it is a header, set data.source_field={first[0]} and "
            f"data.target_field={first[1]}"
        )


def _columns(path: Path, options: ReadOptions) -> Iterator[Row]:
    """A row with the fields' names is the header. Without one, the columns are named 1, 2 and so on."""
    named = [field for field in (options.source_field, options.target_field) if field]
    names = [field for field in named if not field.isdecimal()] or ([] if named else [*SOURCES, *TARGETS])
    table = open_table(path, options, names, tabs_first=True)
    for place, header in itertools.islice(table.rows(), 1 if table.is_named or (named and names) else 0):
        if named or all(choose_field(header, None, candidates, place) for candidates in (SOURCES, TARGETS)):
            yield from named_by_header(table, names)
            return
    table = open_table(path, options, (), tabs_first=True)
    for place, first in itertools.islice(table.rows(), 1):
        rows = table.rows()
        if named:
            yield from (
                Row(place, {str(at): cell for at, cell in enumerate(cells, 1)}) for place, cells in rows
            )
        elif len(first) >= 2 and (len(first) == 2 or not any(any(cells[2:]) for _, cells in table.rows())):
            _remark_on_header(table)
            yield from (Row(place, {"source": cells[0], "target": cells[1]}) for place, cells in rows)
        else:
            raise UserError(
                f"{place} has {len(first)} column(s), and a pair is a source, a tab and a target. Choose two "
                "by name or number with data.source_field and data.target_field, or set data.layout=halves."
            )
