"""Which of a row's fields hold its text, its second text and its label."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

from parelm.core.errors import UserError, suggest, warn_once
from parelm.data.chat.conversations import FIELD_NAMES
from parelm.data.labeled.exchanges import is_exchange
from parelm.data.readers.fields import (
    IDS,
    NEGATIVES,
    PAIRS,
    PASSAGES,
    QUERIES,
    SHORT_TEXTS,
    choose_field,
    plain,
)
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.rows import Row, holds_rows, read_rows
from parelm.data.readers.squad import is_squad, read_squad
from parelm.data.task_spec import layout_for, reads_rows

if TYPE_CHECKING:
    from parelm.data.labeled.classes import Rows


class Fields(NamedTuple):
    text: str | None  # None if the row is a conversation.
    pair: str | None
    label: str | None  # None if the row has none.
    negatives: tuple[str, ...] = ()  # Passages that do not answer the query.


def _layout_of(options: ReadOptions) -> "Rows":
    return cast("Rows", layout_for(options.layout))


def wanted_names(options: ReadOptions, layout: "Rows") -> list[str]:
    """Those by which a table's header is known."""
    texts = [
        *SHORT_TEXTS,
        *itertools.chain(*PAIRS),
        *((*QUERIES, *PASSAGES) if layout.retrieves else FIELD_NAMES),
    ]
    texts = [options.text_field] if options.text_field else list(dict.fromkeys(texts))
    labels = [options.label_field] if options.label_field else layout.label_fields
    return [*texts, *([options.pair_field] if options.pair_field else ()), *labels]


def rows_in(path: Path, options: ReadOptions, names: Sequence[str]) -> Iterator[Row]:
    """A record that is a string is a text, and one that is a list is a conversation."""
    rows = (
        read_squad(path, options.encoding)
        if is_squad(path, options.encoding)
        else read_rows(path, options, names)
    )
    for place, content in rows:
        if isinstance(content, str):
            content = {options.text_field or "text": content}
        elif isinstance(content, list) and content and isinstance(content[0], dict):
            content = {"messages": content}
        if not isinstance(content, dict):
            raise UserError(f'{place} is no object. Give each as {{"text": ..., "label": ...}}.')
        yield Row(place, content)


def with_fields(
    rows: Iterator[Row], options: ReadOptions, layout: "Rows", labelled: bool | None
) -> Iterator[tuple[Row, Fields]]:
    """Each later row of a file must have the text fields of the first."""
    first, keys = None, None
    for row in rows:
        if first is None:
            own = first = fields_of(row, options, layout, labelled)
        elif row.content.keys() != keys:
            own = _same_fields(first, row, options, layout, labelled)
        keys = row.content.keys()
        yield row, own


def fields_in(path: Path, options: ReadOptions, layout: "Rows | None" = None) -> dict[str, str]:
    """Those that a file is read by in training."""
    if options.reader is not None or not holds_rows(path):
        return {}
    layout = layout or _layout_of(options)
    if (row := next(rows_in(path, options, wanted_names(options, layout)), None)) is None:
        return {}
    text, pair, label, _ = fields_of(row, options, layout, options.wants_labels)
    named = {"text_field": text, "pair_field": pair, "label_field": label}
    return {key: name for key, name in named.items() if name is not None}


def fields_read(path: Path, options: ReadOptions, most_rows: int) -> Iterator[tuple[str, str]]:
    """The role and the name of each field of a file's first rows. Some are `unused`."""
    layout = _layout_of(options)
    rows = itertools.islice(rows_in(path, options, wanted_names(options, layout)), most_rows)
    for (_, content), fields in with_fields(rows, options, layout, options.wants_labels):
        roles = {fields.text: "text", fields.pair: "pair", fields.label: "label"}
        roles |= dict.fromkeys(fields.negatives, "negatives")
        if fields.text is None:
            roles = {name: "conversation" for name in content if plain(name) in FIELD_NAMES} | roles
        yield from ((role, name) for name, role in roles.items() if name is not None and name in content)
        yield from (("unused", name) for name in content if name not in roles)


def as_trained(
    options: ReadOptions, path: Path, trained: dict[str, str], labelled: bool = True
) -> ReadOptions:
    """Unless others are named, the fields that a model was trained on, where the file has them or will."""
    if not trained or options.reader is not None or not holds_rows(path):
        return options
    row = next(rows_in(path, options, [*wanted_names(options, _layout_of(options)), *trained.values()]), None)
    present = set() if row is None else set(map(plain, row.content))
    found = {
        key: name
        for key, name in trained.items()
        if plain(name) in present or (key == "label_field" and not labelled)
    }
    return options.model_copy(update={key: getattr(options, key) or name for key, name in found.items()})


def require_label_field(files: Sequence[Path], options: ReadOptions) -> None:
    """Where labels are optional, any row may lack the field that is named. If all do, it is misspelt."""
    wanted = options.label_field
    if wanted is None or options.wants_labels is not None or options.reader or not reads_rows(options.layout):
        return
    seen: dict[str, None] = {}
    for path in filter(holds_rows, files):
        for row in rows_in(path, options, wanted_names(options, _layout_of(options))):
            if plain(wanted) in map(plain, row.content):
                return
            seen |= dict.fromkeys(row.content)
    if seen:
        raise UserError(f"{files[0]} has no field '{wanted}'. {suggest(wanted, seen)}")


def _pair_in(row: Row, layout: "Rows") -> tuple[str | None, str | None]:
    usual = [*itertools.product(QUERIES, PASSAGES), *PAIRS] if layout.retrieves else PAIRS
    present = {plain(field): field for field in reversed(row.content)}
    found = (pair for pair in usual if present.keys() >= set(pair))
    return next(((present[first], present[second]) for first, second in found), (None, None))


def _label_field(row: Row, options: ReadOptions, layout: "Rows", labelled: bool | None) -> str | None:
    fields = list(row.content)
    if not labelled and plain(options.label_field or "") not in ("", *map(plain, fields)):
        return None
    return choose_field(fields, options.label_field, layout.label_fields, row.place, "--label-field")


def fields_of(row: Row, options: ReadOptions, layout: "Rows", labelled: bool | None) -> Fields:
    """Of two fields, one that is known makes the other known. A text field that is named alone is read alone."""
    fields = list(row.content)
    first, pair = _pair_in(row, layout) if options.text_field is None else (None, None)
    pair = choose_field(fields, options.pair_field, (), row.place) or pair
    others = [field for field in fields if field != pair]
    usual = [*QUERIES, *SHORT_TEXTS, *PASSAGES] if layout.retrieves else SHORT_TEXTS
    text = first or choose_field(others, options.text_field, usual, row.place, "--text-field")
    label = _label_field(row, options, layout, labelled)
    if layout.retrieves:
        if text is None or (labelled and pair is None):
            raise UserError(
                f"{row.place}: cannot tell which of the fields {fields[:12]} hold the query and the passage. Give "
                "the file a header, or name them with --text-field and --pair-field."
            )
        negatives = (field for field in fields if re.sub(r"_?\d+$", "", plain(field)) in NEGATIVES)
        return Fields(text, pair, label, tuple(negatives)) if pair else Fields(text, None, None)
    if text is None and pair is None and is_exchange(row.content, needs_answer=bool(labelled)):
        # Beside an answer, a field such as `category` describes the conversation, unless it is named as the label.
        return Fields(
            None, None, label if options.label_field or not is_exchange(row.content, True) else None
        )
    others = [field for field in others if field not in (text, label)]
    if len(others) == 1 and labelled and (text is None) != (label is None) and plain(others[0]) not in IDS:
        text, label = text or others[0], label or others[0]
        warn_once(f"{row.place}: taking the field '{text}' for the text, and '{label}' for the label")
    if text is None or (label is None and labelled):
        raise UserError(
            f"{row.place}: cannot tell which of the fields {fields[:12]} hold the text and the label. Give the "
            "file a header, or name them with --text-field and --label-field."
        )
    return Fields(text, pair, label)


def _same_fields(
    first: Fields, row: Row, options: ReadOptions, layout: "Rows", labelled: bool | None
) -> Fields:
    names = list(row.content)

    def found(name: str | None) -> str | None:
        return choose_field(names, name, (), row.place)

    if labelled or (first.label is None and (first.text is None or layout.retrieves)):
        label = found(first.label)
    elif first.label is None:
        label = _label_field(row, options, layout, labelled)
    else:
        label = choose_field(names, None, [plain(first.label)], "") or first.label
    negatives = tuple(name for name in first.negatives if name in row.content)
    return Fields(found(first.text), found(first.pair), label, negatives)
