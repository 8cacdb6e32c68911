"""A chat template as Ollama takes it, in Go's language. It is written anew from what the model's own renders."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from parelm.core.errors import UserError
from parelm.data.chat.conversations import Conversation, Message
from parelm.data.chat.rendering import ChatTemplate
from parelm.data.tokenizers.base import Codec

# Noncharacters, which stand for any message's text, a tool's schema, and a call's name and arguments.
_MARK, _TOOL_MARK, _CALL_MARK = "\ufdd2", "\ufdd4", "\ufdd5"
_NAME = "probed_tool"
_ARGUMENTS = {"probed_argument": "probed_value"}
_PARAMETERS = {
    "type": "object",
    "properties": {"probed_argument": {"type": "string", "description": "A text"}},
}
_TOOL: dict[str, Any] = {
    "type": "function",
    "function": {"name": _NAME, "description": "A tool", "parameters": _PARAMETERS},
}
_EXCHANGE = ("user", "assistant")


class Layout(NamedTuple):
    """What a template writes around the messages' texts."""

    opening: str  # Before the first question, with no system message.
    before_system: str
    after_system: str
    before_answer: str
    after_answer: str
    prompt: str  # After the last question.


class CallLayout(NamedTuple):
    """What it writes around an answer's calls and their results."""

    after_text: str  # Between the answer's own words and its calls.
    opening: str  # Up to the first name. By this Ollama knows that a call begins.
    before_arguments: str
    between: str
    closing: str
    before_results: str
    between_results: str
    after_results: str
    prompt: str  # After the last result.


class GoTemplate(NamedTuple):
    text: str
    has_tools: bool


class _Probe:
    def __init__(self, codec: Codec) -> None:
        self.template = ChatTemplate(codec)
        # Ollama's tokenizer adds it.
        self._bos = "" if codec.bos_id is None else codec.chat_settings.get("bos_token") or ""

    def text(self, turns: Sequence[str | Message], tools: int = 0) -> str:
        """Empty if the template refuses. A turn that is a role has a mark as its text."""
        messages = [{"role": turn, "content": _MARK} if isinstance(turn, str) else turn for turn in turns]
        try:
            text = self.template.prompt_text(Conversation("A chat", messages, [_TOOL] * tools or None))
        except UserError:
            return ""
        return text.removeprefix(self._bos)

    def between(self, turns: Sequence[str | Message]) -> list[str]:
        text = _with_call_marks(self.text(turns))
        return re.split(f"[{_MARK}{_CALL_MARK}]", text) if text else []


def go_template(codec: Codec) -> GoTemplate | None:
    probe = _Probe(codec)
    if (layout := layout_of(codec)) is None:
        return None
    opening, before_system, after_system, before_answer, after_answer, prompt = map(_literal, layout)
    head = _either(".System", f"{before_system}{{{{ .System }}}}{after_system}", opening)
    with_tools, calls = _head_with_tools(probe, layout), _call_layout(probe, layout)
    if with_tools is None or calls is None:
        turns = (
            '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}{{ else if eq .Role "assistant" }}'
        )
        turns += before_answer + "{{ .Content }}" + after_answer + "{{ end }}{{ end }}"
        return GoTemplate(head + turns + prompt, has_tools=False)
    own, after_tool = CallLayout(*map(_literal, calls)), 'eq $last "tool"'
    parts = [
        _either(".Tools", with_tools, head),
        '{{ $last := "" }}{{ range $turn := .Messages }}{{ if ne .Role "system" }}',
        '{{ if eq .Role "user" }}' + _either("$last", after_answer),
        '{{ else if eq .Role "tool" }}' + _either(after_tool, own.between_results, own.before_results),
        "{{ else }}" + _either(after_tool, own.after_results, before_answer) + "{{ end }}",
        "{{ with .Content }}{{ . }}{{ with $turn.ToolCalls }}" + own.after_text + "{{ end }}{{ end }}",
        "{{ if .ToolCalls }}"
        + own.opening
        + "{{ range $at, $_ := .ToolCalls }}"
        + _either("$at", own.between),
        "{{ .Function.Name }}" + own.before_arguments + "{{ .Function.Arguments }}{{ end }}" + own.closing,
        "{{ end }}{{ $last = .Role }}{{ end }}{{ end }}" + _either(after_tool, own.prompt, prompt),
    ]
    return GoTemplate("".join(parts), has_tools=True)


def layout_of(codec: Codec) -> Layout | None:
    """None if the template treats turns differently by their place."""
    between = _Probe(codec).between
    if len(pieces := between([*_EXCHANGE, "user"])) != 4:
        return None
    opening, *turns, prompt = pieces
    longer = between([*_EXCHANGE * 2, "user"])
    if between(["user"]) != [opening, prompt] or longer != [opening, *turns * 2, prompt]:
        return None
    # Where there is no such role, the system message leads the first question.
    system = between(["system", *_EXCHANGE, "user"]) or [opening, "\n\n", *turns, prompt]
    if system[2:] != [*turns, prompt]:
        return None
    return Layout(opening, system[0], system[1], turns[0], turns[1], prompt)


def _calling(count: int, content: str = "") -> list[Message]:
    """An answer with so many calls, and their results. Some templates insist on ids of nine characters."""
    ids = [f"call{number:05d}" for number in range(count)]
    function = {"name": _NAME, "arguments": _ARGUMENTS}
    calls = [{"id": one, "type": "function", "function": function} for one in ids]
    results = [{"role": "tool", "content": _MARK, "tool_call_id": one} for one in ids]
    return [{"role": "assistant", "content": content, "tool_calls": calls}, *results]


def _with_call_marks(text: str) -> str:
    return _with_marks(text, _ARGUMENTS, _CALL_MARK).replace(_NAME, _CALL_MARK)


def _with_marks(text: str, value: Any, mark: str) -> str:
    """In place of that value's JSON, however it is spaced."""
    tokens = re.findall(r'"[^"]*"|\S', json.dumps(value))
    return re.sub(r"\s*".join(map(re.escape, tokens)), mark, text)


def _call_layout(probe: _Probe, layout: Layout) -> CallLayout | None:
    """Ollama reads only calls that are a name and then the arguments as JSON."""
    one = probe.between(["user", *_calling(1), "assistant", "user"])
    last = probe.between(["user", *_calling(1)])
    if len(one) != 7 or len(last) != 5 or not one[1].startswith(layout.before_answer):
        return None
    opening, before_arguments, after_call, after_results = (
        one[1].removeprefix(layout.before_answer),
        *one[2:5],
    )
    closing = ""
    with suppress(UserError):
        closing = _with_call_marks(probe.template.answer_text(_calling(1)[0])).rpartition(_CALL_MARK)[2]
    if "call00000" in "".join(one) or not after_call.startswith(closing):
        return None
    before_results = after_call.removeprefix(closing)
    # A template that allows one call at a time is given several in turn.
    two = probe.between(["user", *_calling(2), "assistant", "user"])
    between, between_results = (two[3], two[6]) if len(two) == 10 else (closing + opening, "\n")
    worded = probe.between(["user", *_calling(1, _MARK), "assistant", "user"])
    after_text = worded[2].removesuffix(opening) if len(worded) == 8 else ""
    return CallLayout(
        after_text,
        opening,
        before_arguments,
        between,
        closing,
        before_results,
        between_results,
        after_results,
        last[-1],
    )


def _head_with_tools(probe: _Probe, layout: Layout) -> str | None:
    """All that comes before the first question. None if the tools are not there, or not as JSON."""
    heads, rest = [], _MARK.join(["", layout.before_answer, layout.after_answer, layout.prompt])
    for system in (["system"], []):
        text = probe.text([*system, *_EXCHANGE, "user"], tools=2)
        if system and not text:
            continue
        is_whole = _TOOL_MARK in (marked := _with_marks(text, _TOOL, _TOOL_MARK))
        marked = marked if is_whole else _with_marks(text, _TOOL["function"], _TOOL_MARK)
        pieces = [_literal(piece) for piece in marked.removesuffix(rest).split(_TOOL_MARK)]
        if not marked.endswith(rest) or len(pieces) != (1 if probe.template.has_learned_tools else 3):
            return None
        if len(pieces) == 3:
            schema = "{{ json . }}" if is_whole else "{{ json .Function }}"
            pieces[1] = "{{ range $at, $_ := .Tools }}" + _either("$at", pieces[1]) + schema + "{{ end }}"
        heads.append("".join(pieces).replace(_MARK, "{{ .System }}"))
    return _either(".System", heads[0] if len(heads) > 1 else heads[0] + "{{ .System }}\n\n", heads[-1])


def _either(condition: str, then: str, otherwise: str = "") -> str:
    return f"{{{{ if {condition} }}}}{then}" + (otherwise and "{{ else }}" + otherwise) + "{{ end }}"


def _literal(text: str) -> str:
    """Braces would open an action, and quotes could close the template."""
    return re.sub(r'[{"]', lambda found: "{{ " + json.dumps(found[0]).replace('\\"', "\\x22") + " }}", text)
