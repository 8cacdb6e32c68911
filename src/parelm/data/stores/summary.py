"""One line on what a split's files were found to hold."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from parelm.data.chat.reading import unread_fields
from parelm.data.labeled.row_fields import fields_read
from parelm.data.readers.columnar import COLUMNAR_SUFFIXES
from parelm.data.readers.decoding import content_suffix, encoding_of
from parelm.data.readers.fields import CHATS, SOURCES, TARGETS, TEXTS, choose_field
from parelm.data.readers.rows import KEYED_SUFFIXES, holds_rows, read_rows
from parelm.data.readers.workbooks import WORKBOOK_SUFFIXES
from parelm.data.sources.splits import Split
from parelm.data.stores.examples import ExampleStore, Store
from parelm.data.task_spec import reads_rows

_SHOWN, _FIELDS_SHOWN = 6, 20
_FILES_LOOKED_AT, _ROWS_LOOKED_AT = 100, 1000  # For fields, of which JSON may have others in any record.
_BINARY_SUFFIXES = (*COLUMNAR_SUFFIXES, *WORKBOOK_SUFFIXES, ".tfrecord")


def describe(split: Split, store: Store) -> str:
    count, noun = (
        (store.count, "example") if isinstance(store, ExampleStore) else (store.documents, "document")
    )
    parts = [f"{_counted(len(split.files), 'file')} ({_some([file.name for file in split.files])})"]
    parts += [f"{_some(names)} in {encoding}" for encoding, names in _other_encodings(split).items()]
    parts += [f"{_counted(count, noun)} to train on"] if count is not None else []
    parts += [
        f"{role} {_some(list(map(repr, names)), _FIELDS_SHOWN)}" for role, names in _fields(split).items()
    ]
    if isinstance(store, ExampleStore) and store.labels:
        parts.append(f"{_counted(len(store.labels), 'label')} ({_some(store.labels)})")
    return f"Read {'; '.join(parts)}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _some(names: list[str], most: int = _SHOWN) -> str:
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")


def _other_encodings(split: Split) -> dict[str, list[str]]:
    """The names of the files that are in each encoding but UTF-8."""
    if split.options.reader is not None:
        return {}
    found: dict[str, list[str]] = {}
    texts = (file for file in split.files if content_suffix(file) not in _BINARY_SUFFIXES)
    for file in texts:
        if not (encoding := encoding_of(file, split.options.encoding)).startswith("utf-8"):
            found.setdefault(encoding, []).append(file.name)
    return found


def _fields(split: Split) -> dict[str, list[str]]:
    """By their roles, and then those that are `unused`."""
    if split.options.reader is not None:
        return {}
    files = (file for file in split.files if holds_rows(file) and file.stat().st_size)
    roles: dict[str, dict[str, None]] = {}
    for path in itertools.islice(files, _FILES_LOOKED_AT):
        for role, name in _fields_in(path, split):
            roles.setdefault(role, {})[name] = None
    return {role: list(roles[role]) for role in sorted(roles, key="unused".__eq__)}


def _fields_in(path: Path, split: Split) -> Iterator[tuple[str, str]]:
    options = split.options
    if reads_rows(options.layout):
        yield from fields_read(path, options, _ROWS_LOOKED_AT)
        return
    if options.layout == "chats":
        yield from (("unused", name) for name in unread_fields(path, options))
        return
    roles: dict[str, tuple[str, ...]] = {"text": (*TEXTS, *CHATS)}
    if options.layout == "pairs" and content_suffix(path) not in KEYED_SUFFIXES:
        return  # Such a table need have no header.
    if options.layout == "pairs" or split.holds_ids:
        roles = {"source": SOURCES, "target": TARGETS}
    elif options.layout not in (None, "text", "lines", "halves"):
        return
    wanted = {role: _candidates(getattr(options, f"{role}_field"), usual) for role, usual in roles.items()}
    rows = itertools.islice(read_rows(path, options, [*itertools.chain(*wanted.values())]), _ROWS_LOOKED_AT)
    for names in dict.fromkeys(tuple(row.content) for row in rows if isinstance(row.content, dict)):
        found = {choose_field(names, None, candidates, ""): role for role, candidates in wanted.items()}
        if None not in found:  # Or else they lie a level down.
            yield from ((role, str(name)) for name, role in found.items())
            yield from (("unused", name) for name in names if name not in found)


def _candidates(named: str | None, usual: tuple[str, ...]) -> tuple[str, ...]:
    return usual if named is None else (named.strip().lower(),)
