"""Compiles a kernel with numba, and keeps the result for later processes if there is a place to."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # Both the installation and the user's home are read-only.
            return numba.njit(**options)(function)

    return decorate
