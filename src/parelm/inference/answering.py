"""A chat model's answers to many conversations, in batches, and the tool calls in them."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from parelm.core.errors import UserError
from parelm.data.chat.conversations import Conversation
from parelm.data.chat.rendering import ChatTemplate
from parelm.data.chat.tools import tool_call
from parelm.data.chat.values import BadRecord
from parelm.inference.batched import continuations
from parelm.inference.generate import Picker
from parelm.runtimes.base import Runtime

_CALL_MARKS = re.compile(r"</?tool_call>|\[TOOL_CALLS\]|<\|(?:python_tag|tool_call)\|>")


class Answer(NamedTuple):
    text: str
    stopped: bool  # Whether the model ended it itself.


class Answerer:
    def __init__(self, runtime: Runtime) -> None:
        if runtime.task != "causal" or not runtime.codec.chat_settings.get("chat_template"):
            raise UserError(
                "This is no chat model, since it has no chat template. Give one that was tuned on instructions, "
                "or continue a text with `parelm generate`."
            )
        self._runtime, self._template, codec = runtime, ChatTemplate(runtime.codec), runtime.codec
        self.room = runtime.max_context or runtime.context
        shown = codec.special_tokens.items()
        self._spelled = {
            index: token.encode() for token, index in shown if index not in self._template.silent_ids
        }

    def prompt_ids(self, conversation: Conversation, opening: str = "") -> list[int]:
        """With the `opening` of the answer, which the model goes on from."""
        return self._template.prompt_ids(conversation) + self._runtime.codec.encode(opening)

    def answers(
        self, prompts: Sequence[list[int]], limits: Sequence[int], pickers: Sequence[Picker] | None = None
    ) -> Iterator[tuple[int, Answer]]:
        """With their prompts' numbers, as they are made. An answer ends with the context at the latest."""
        limits = [min(limit, self.room - len(prompt)) for prompt, limit in zip(prompts, limits, strict=True)]
        with self._runtime.ready_to_decode():
            for row, ids in continuations(self._runtime, prompts, limits, self._template.end_ids, pickers):
                yield row, Answer(self._text(ids), len(ids) < limits[row])

    def _text(self, ids: list[int]) -> str:
        token_bytes = self._runtime.codec.token_bytes
        return b"".join(self._spelled.get(index, token_bytes[index]) for index in ids).decode(
            errors="replace"
        )


def calls_in(text: str, has_tools: bool) -> tuple[str, list[dict[str, Any]]]:
    """The text before any calls, and those as OpenAI has them, but with their arguments as objects.

    JSON is a call only after a template's mark for one, or as all the answer to a request with tools.
    """
    mark = _CALL_MARKS.search(text)
    if mark is None and not has_tools:
        return text, []
    start = 0 if mark is None else mark.start()
    rest, calls = _CALL_MARKS.sub("", text[start:]).strip(), []
    try:
        while rest:
            value, end = json.JSONDecoder().raw_decode(rest)
            calls += [tool_call(one) for one in (value if isinstance(value, list) else [value])]
            rest = rest[end:].lstrip()
    except (ValueError, RecursionError, BadRecord):
        return text, []
    return (text[:start].rstrip(), calls) if calls else (text, [])
