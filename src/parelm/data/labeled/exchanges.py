"""A conversation as a labeled row: its question is the text, and its answer is the label."""

import itertools
from typing import Any

from parelm.core.errors import UserError
from parelm.data.chat.conversations import Message, conversations_in, layout_of, messages_from
from parelm.data.chat.values import BadRecord, parsed
from parelm.data.readers.fields import plain

_PLACEHOLDER = "\ufdd0"  # A noncharacter, which stands for the answer that a record lacks.
_ANSWER_FIELDS = {"instruction": "output", "prompt": "completion"}


def is_exchange(record: dict[str, Any], needs_answer: bool) -> bool:
    return layout_of(record) is not None or not (
        needs_answer or _ANSWER_FIELDS.keys().isdisjoint(map(plain, record))
    )


def exchange_in(record: dict[str, Any], place: str, needs_answer: bool) -> tuple[str, Message | None]:
    """The last message of the user's before the first answer, and that answer."""
    try:
        try:
            conversation = conversations_in(record, place)[0]
        except BadRecord:
            if needs_answer:
                raise
            conversation = conversations_in(with_placeholder(record), place)[0]
    except BadRecord as fault:
        raise UserError(f"{place} {fault}. Correct or remove it.") from None
    messages, at = conversation.messages, conversation.answers[0]
    question = next(
        (message["content"] for message in reversed(messages[:at]) if message["role"] == "user"), ""
    )
    return question, None if messages[at]["content"] == _PLACEHOLDER else messages[at]


def with_placeholder(record: dict[str, Any]) -> dict[str, Any]:
    """An empty answer gives way to it."""
    record = {plain(name): value for name, value in reversed(record.items())}
    if (name := next((name for name, value in record.items() if layout_of({name: value})), None)) is None:
        return record | {answer: _PLACEHOLDER for asked, answer in _ANSWER_FIELDS.items() if asked in record}
    written = parsed(record[name], "a list of messages")
    said = [message["content"].strip() or "tool_calls" in message for message in messages_from(written)]
    return record | {
        name: [*itertools.compress(written, said), {"role": "assistant", "content": _PLACEHOLDER}]
    }
