"""A run that began before 0.7 must find its data as it was read then, or it could not resume."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_IS_LENIENT = ContextVar("is_lenient", default=False)


def is_lenient() -> bool:
    """Whether a repeated header counts as a row, and records under an unknown suffix as prose."""
    return _IS_LENIENT.get()


@contextmanager
def reading_leniently(is_wanted: bool) -> Iterator[None]:
    token = _IS_LENIENT.set(is_wanted)
    try:
        yield
    finally:
        _IS_LENIENT.reset(token)
