"""Finds a Hugging Face model by name or folder, and explains why one cannot be had."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from parelm.core.errors import UserError
from parelm.core.trust import TRUST_REMEDY, trusts_remote_code
from parelm.models.hf import (
    quiet_transformers,
)


@contextmanager
def explaining_failures(source: str) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # The hub client, its HTTP library and transformers each have their own.
        if "trust_remote_code" in str(error):
            raise UserError(f"{source} needs Python code of its own to load. {TRUST_REMEDY}") from None
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        remedy = (
            "Check its files" if Path(source).is_dir() else "Check the name and the network, or give a folder"
        )
        raise UserError(f"Cannot load '{source}' with transformers: {reason}\n{remedy}.") from None


def pretrained_settings(source: str) -> dict[str, Any]:
    with explaining_failures(source):
        return (
            quiet_transformers()
            .AutoConfig.from_pretrained(source, trust_remote_code=trusts_remote_code())
            .to_dict()
        )


def from_pretrained(loader: Any, source: str, **options: Any) -> Any:
    """`loader.from_pretrained`, for a source as the user wrote it."""
    with explaining_failures(source):
        return loader.from_pretrained(source, trust_remote_code=trusts_remote_code(), **options)


def pretrained_file(source: str, name: str) -> Path | None:
    """One of a model's files, downloaded if need be, or None if it has no such file."""
    with explaining_failures(source):
        found = quiet_transformers().utils.cached_file(
            source, name, _raise_exceptions_for_missing_entries=False
        )
    return None if found is None else Path(found)
