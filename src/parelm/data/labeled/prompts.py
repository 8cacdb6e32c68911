"""Files of prompts for a chat model: conversations, rows with a text, or plain lines. Any may have its answer."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from parelm.core.errors import UserError
from parelm.data.chat.conversations import PROMPT_PARTS, Conversation, Message, conversations_in
from parelm.data.chat.values import BadRecord
from parelm.data.labeled.classes import Classes
from parelm.data.labeled.exchanges import with_placeholder
from parelm.data.labeled.layout import Item
from parelm.data.labeled.scheme import Example
from parelm.data.readers.fields import LABELS, plain
from parelm.data.readers.options import ReadOptions

# As training reads them.
_BESIDE_A_TEXT = (*PROMPT_PARTS, "history", "system", "system_prompt", "tools", "chat_template_kwargs")
_CALLS = ("call", "tool_call", "json", "arguments")


class Prompt(NamedTuple):
    conversation: Conversation  # Up to what is to be answered.
    answer: Any = None  # A field's value, a message's text, or a list of calls.

    @property
    def text(self) -> str:
        return str(self.conversation.messages[-1]["content"])


class AnyAnswers(Classes):
    """Each label is any answer, as JSON."""

    label_fields = (*LABELS, "labels", "tags", "completion", *_CALLS, "output", "answer", "response")
    answer_field = "answer"

    def parse_labels(self, value: Any, place: str) -> list[str]:
        return [json.dumps(value, default=str)]

    def written_value(self, example: Example, replaced: Any) -> Any:
        return json.loads(example.labels[0])


def read_prompts(path: Path, options: ReadOptions) -> Iterator[tuple[Prompt, Item]]:
    for item in AnyAnswers().read(path, options, None):
        if (prompt := prompt_of(item, options)) is not None:
            yield prompt, item


def prompt_of(item: Item, options: ReadOptions) -> Prompt | None:
    """None for a row with no text."""
    if not item.examples:
        return None
    words, labels = item.examples[0].words, item.examples[0].labels
    answer = json.loads(labels[0]) if labels else None
    try:
        if item.is_chat:
            conversation, last = _last_exchange(dict(item.record), item.place)
            if options.label_field is None:
                answer = last and AnyAnswers().answer_of(last)
            return Prompt(conversation, answer)
        beside = {
            plain(name): value
            for name, value in item.record.items()
            if plain(name) in _BESIDE_A_TEXT and str(value).strip() not in words and value != answer
        }
        return Prompt(_last_exchange(beside | {"prompt": "\n\n".join(words)}, item.place)[0], answer)
    except BadRecord as fault:
        raise UserError(f"{item.place} {fault}. Correct or remove it.") from None


def _last_exchange(record: dict[str, Any], place: str) -> tuple[Conversation, Message | None]:
    with suppress(BadRecord):
        conversation = conversations_in(record, place)[0]
        *before, last = conversation.messages
        if last["role"] == "assistant":
            return conversation._replace(messages=before), last
    conversation = conversations_in(with_placeholder(record), place)[0]
    return conversation._replace(messages=conversation.messages[:-1]), None
