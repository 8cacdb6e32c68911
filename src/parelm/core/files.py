"""Files that appear whole or not at all, and that say which format they are in."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parelm.core.errors import UserError

StrPath = str | os.PathLike[str]


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def flush(path: Path) -> None:
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def require_new_or_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists. Name a new folder, or delete that one.")


def _draft_of(target: Path) -> Path:
    return target.with_name(f".{target.name}.partial")


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a path at which to build a file or folder; it becomes `target` only if the block succeeds."""
    target = target.absolute()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_of(target)
    remove(draft)  # Left by a killed process.
    try:
        yield draft
        for path in [*(draft.rglob("*") if draft.is_dir() else ()), draft]:
            flush(path)
        if draft.is_dir() and target.is_dir():
            discard(target)
        draft.replace(target)
        flush(target.parent)
    finally:
        remove(draft)


def discard(target: Path) -> None:
    """Delete a folder so that a kill never leaves half of it under its own name."""
    doomed = target.with_name(f".{target.name}.discarded")
    remove(doomed)
    target.rename(doomed)
    remove(doomed)


def write_text(target: Path, text: str) -> None:
    with atomic(target) as draft:
        draft.write_text(text, encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}. Restore it from a copy, or make it again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object. Restore it from a copy, or make it again.")
    return content


def size_on_disk(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class NewerFormatError(UserError):
    """The file is sound, but a later release wrote it."""


@dataclass(frozen=True)
class StoredFormat:
    """A JSON file that heads something users keep. Every version up to `version` must stay readable."""

    name: str
    version: int

    def stamp(self, content: dict[str, Any]) -> dict[str, Any]:
        return {"format": self.name, "format_version": self.version, **content}

    def write(self, path: Path, content: dict[str, Any]) -> None:
        write_text(path, json.dumps(self.stamp(content), indent=2) + "\n")

    def read(self, path: Path) -> dict[str, Any]:
        return self.check(read_json(path), path)

    def check(self, content: dict[str, Any], path: Path) -> dict[str, Any]:
        version = content.get("format_version")
        if content.get("format") != self.name or not isinstance(version, int):
            raise UserError(f"{path} is not a {self.name} file. Check the path.")
        if version > self.version:
            raise NewerFormatError(
                f"{path} has {self.name} format {version}, and this release reads up to "
                f"{self.version}. Upgrade parelm."
            )
        return content
