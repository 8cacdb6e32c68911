"""Whether the user has chosen to run the code that comes with a Hugging Face model."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

# In the environment, so that the worker processes of a run inherit it.
_VARIABLE = "PARELM_TRUST_REMOTE_CODE"
TRUST_REMEDY = "If you have read that code and trust it, add --trust-remote-code."


def trusts_remote_code() -> bool:
    return os.environ.get(_VARIABLE) == "1"


@contextmanager
def trust_remote_code() -> Iterator[None]:
    """Inside this block, a model that brings its own Python code is loaded, and that code runs."""
    before, os.environ[_VARIABLE] = os.environ.get(_VARIABLE, "0"), "1"
    try:
        yield
    finally:
        os.environ[_VARIABLE] = before
