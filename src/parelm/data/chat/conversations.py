"""One record of any common layout, as the messages and tools that a chat template takes."""

import json
import re
import unicodedata
from collections.abc import Callable
from typing import Any, NamedTuple

from parelm.data.chat.template_text import check_switches
from parelm.data.chat.tools import tool_call, tools_from
from parelm.data.chat.values import BadRecord, Fields, NoChat, is_blank, parsed, require_shallow, text_of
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
_MEDIA_KEYS = ("image", "images", "audio", "audios", "video", "videos")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_PASSED_ON = ("name", "tool_call_id", *REASONING_KEYS)
_WEIGHT_KEYS = ("weight", "loss_weight", "sample_weight", "train", "training", "loss", "loss_mask")
_RECORD_WEIGHT_KEYS = _WEIGHT_KEYS[:3]
_WEIGHTS = dict.fromkeys(("0", "0.0", "false"), 0) | dict.fromkeys(("1", "1.0", "true"), 1)
_SYSTEM_KEYS = ("system", "system_prompt", "system_message")
_INPUTS = ("input", "context")
# The fields that make up a prompt, in the order in which they are joined.
PROMPT_PARTS = (
    *("instruction", "prompt", *_INPUTS, "passage", "document", "documents", "article"),
    *("question", "query", "choices", "options"),
)
_MESSAGE_LISTS = {"messages": "messages", "conversation": "messages", "conversations": "ShareGPT"}
_OUTPUTS = ("output", "response")
_COMPLETIONS = ("completion", "response")
FIELD_NAMES = (*_MESSAGE_LISTS, "instruction", "prompt", "completion", *_OUTPUTS)


class Conversation(NamedTuple):
    """An assistant's message with `weight: 0` is context only, as in OpenAI's files."""

    place: str
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    switches: dict[str, Any] | None = None  # The template's own, such as `enable_thinking`.

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any("tool_calls" in message for message in self.messages)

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
        kept = set(answers)
        messages = [
            message | {"weight": 0} if message["role"] == "assistant" and index not in kept else message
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
    return conversations_from(Fields(record), place)


def conversations_from(fields: Fields, place: str, layout: str | None = None) -> list[Conversation]:
    """Afterwards, `fields` knows which of them were read."""
    record = fields.record
    if (layout := layout or layout_of(record)) is None:
        found = f"the fields {list(record)[:12]}" if isinstance(record, dict) else "no fields"
        raise BadRecord(f"has no conversation in {found}")
    require_shallow(record)
    _refuse_media(record)
    written: list[Any] = []
    if layout == "Alpaca":
        instances = [Fields(instance) for instance in fields.list_of("instances")] or [fields]
        threads = [[*_history(fields), *_exchange(fields, instance)] for instance in instances]
    elif layout == "prompt and completion":
        threads = [[*_history(fields), *_completed(fields)]]
    else:
        written = fields.list_of(str(_field_of_messages(record)))
        threads = [messages_from(written)]
        _refuse_sources_beside(threads[0], fields)
        for index in Conversation(place, threads[0]).answers:
            fields.beside_answers += [pair for pair in written[index].items() if not is_blank(pair[1])]
    if _weight(fields, _RECORD_WEIGHT_KEYS) == 0:
        raise BadRecord("has a 'weight' or 'loss_weight' of 0, so there is nothing to learn from it")
    return [_checked(_with_settings(place, messages, fields, written)) for messages in threads]


def _with_settings(place: str, messages: list[Message], fields: Fields, written: list[Any]) -> Conversation:
    """With the system message, the tools and the switches that lie beside the messages."""
    switches = parsed(fields.get("chat_template_kwargs") or {}, "a field 'chat_template_kwargs'")
    if not isinstance(switches, dict):
        raise BadRecord("has a field 'chat_template_kwargs' that is no object")
    try:
        switches = check_switches({name: value for name, value in switches.items() if not is_blank(value)})
    except ValueError as error:
        raise BadRecord(f"has 'chat_template_kwargs', where {error}") from None
    # Some files list the tools in their system message.
    holders = [fields, *map(Fields, written)]
    tools = tools_from([tool for holder in holders for tool in holder.list_of("tools", "functions")])
    return Conversation(place, _with_system(messages, fields.text(*_SYSTEM_KEYS)), tools, switches or None)


def messages_from(written: list[Any]) -> list[Message]:
    return [_message(message) for message in written]


def map_strings(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {change(str(key)): map_strings(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def _refuse_media(record: dict[str, Any]) -> None:
    if media := [name for name in _MEDIA_KEYS if not is_blank(value_of(record, (name,)))]:
        raise BadRecord(f"has an image or other media ('{media[0]}'), and the model reads only text")


def _refuse_sources_beside(messages: list[Message], fields: Fields) -> None:
    """Answers that rest on a text which the model never reads would teach it to invent."""
    for name in ("context", "documents"):
        value = fields.get(name)
        texts = value if isinstance(value, list) else [value]
        is_quoted = all(
            isinstance(text, str) and any(text.strip() in message["content"] for message in messages)
            for text in texts
        )
        if not (is_blank(value) or is_quoted):
            raise BadRecord(f"has the field '{name}' beside its messages, where it belongs inside one")


def _message(written: Any) -> Message:
    name = value_of(written, _ROLE_KEYS)
    if name is None:
        raise NoChat(f"has a message with no role: {str(written)[:40]}")
    role = _ROLES.get(plain(unicodedata.normalize("NFKC", str(name))).rstrip(".:"))
    if role is None:
        raise NoChat(f"has the unknown role '{name}' (known are system, user, assistant and tool)")
    _refuse_media(written)
    fields = Fields(written)
    content, calls = fields.get(*_TEXT_KEYS), fields.list_of("tool_calls")
    if plain(str(name)) == "function_call":  # ShareGPT's.
        called = parsed(content, "a function call")
        content, calls = "", called if isinstance(called, list) else [called]
    elif (called := written.get("function_call")) is not None:  # OpenAI's older form.
        calls = [*calls, called]
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    message: Message = {"role": role, "content": text_of(content, "content")}
    message |= {key: text_of(written[key], key) for key in _PASSED_ON if not is_blank(written.get(key))}
    if calls:
        message["tool_calls"] = [tool_call(call) for call in calls]
    if not is_blank(fields.get("train_detail")):
        raise BadRecord("has 'train_detail', and a message is learned whole or not at all")
    if role != "assistant" and _weight(fields, ("loss_weight",)) == 1:
        raise BadRecord(f"gives a {role} message a 'loss_weight', and only answers are learned")
    is_context = _weight(fields, _WEIGHT_KEYS) == 0 or fields.get("masked") is True
    return message | {"weight": 0} if is_context else message


def _weight(fields: Fields, keys: tuple[str, ...]) -> int | None:
    """0 if any of these keys says so, and None if none is there."""
    weights = []
    for key in keys:
        if not is_blank(value := fields.get(key)):
            if (weight := _WEIGHTS.get(plain(str(value)))) is None:
                raise BadRecord(f"has the '{key}' {str(value)[:40]}, where only 0 and 1 are possible")
            weights.append(weight)
    return min(weights, default=None)


def _side(fields: Fields, names: tuple[str, ...], role: str) -> list[Message]:
    """A prompt or a completion is a text, or a list of messages."""
    value = fields.get(*names)
    if isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content)["']""", value):
        value = parsed(value, "a list of messages")
    if isinstance(value, list) and any(value_of(item, _ROLE_KEYS) for item in value):
        return messages_from(value)
    if role == "user":
        return [{"role": role, "content": fields.text(*names)}]
    beside = {key: fields.get(key) for key in (*REASONING_KEYS, "tool_calls")}
    return [_message({"role": role, "content": fields.text(*names)} | beside)]


def _history(fields: Fields) -> list[Message]:
    pairs = fields.list_of("history")
    if pairs and all(isinstance(pair, dict) for pair in pairs):
        return messages_from(pairs)
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise BadRecord("has a history that is no list of [question, answer] pairs")
    return [
        {"role": role, "content": text_of(text, "history")}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _exchange(fields: Fields, instance: Fields) -> list[Message]:
    question = _whole_prompt(instance, "instruction", fields.text("instruction"))
    return [{"role": "user", "content": question}, *_side(instance, _OUTPUTS, "assistant")]


def _completed(fields: Fields) -> list[Message]:
    prompt = _side(fields, ("prompt",), "user")
    prompt[-1] |= {"content": _whole_prompt(fields, "prompt", prompt[-1]["content"])}
    context = [message | {"weight": 0} if message["role"] == "assistant" else message for message in prompt]
    return [*context, *_side(fields, _COMPLETIONS, "assistant")]


def _whole_prompt(fields: Fields, lead_name: str, lead: str) -> str:
    """The instruction or the prompt, joined with the fields beside it that add to it."""
    parts = []
    for name in PROMPT_PARTS:
        if name == lead_name:
            parts.append(lead)
            continue
        value = value_of(fields.record, (name,))
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            value = "\n".join(value)
        if name not in _INPUTS and (not isinstance(value, str) or _quotes(value, lead)):
            continue  # It is metadata, or the whole prompt in another program's format.
        fields.get(name)
        text = text_of(value, name)
        if (lead_name == "instruction" and name in _INPUTS) or not _quotes(lead, text):
            parts.append(text)
    return "\n\n".join(part for part in parts if part.strip())


def _quotes(whole: str, part: str) -> bool:
    """Whether it holds that text, and not merely its letters inside a word."""
    part = part.strip()
    return bool(part and part in whole and re.search(rf"(?<!\w){re.escape(part)}(?!\w)", whole, re.ASCII))


def _with_system(messages: list[Message], system: str) -> list[Message]:
    opening = {"role": "system", "content": system}
    return messages if not system.strip() or messages[:1] == [opening] else [opening, *messages]


def _checked(conversation: Conversation) -> Conversation:
    messages, answers = conversation.messages, conversation.answers
    if not answers:
        raise NoChat("has no answer from the assistant")
    if any(not (messages[index]["content"].strip() or "tool_calls" in messages[index]) for index in answers):
        raise BadRecord("has an empty answer")
    if not any(message["content"].strip() for message in messages[: answers[-1]]):
        raise BadRecord("has no question before its answer")
    if answers[0] == 0:  # No prompt could lead to a greeting that opens the conversation.
        return conversation._replace(messages=[messages[0] | {"weight": 0}, *messages[1:]])
    return conversation
