"""Reads an answer as JSON, so that two can be compared by their values."""

import json
import re
from decimal import Decimal
from typing import Any, NamedTuple

# What a template or a prompt puts around JSON: <tool_call>, [TOOL_CALLS], a code fence.
_WRAPPER = re.compile(r"\s*(?:(<[^<>\s]*>|\[[A-Z_]+\]|```(?:json)?)\s*)?")
_DECODER = json.JSONDecoder(parse_float=Decimal)


class JsonAnswer(NamedTuple):
    values: list[Any]
    wrappers: frozenset[str]


def as_json(text: str) -> JsonAnswer | None:
    """None unless it is one or more objects or arrays, with nothing but wrappers around them."""
    values, wrappers, at = [], set(), 0
    while at < len(text):
        found = _WRAPPER.match(text, at)
        assert found is not None
        if found.end() > at:
            wrappers.add(found[1])
            at = found.end()
            continue
        if text[at] not in "{[":
            return None
        try:
            value, at = _DECODER.raw_decode(text, at)
            values.append(_comparable(value))
        except (ValueError, ArithmeticError, RecursionError):
            return None
    return JsonAnswer(values, frozenset(wrappers - {None})) if values else None


def _comparable(value: Any) -> Any:
    """In Python `True == 1`, and in JSON they differ."""
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_comparable, value))
    return (value,) if isinstance(value, bool) else value
