"""A run that began before 0.8 finds its split by the count of its conversations, so it must get the same ones."""

from typing import Any

from parelm.data.readers.fields import plain

_MEDIA = {"image", "images", "audio", "audios", "video", "videos"}
_OF_RECORDS = _MEDIA | {
    *("messages", "conversation", "conversations", "instruction", "instances", "history", "prompt", "input"),
    *("context", "output", "response", "completion", "system", "system_prompt", "tools", "functions"),
}
_OF_MESSAGES = _MEDIA | {
    *("role", "from", "speaker", "content", "value", "text", "utterance", "name", "tool_call_id", "tools"),
    *("functions", "tool_calls", "function_call", "reasoning_content", "reasoning", "thinking", "weight"),
    *("train", "training", "loss"),
}
_OF_CALLS = {"id", "type", "function", "name", "arguments"}
_OF_PARTS = {"type", "text"}
_TEXTS = {"instruction", "prompt", "input", "context", "output", "response", "completion", "content", "value"}
_ITEMS = dict.fromkeys(("messages", "conversation", "conversations", "prompt", "completion"), _OF_MESSAGES)
_ITEMS |= {"tool_calls": _OF_CALLS, "instances": _OF_RECORDS, "content": _OF_PARTS}


def as_read_before_0_8(record: Any, layout: str | None) -> Any:
    """Without the fields that those releases passed over, and with each list of texts joined."""
    passed_over = {"Alpaca": {"prompt"}, "prompt and completion": {"instruction", "history"}}
    return _narrowed(record, _OF_RECORDS - passed_over.get(str(layout), {"context"}))


def _narrowed(value: Any, known: set[str]) -> Any:
    if not isinstance(value, dict):
        return value
    kept = {name: item for name, item in value.items() if plain(name) in known}
    for name, item in kept.items():
        if isinstance(item, list) and plain(name) in _TEXTS and all(isinstance(part, str) for part in item):
            kept[name] = "".join(item)
        elif isinstance(item, list) and plain(name) in _ITEMS:
            kept[name] = [_narrowed(part, _ITEMS[plain(name)]) for part in item]
    return kept
