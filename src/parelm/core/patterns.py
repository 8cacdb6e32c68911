"""Choosing parameters by name, with shell-style patterns such as `blocks.*.ffn.*`."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

from parelm.core.errors import UserError

T = TypeVar("T")


def matches(name: str, pattern: str) -> bool:
    """A pattern also matches everything inside the module that it names."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def select(names: Collection[str], patterns: Iterable[str], setting: str) -> list[str]:
    """The names that match any pattern. A pattern that matches nothing is taken for a typing mistake."""
    chosen: set[str] = set()
    for pattern in patterns:
        found = [name for name in names if matches(name, pattern)]
        if not found:
            raise UserError(
                f"{setting}: '{pattern}' matches no parameter that it could apply to. Names look like "
                f"{', '.join(list(names)[:3])}; `parelm inspect MODEL` lists them all."
            )
        chosen.update(found)
    return [name for name in names if name in chosen]


def settings_by_name(names: Collection[str], by_pattern: Mapping[str, T], setting: str) -> dict[str, T]:
    """For each name that a pattern matches, the value of the first such pattern."""
    found: dict[str, T] = {}
    for pattern, value in by_pattern.items():
        for name in select(names, [pattern], setting):
            found.setdefault(name, value)
    return found
