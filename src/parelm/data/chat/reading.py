"""The one reader for files of conversations, and how it tells them from running text."""

import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from parelm.core.errors import UserError, warn_once
from parelm.data.chat.conversations import (
    FIELD_NAMES,
    REASONING_KEYS,
    Conversation,
    conversations_from,
    conversations_in,
    layout_of,
)
from parelm.data.chat.earlier import as_read_before_0_8
from parelm.data.chat.schemas import TOOLS_FILE, in_schema_order, read_tools
from parelm.data.chat.unread import Unread
from parelm.data.chat.values import BadRecord, Fields, NoChat
from parelm.data.readers.columnar import COLUMNAR_SUFFIXES
from parelm.data.readers.decoding import content_suffix
from parelm.data.readers.fields import CHATS, TEXTS, choose_field, plain, value_of
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.prose import refuse_binary
from parelm.data.readers.rows import holds_rows, read_rows

_MOST_SKIPPED = 0.1  # More bad records than this share are no accidents, but a layout that is misread.
_RECORDS_LOOKED_AT = 20
_PROMPTED, _SIDES = "prompt and completion", ("prompt", "completion")
_LAYOUTS = (
    "A record needs `messages`, ShareGPT's `conversations`, `instruction` and `output`, or `prompt` and "
    "`completion`. Name any other two fields with data.source_field and data.target_field."
)


def read_conversations(
    path: Path, options: ReadOptions, layouts: Counter[str] | None = None
) -> Iterator[Conversation]:
    """Bad records are skipped, and accounted for at the end of the file. `layouts` counts the good ones."""
    if options.reader is None and not holds_rows(path):
        refuse_binary(path)
        raise UserError(f"{path} is plain text. Give conversations as JSON, JSON lines, Parquet or CSV.")
    records, skipped, unanswered, first_fault, has_layout = 0, 0, 0, "", False
    unread = Unread(path, options.source_field is not None)
    unlisted_tools = cache(lambda: options.tools or _tools_beside(path))
    for place, fields, layout in _records(path, options):
        records, has_layout = records + 1, has_layout or layout is not None
        try:
            conversations = conversations_from(fields, place, layout)
        except BadRecord as fault:
            skipped, first_fault = skipped + 1, first_fault or f"{place} {fault}"
            continue
        unread.add(fields, conversations[0])
        if layouts is not None:
            layouts[str(layout)] += len(conversations)
        for conversation in conversations:
            unanswered += conversation.answers[-1] < len(conversation.messages) - 1
            if conversation.uses_tools and options.orders_arguments:
                conversation = in_schema_order(conversation, conversation.tools or unlisted_tools())
            yield conversation.with_answers(conversation.answers)
    if not options.before_0_8:
        unread.check()
    if skipped > _MOST_SKIPPED * records:
        remedy = "Correct or remove them." if has_layout else _LAYOUTS
        raise UserError(f"{first_fault}. In all, {skipped:,} of {records:,} records cannot be used. {remedy}")
    if skipped:
        warn_once(f"Skipped {skipped:,} of {records:,} records. The first: {first_fault}")
    if unanswered:
        warn_once(f"{path}: {unanswered:,} conversations go on after their last answer, and that is left out")


def _tools_beside(path: Path) -> list[dict[str, Any]]:
    file = path.with_name(TOOLS_FILE)
    return read_tools(file) if file.is_file() and file != path else []


def unread_fields(path: Path, options: ReadOptions) -> list[str]:
    """Those of the file's first records that hold something, and are no part of their conversations."""
    names: dict[str, None] = {}
    for place, fields, layout in itertools.islice(_records(path, options), _RECORDS_LOOKED_AT):
        with suppress(BadRecord):
            conversations_from(fields, place, layout)
            names |= dict.fromkeys(fields.unread)
    return list(names)


def _records(path: Path, options: ReadOptions) -> Iterator[tuple[str, Fields, str | None]]:
    """Each with its place and its layout."""
    if options.reader is not None:
        for number, pair in enumerate(options.reader.read(path), start=1):
            if isinstance(pair, str):
                raise UserError(
                    f"{options.reader.kind} gave one text for {path}. Give a prompt and its answer."
                )
            yield f"{path}, pair {number}", Fields(dict(zip(_SIDES, pair, strict=True))), _PROMPTED
        return
    named = [field for field in (options.source_field, options.target_field) if field is not None]
    if len(named) == 1 or options.text_field is not None:
        raise UserError("For conversations, name both source_field and target_field, and no text_field.")
    for place, record in read_rows(path, options, named or FIELD_NAMES):
        if content_suffix(path) in COLUMNAR_SUFFIXES:
            record = _without_nulls(record)
        layout: str | None
        if isinstance(record, list):
            record = {"messages": record}
        if named and isinstance(record, dict):
            chosen = [str(choose_field(list(record), name, (), place)) for name in named]
            fields, layout = _with_sides(record, chosen), _PROMPTED
        else:
            fields, layout = Fields(record), layout_of(record)
        yield (
            place,
            Fields(as_read_before_0_8(fields.record, layout)) if options.before_0_8 else fields,
            layout,
        )


def _with_sides(record: dict[str, Any], chosen: list[str]) -> Fields:
    """The two chosen fields become the prompt and the whole answer. An object is answered as JSON."""
    others = {name: value for name, value in record.items() if name not in chosen}
    replaced = (*_SIDES, *REASONING_KEYS)
    set_aside = {name: others.pop(name) for name in list(others) if plain(name) in replaced}
    prompt, answer = (record[name] for name in chosen)
    if isinstance(answer, dict) and value_of(answer, ("role", "from")) is None:
        answer = json.dumps(answer, ensure_ascii=False, default=str)
    return Fields(others | dict(zip(_SIDES, (prompt, answer), strict=True)), set_aside)


def _without_nulls(value: Any, nested: bool = False) -> Any:
    """Parquet and Arrow give every object in a column the keys of all the others, such as another tool's arguments."""
    if isinstance(value, dict):
        return {
            key: _without_nulls(item, True) for key, item in value.items() if item is not None or not nested
        }
    return [_without_nulls(item, True) for item in value] if isinstance(value, list) else value


def _first_conversation(path: Path, options: ReadOptions) -> dict[str, Any] | None:
    """A sound one, if one of the first records is."""
    if not holds_rows(path):
        return None
    rows = itertools.islice(read_rows(path, options, (*TEXTS, *FIELD_NAMES)), _RECORDS_LOOKED_AT)
    records = [row.content for row in rows if layout_of(row.content)]
    return min(records, key=lambda record: _fault_of(record) is not None, default=None)


def _fault_of(record: dict[str, Any]) -> str | None:
    """Only one that shows it to be no chat. For any other it is refused as a chat, by that fault's name."""
    try:
        conversations_in(record, "")
    except BadRecord as fault:
        return str(fault) if isinstance(fault, NoChat) else None
    return None


def with_detected_layout(
    files: Sequence[Path], options: ReadOptions, is_chat_model: Callable[[], bool]
) -> ReadOptions:
    """For a causal model whose data has no stated layout.

    Records with a text, and messages for a model with no chat template, stay running text, as they always were.
    """
    filled = [path for path in files if path.stat().st_size]
    if options.text_field is not None or options.reader is not None or not filled:
        return options
    firsts = {path: record for path in filled if (record := _first_conversation(path, options)) is not None}
    if not firsts:
        return options
    path, record = next(iter(firsts.items()))
    if len(firsts) < len(filled):
        reason = f"{next(other for other in filled if other not in firsts)} holds none"
    elif (field := choose_field(list(record), None, TEXTS, "")) is not None:
        reason = f"its records also have the field '{field}'"
    elif value_of(record, CHATS) is not None and (fault := _fault_of(record)) is not None:
        reason = f"its first record {fault}"
    elif value_of(record, CHATS) is not None and not is_chat_model():
        reason = "the model has no chat template"
    else:
        return options.model_copy(update={"layout": "chats"})
    warn_once(
        f"{path} holds conversations, but is read as running text, because {reason}. To use a chat template, "
        "give only conversations, with the recipe `chat`, data.layout=chats or --layout chats"
    )
    return options
