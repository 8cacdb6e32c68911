"""One line on what a split's files were found to hold."""

from parelm.data.labeled.classes import fields_in
from parelm.data.readers.decoding import content_suffix
from parelm.data.readers.fields import CHATS, SOURCES, TARGETS, TEXTS, choose_field
from parelm.data.readers.rows import KEYED_SUFFIXES, holds_rows, read_rows
from parelm.data.sources.splits import Split
from parelm.data.stores.examples import ExampleStore, Store
from parelm.data.task_spec import reads_rows

_SHOWN = 6


def describe(split: Split, store: Store) -> str:
    count, noun = (
        (store.count, "example") if isinstance(store, ExampleStore) else (store.documents, "document")
    )
    parts = [f"{_counted(len(split.files), 'file')} ({_some([file.name for file in split.files])})"]
    parts += [f"{_counted(count, noun)} to train on"] if count is not None else []
    parts += [f"{key.removesuffix('_field')} '{name}'" for key, name in _fields(split).items()]
    if isinstance(store, ExampleStore) and store.labels:
        parts.append(f"{_counted(len(store.labels), 'label')} ({_some(store.labels)})")
    return f"Read {'; '.join(parts)}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _some(names: list[str]) -> str:
    return ", ".join(names[:_SHOWN]) + (", ..." if len(names) > _SHOWN else "")


def _fields(split: Split) -> dict[str, str]:
    """Of the first file that has any: by their roles, and then those that have none."""
    options = split.options
    path = next((file for file in split.files if holds_rows(file) and file.stat().st_size), None)
    if path is None or options.reader is not None:
        return {}
    if reads_rows(options.layout):
        return fields_in(path, options, with_unused=True)
    roles: dict[str, tuple[str, ...]] = {"text_field": (*TEXTS, *CHATS)}
    if options.layout == "pairs" or split.holds_ids:
        roles = {"source_field": SOURCES, "target_field": TARGETS}
    elif options.layout not in (None, "text", "lines", "halves"):
        return {}  # Conversations have a line of their own.
    wanted = [name for key, usual in roles.items() for name in (getattr(options, key), *usual) if name]
    if options.layout == "pairs" and content_suffix(path) not in KEYED_SUFFIXES:
        return {}  # Such a table need have no header.
    row = next(read_rows(path, options, wanted), None)
    names = list(row.content) if row is not None and isinstance(row.content, dict) else []
    found = {
        key: choose_field(names, None, _candidates(getattr(options, key), usual), "")
        for key, usual in roles.items()
    }
    if None in found.values():  # They lie a level down.
        return {}
    unused = [name for name in names if name not in found.values()]
    return {key: str(name) for key, name in found.items()} | (
        {"unused": "', '".join(unused)} if unused else {}
    )


def _candidates(named: str | None, usual: tuple[str, ...]) -> tuple[str, ...]:
    return usual if named is None else (named.strip().lower(),)
