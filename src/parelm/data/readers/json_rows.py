"""Reads JSON records one at a time, whether they come a line each or as one array."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from parelm.core.errors import UserError
from parelm.data.readers.decoding import BLOCK_SIZE, read_blocks, read_lines
from parelm.data.readers.limits import LONGEST_RECORD, MOST_LEVELS, check_nesting, check_record

_SPACE = re.compile(r"\s*")
_ARRAY = re.compile(r'\s*\[\s*[{"\[\]]')
_LONGEST_LITERAL = 16  # An error this near the end of what has been read may only be a token that goes on.


def read_json_records(path: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    is_array = _is_one_array(read_blocks(path, encoding))
    return _from_array(path, encoding) if is_array else _from_lines(path, encoding)


def _is_one_array(blocks: Iterator[str]) -> bool:
    """As against an array on each line, where a bracket ends the first line and another begins the second."""
    text = next((block.lstrip() for block in blocks if block.strip()), "")
    if not _ARRAY.match(text):
        return False
    for _ in range(LONGEST_RECORD // BLOCK_SIZE):
        if "\n" in text.rstrip() or not (more := next(blocks, "")):
            break
        text = text[max(0, len(text.rstrip()) - 1) :] + more
    first, _, rest = text.partition("\n")
    return not (first.rstrip().endswith("]") and rest.lstrip().startswith("["))


def _checked(place: str, content: Any, text: str) -> Any:
    if text.count("{") + text.count("[") > MOST_LEVELS:
        check_nesting(place, content)
    return content


def _broken(place: str, error: Exception) -> UserError:
    reason = "it is nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", error)
    return UserError(
        f"{place} is not JSON ({reason}). Give one whole object on each line, or one array of them."
    )


def _from_lines(path: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(read_lines(path, encoding), start=1):
        if line.strip():
            place = f"{path}, line {number}"
            try:
                content = json.loads(line)
            except (ValueError, RecursionError) as error:
                if line.strip() == "{":
                    raise _broken(place, ValueError("its object goes on over several lines")) from None
                raise _broken(place, error) from None
            yield place, _checked(place, content, line)


class _Cursor:
    """A place in a file, of which only the record at hand is held."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path, self._blocks = path, read_blocks(path, encoding)
        self._text, self._at, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        """Twice as much each time, so that a long record is not parsed over and over."""
        held = self._text[self._at :]
        check_record(self.place, len(held))
        more = "".join(itertools.islice(self._blocks, 1 + (len(held) >> 16)))
        self._text, self._at = held + more, 0
        return bool(more)

    def takes(self, character: str) -> bool:
        """Whether that comes next, after any space. The end of the file is ''."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._move_to(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                break
        found = self._text[self._at : self._at + 1] == character
        self._at += found * len(character)
        return found

    def value(self) -> Any:
        while True:
            try:
                content, end = json.JSONDecoder().raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                unfinished = "Unterminated" in error.msg or error.pos + _LONGEST_LITERAL > len(self._text)
                lines = self._text.count("\n", self._at, error.pos)
                if not (unfinished and self._read_more()):
                    raise _broken(f"{self._path}, line {self._line + lines}", error) from None
            except (ValueError, RecursionError) as error:
                raise _broken(self.place, error) from None
            else:
                _checked(self.place, content, self._text[self._at : end])
                self._move_to(end)
                return content


def _from_array(path: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    cursor = _Cursor(path, encoding)
    cursor.takes("[")
    for number in itertools.count(1):
        if cursor.takes("]"):
            break
        if number > 1 and not cursor.takes(","):
            raise _broken(cursor.place, ValueError("a comma or the closing bracket is missing"))
        cursor.takes("")
        yield f"{cursor.place} (record {number})", cursor.value()
    if not cursor.takes(""):
        raise _broken(cursor.place, ValueError("more follows the array"))
