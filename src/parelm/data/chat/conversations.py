"""One record of any common layout, as the messages and tools that a chat template takes."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Callable
from typing import Any, NamedTuple

from parelm.data.readers.fields import plain, value_of

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "function_response", "observation", "ipython"), "tool"),
}
_ROLE_KEYS = ("role", "from", "speaker")
_TEXT_KEYS = ("content", "value", "text", "utterance")
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_KEYS = ("image", "images", "audio", "audios", "video", "videos")
_PASSED_ON = ("name", "tool_call_id", "reasoning_content", "reasoning", "thinking")
_MESSAGE_LISTS = {"messages": "messages", "conversation": "messages", "conversations": "ShareGPT"}
_OUTPUTS = ("output", "response")
_COMPLETIONS = ("completion", "response")
FIELD_NAMES = (*_MESSAGE_LISTS, "instruction", "prompt", "completion", *_OUTPUTS)


class BadRecord(Exception):
    """Its text completes a sentence that begins with the record's place."""


class Conversation(NamedTuple):
    """An assistant's message with `weight: 0` is context only, as in OpenAI's files."""

    place: str
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None

    @property
    def answers(self) -> list[int]:
        """The indices of the messages to learn."""
        return [
            index
            for index, message in enumerate(self.messages)
            if message["role"] == "assistant" and message.get("weight", 1)
        ]

    def with_answers(self, answers: list[int]) -> "Conversation":
        """It ends with the last of them, and any other answer becomes context."""
        messages = [
            message | {"weight": 0} if message["role"] == "assistant" and index not in answers else message
            for index, message in enumerate(self.messages[: max(answers) + 1])
        ]
        return self._replace(messages=messages)


def _field_of_messages(record: dict[str, Any]) -> str | None:
    for name in _MESSAGE_LISTS:
        value = value_of(record, (name,))
        if isinstance(value, list) or (isinstance(value, str) and re.match(r"\s*\[\s*[{\]]", value)):
            return name
    return None


def layout_of(record: Any) -> str | None:
    """None if the record is no conversation."""
    if not isinstance(record, dict):
        return None
    fields = {plain(name) for name in record}
    if (name := _field_of_messages(record)) is not None:
        return _MESSAGE_LISTS[name]
    if "instruction" in fields and not fields.isdisjoint((*_OUTPUTS, "instances")):
        return "Alpaca"
    if "prompt" in fields and not fields.isdisjoint(_COMPLETIONS):
        return "prompt and completion"
    return None


def conversations_in(record: Any, place: str) -> list[Conversation]:
    """One, except that Self-Instruct gives an instruction several `instances`. Raises BadRecord."""
    layout = layout_of(record)
    if layout is None:
        found = f"the fields {list(record)[:12]}" if isinstance(record, dict) else "no fields"
        raise BadRecord(f"has no conversation in {found}")
    _refuse_media(record)
    if layout == "Alpaca":
        instances = _list(record, ("instances",)) or [record]
        threads = [[*_history(record), *_exchange(record, instance)] for instance in instances]
    elif layout == "prompt and completion":
        prompt = _side(value_of(record, ("prompt",)), "user")
        for addition in (_text(value_of(record, (key,))) for key in ("input", "context")):
            if addition.strip() and addition not in prompt[-1]["content"]:
                prompt[-1] |= {"content": f"{prompt[-1]['content']}\n\n{addition}"}
        context = [
            message | {"weight": 0} if message["role"] == "assistant" else message for message in prompt
        ]
        threads = [[*context, *_side(value_of(record, _COMPLETIONS), "assistant")]]
    else:
        threads = [messages_from(_list(record, (str(_field_of_messages(record)),)))]
    system = _text(value_of(record, ("system", "system_prompt")))
    # Some files list the tools in their system message.
    holders = [record, *_list(record, (name,))] if (name := _field_of_messages(record)) else [record]
    tools = tools_from([tool for holder in holders for tool in _list(holder, ("tools", "functions"))])
    return [_checked(Conversation(place, _with_system(messages, system), tools)) for messages in threads]


def messages_from(written: list[Any]) -> list[Message]:
    return [_message(message) for message in written]


def map_strings(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {change(str(key)): map_strings(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def _is_blank(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or value == [] or (isinstance(value, str) and value.strip() in ("", "[]"))


def _parsed(value: Any, what: str) -> Any:
    """A table's cell holds a list or an object as JSON, or as Python prints it."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise BadRecord(f"has {what} that is not valid JSON: {value[:40]!r}")


def _list(record: Any, names: tuple[str, ...]) -> list[Any]:
    value = value_of(record, names)
    found = [] if _is_blank(value) else _parsed(value, f"a field '{names[0]}'")
    if not isinstance(found, list):
        raise BadRecord(f"has a field '{names[0]}' that is no list")
    return found


def _refuse_media(record: dict[str, Any]) -> None:
    if media := [name for name in _MEDIA_KEYS if not _is_blank(value_of(record, (name,)))]:
        raise BadRecord(f"has an image or other media ('{media[0]}'), and the model reads only text")


def _text(value: Any) -> str:
    if isinstance(value, list):
        return "".join(map(_text_of_part, value))
    if isinstance(value, str):
        if re.search("[\ud800-\udfff]", value):
            raise BadRecord("escapes half of a surrogate pair")
        return value
    if _is_blank(value):
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    raise BadRecord(f"has {str(value)[:40]} where text is expected")


def _text_of_part(part: Any) -> str:
    if isinstance(part, str):
        return _text(part)
    kind, text = value_of(part, ("type",)) or "text", value_of(part, ("text",))
    if kind not in _TEXT_PARTS:
        raise BadRecord(f"has a part of type '{kind}', and the model reads only text")
    if text is None:
        raise BadRecord(f"has a part with no text: {str(part)[:40]}")
    return _text(text)


def _message(written: Any) -> Message:
    name = value_of(written, _ROLE_KEYS)
    if name is None:
        raise BadRecord(f"has a message with no role: {str(written)[:40]}")
    role = _ROLES.get(plain(unicodedata.normalize("NFKC", str(name))).rstrip(".:"))
    if role is None:
        raise BadRecord(f"has the unknown role '{name}' (known are system, user, assistant and tool)")
    _refuse_media(written)
    content, calls = value_of(written, _TEXT_KEYS), _list(written, ("tool_calls",))
    if plain(str(name)) == "function_call":  # ShareGPT's.
        called = _parsed(content, "a function call")
        content, calls = "", called if isinstance(called, list) else [called]
    elif (called := written.get("function_call")) is not None:  # OpenAI's older form.
        calls = [*calls, called]
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    message: Message = {"role": role, "content": _text(content)}
    message |= {key: _text(written[key]) for key in _PASSED_ON if not _is_blank(written.get(key))}
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in calls]
    if (weight := written.get("weight")) not in (None, 0, 1):
        raise BadRecord(f"gives a message the weight {weight!r}, where only 0 and 1 are possible")
    is_context = weight == 0 or any(written.get(key) is False for key in ("train", "training", "loss"))
    return message | {"weight": 0} if is_context else message


def _function(entry: Any, what: str) -> dict[str, Any]:
    """With or without the wrapper {"type": "function", "function": ...}."""
    entry = _parsed(entry, what)
    function = (entry.get("function") or entry) if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord(f"has {what} with no name")
    return function


def _tool_call(call: Any) -> dict[str, Any]:
    """Templates expect the arguments as an object, and OpenAI's files have them as a string."""
    function = _function(call, "a tool call")
    arguments = _parsed(function.get("arguments") or {}, "a tool call")
    known_as = {"id": call["id"]} if isinstance(call, dict) and call.get("id") else {}
    return {**known_as, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def tools_from(tools: list[Any]) -> list[dict[str, Any]] | None:
    return [{"type": "function", "function": _function(tool, "a tool")} for tool in tools] or None


def _side(value: Any, role: str) -> list[Message]:
    """A prompt or a completion is a text, or a list of messages."""
    if isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content)["']""", value):
        value = _parsed(value, "a list of messages")
    if isinstance(value, list) and any(value_of(item, _ROLE_KEYS) for item in value):
        return messages_from(value)
    return [{"role": role, "content": _text(value)}]


def _history(record: dict[str, Any]) -> list[Message]:
    pairs = _list(record, ("history",))
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise BadRecord("has a history that is no list of [question, answer] pairs")
    return [
        {"role": role, "content": _text(text)}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _exchange(record: dict[str, Any], instance: Any) -> list[Message]:
    parts = [
        value_of(record, ("instruction",)),
        *(value_of(instance, (key,)) for key in ("input", "context")),
    ]
    question = "\n\n".join(text for text in map(_text, parts) if text.strip())
    answer = _text(value_of(instance, _OUTPUTS))
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _with_system(messages: list[Message], system: str) -> list[Message]:
    opening = {"role": "system", "content": system}
    return messages if not system.strip() or messages[:1] == [opening] else [opening, *messages]


def _checked(conversation: Conversation) -> Conversation:
    messages, answers = conversation.messages, conversation.answers
    if not answers:
        raise BadRecord("has no answer from the assistant")
    if any(not (messages[index]["content"].strip() or "tool_calls" in messages[index]) for index in answers):
        raise BadRecord("has an empty answer")
    if not any(message["content"].strip() for message in messages[: answers[-1]]):
        raise BadRecord("has no question before its answer")
    if answers[0] == 0:  # No prompt could lead to a greeting that opens the conversation.
        return conversation._replace(messages=[messages[0] | {"weight": 0}, *messages[1:]])
    return conversation
