"""Texts, lists and objects, as the records of conversations hold them."""

import ast
import json
import math
import re
from typing import Any

from parelm.data.readers.fields import plain, value_of

_TEXT_PARTS = ("text", "input_text", "output_text")
DEEPEST = 100  # Levels of lists and objects. Templates and JSON writers recurse through them.


class BadRecord(Exception):
    """Its text completes a sentence that begins with the record's place."""


class NoChat(BadRecord):
    """Its messages are not between a user and an assistant, so they may be meant as running text."""


class Fields:
    """A record, or a message, that remembers which of its fields were read. Those `set_aside` never are."""

    def __init__(self, record: Any, set_aside: dict[str, Any] | None = None) -> None:
        self.record, self._set_aside = record, set_aside or {}
        self._values: dict[str, Any] = record if isinstance(record, dict) else {}
        self._names = {plain(str(name)): name for name in reversed(self._values)}
        self._read: set[str] = set()
        self.beside_answers: list[tuple[str, Any]] = []  # What the messages that are learned hold.

    def _name(self, usual: tuple[str, ...]) -> str | None:
        """The first that holds something, since a table gives each row the columns of all."""
        found = [self._names[name] for name in usual if name in self._names]
        return next((name for name in found if not is_blank(self._values[name])), next(iter(found), None))

    def get(self, *usual: str) -> Any:
        if (name := self._name(usual)) is None:
            return None
        self._read.add(name)
        return self._values[name]

    def text(self, *usual: str) -> str:
        return text_of(self.get(*usual), str(self._name(usual)))

    def list_of(self, *usual: str) -> list[Any]:
        value = self.get(*usual)
        found = [] if is_blank(value) else parsed(value, f"a field '{usual[0]}'")
        if not isinstance(found, list):
            raise BadRecord(f"has a field '{usual[0]}' that is no list")
        return found

    @property
    def unread(self) -> dict[str, Any]:
        """Those that hold something."""
        left = {name: value for name, value in self._values.items() if name not in self._read}
        return {name: value for name, value in (left | self._set_aside).items() if not is_blank(value)}


def is_blank(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or value == [] or (isinstance(value, str) and value.strip() in ("", "[]"))


def require_shallow(value: Any) -> None:
    level = [value]
    for _ in range(DEEPEST):
        inner = (part.values() if isinstance(part, dict) else part for part in level if _holds_values(part))
        if not (level := [item for items in inner for item in items]):
            return
    raise BadRecord(f"has lists or objects, such as a tool's arguments, nested over {DEEPEST} levels deep")


def _holds_values(value: Any) -> bool:
    return isinstance(value, dict | list | tuple)


def parsed(value: Any, what: str) -> Any:
    """A table's cell holds a list or an object as JSON, or as Python prints it. Some are encoded twice."""
    while isinstance(value, str):
        value = _decoded(value, what)
        require_shallow(value)
    return value


def _decoded(text: str, what: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise BadRecord(f"has {what} that is not valid JSON: {text[:40]!r}")


def text_of(value: Any, name: str) -> str:
    """Of a string, a number, or a list of text parts. `name` is the field's."""
    if isinstance(value, list):
        if sum(not isinstance(part, dict) for part in value) > 1:
            # They may be alternatives, the items of one answer, or pieces of one sentence.
            raise BadRecord(f"has a list as its '{name}', where one text is expected: {str(value)[:40]}")
        return "".join(_text_of_part(part, name) for part in value)
    if isinstance(value, str):
        if re.search("[\ud800-\udfff]", value):
            raise BadRecord("escapes half of a surrogate pair")
        return value
    if is_blank(value):
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    raise BadRecord(f"has {str(value)[:40]} as its '{name}', where text is expected")


def _text_of_part(part: Any, name: str) -> str:
    if not isinstance(part, dict):
        return text_of(part, name)
    kind, text = value_of(part, ("type",)) or "text", value_of(part, ("text", "value"))
    if kind not in _TEXT_PARTS:
        raise BadRecord(f"has a part of type '{kind}', and the model reads only text")
    if text is None:
        raise BadRecord(f"has a part with no text: {str(part)[:40]}")
    return text_of(text, name)
