"""Sizes past which a file is taken to be broken or hostile, and is refused before it fills the memory or the disk."""

from pathlib import Path
from typing import Any

from parelm.core.errors import UserError

LONGEST_RECORD = 1 << 26  # Characters or bytes: some ten times the longest novel.
MOST_LEVELS = 100  # Of lists and objects in a record. Chat templates and our own code recurse through them.
_MOST_EXPANSION = 500  # Text compresses about 4 to 1, and very repetitive logs 100 to 1.
_HARMLESS_BYTES = 1 << 28


def check_expansion(path: Path, unpacked_bytes: int) -> None:
    if unpacked_bytes > _HARMLESS_BYTES and unpacked_bytes > _MOST_EXPANSION * path.stat().st_size:
        raise UserError(
            f"{path} unpacks to over {_MOST_EXPANSION} times its size. If it is sound, unpack it yourself."
        )


def check_record(place: str, length: int) -> None:
    if length > LONGEST_RECORD:
        raise UserError(
            f"{place} is over {LONGEST_RECORD >> 20} MiB long. Split it, or give such a text as a file of its own."
        )


def is_nested_past(value: Any, levels: int) -> bool:
    level = [value]
    for _ in range(levels + 1):
        if not (nested := [part for part in level if isinstance(part, dict | list | tuple)]):
            return False
        level = [part for outer in nested for part in (outer.values() if isinstance(outer, dict) else outer)]
    return True


def check_nesting(place: str, value: Any) -> None:
    if is_nested_past(value, MOST_LEVELS):
        raise UserError(f"{place} is nested too deeply, by over {MOST_LEVELS} levels. Correct or remove it.")
