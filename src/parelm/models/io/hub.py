"""Finds a Hugging Face model by name or folder, and explains why one cannot be had."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from parelm.core.errors import UserError
from parelm.core.files import read_json
from parelm.core.trust import TRUST_REMEDY, trusts_remote_code
from parelm.models.hf import quiet_transformers, require_sane_sizes

HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>\w[\w./-]*))?")
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


class Location(NamedTuple):
    name: str  # A hub name, or a folder's path.
    revision: str | None
    is_folder: bool


def locate(source: str) -> Location:
    """A folder comes first, so one may have an @ in its name."""
    folder, on_hub = Path(source).expanduser(), HUB_NAME.fullmatch(source)
    if folder.is_dir() or on_hub is None:
        return Location(str(folder), None, is_folder=True)
    return Location(on_hub["name"], on_hub["revision"], is_folder=False)


@contextmanager
def explaining_failures(source: str) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # The hub client, its HTTP library and transformers each have their own.
        raise UserError(_explanation(source, error)) from None


def _explanation(source: str, error: Exception) -> str:
    from huggingface_hub import errors

    if "trust_remote_code" in str(error):
        return f"{source} needs Python code of its own to load. {TRUST_REMEDY}"
    place = locate(source)
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, errors.GatedRepoError):
            return f"{place.name} is gated. Accept its terms at https://huggingface.co/{place.name}, then {_LOG_IN}."
        if isinstance(cause, errors.RepositoryNotFoundError):
            return f"The hub has no public model {place.name}. Check the name; for a private one, {_LOG_IN}."
        if isinstance(cause, errors.RevisionNotFoundError):
            return f"{place.name} has no revision '{place.revision}'. Give a branch, a tag or a commit after the @."
        cause = cause.__cause__ or cause.__context__
    reason = (str(error).strip() or type(error).__name__).splitlines()[0]
    remedy = "Check its files" if place.is_folder else "Check the name and the network, or give a folder"
    return f"Cannot load '{source}' with transformers: {reason}\n{remedy}."


def pretrained_settings(source: str) -> dict[str, Any]:
    require_sane_sizes(json_file(source, "config.json"), f"The config.json of {source}")
    return from_pretrained(quiet_transformers().AutoConfig, source).to_dict()


def from_pretrained(loader: Any, source: str, **options: Any) -> Any:
    """`loader.from_pretrained`, for a source as the user wrote it."""
    place = locate(source)
    revision = {"revision": place.revision} if place.revision else {}
    with explaining_failures(source):
        return loader.from_pretrained(
            place.name, trust_remote_code=trusts_remote_code(), **revision, **options
        )


def pretrained_file(source: str, name: str) -> Path | None:
    """One of a model's files, downloaded if need be, or None if it has no such file."""
    place = locate(source)
    with explaining_failures(source):
        found = quiet_transformers().utils.cached_file(
            place.name, name, revision=place.revision, _raise_exceptions_for_missing_entries=False
        )
    return None if found is None else Path(found)


def json_file(source: str, name: str, kind: type = dict) -> Any:
    """The contents of one of a model's files: an object, or a list. Empty if it has no such file."""
    if (path := pretrained_file(source, name)) is None:
        return kind()
    if kind is dict:
        return read_json(path)
    with explaining_failures(source):
        return kind(json.loads(path.read_bytes()))


def weight_files(source: str) -> list[Path]:
    """Of a model that has been loaded, and so downloaded."""
    config = pretrained_file(source, "config.json")
    assert config is not None
    return weight_files_in(config.parent)


def weight_files_in(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (whole := folder / name).is_file():
            return [whole]
        if (index := folder / f"{name}.index.json").is_file():
            return sorted({folder / shard for shard in read_json(index)["weight_map"].values()})
    return []
