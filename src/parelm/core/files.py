"""Files that appear whole or not at all, and that say which format they are in."""

import atexit
import functools
import hashlib
import itertools
import json
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from parelm.core.errors import UserError

StrPath = str | os.PathLike[str]
_REMEMBERED_ABOVE = 1 << 24  # Bytes.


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


def require_new_or_empty(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} already exists. Delete it, or give another name.")


@contextmanager
def locked(lock_file: Path, target: Path, holder: str) -> Iterator[None]:
    """Hold `target` against other processes. The system frees the lock of one that is killed."""
    busy = UserError(f"Another {holder} is using {target}. Wait for it, or give another --out.")
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock_file.touch()
        opened = lock_file.stat()
        lock = FileLock(lock_file).acquire(blocking=False)
    except Timeout:
        raise busy from None
    except OSError as error:
        raise UserError(f"Cannot write to {target}: {error.strerror}. Give another --out.") from None
    with lock:
        # A holder may delete the file as it leaves, and a lock on that file would keep nobody out.
        if not (lock_file.exists() and os.path.samestat(opened, lock_file.stat())):
            raise busy
        yield


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a path at which to build a file or folder; it becomes `target` only if the block succeeds.

    A folder that is there already keeps every entry that the new one does not have.
    """
    target = target.absolute()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.partial")
    remove(draft)  # Left by a killed process.
    try:
        yield draft
        for path in [*(draft.rglob("*") if draft.is_dir() else ()), draft]:
            flush(path)
        _publish(draft, target)
    finally:
        remove(draft)


def published_name(path: Path) -> Path:
    """The target of a draft of `atomic`'s. Any other path is its own."""
    is_draft = path.name.startswith(".") and path.suffix == ".partial"
    return path.with_name(path.stem[1:]) if is_draft else path


def _publish(draft: Path, target: Path) -> None:
    if draft.is_dir() and target.is_dir():
        try:
            target.rmdir()  # Only an empty folder goes, and then one rename does it all.
        except OSError:
            # Headers come last, because they mark a folder as whole.
            for entry in sorted(draft.iterdir(), key=lambda entry: entry.suffix == ".json"):
                _publish(entry, target / entry.name)
            return
    draft.replace(target)
    flush(target.parent)


@contextmanager
def new_output(target: Path) -> Iterator[Path]:
    """As `atomic`, for a path that the user named: it is locked, must be new or empty, and nothing is replaced."""
    target = target.resolve()
    lock_file = target.with_name(f".{target.name}.lock")
    with locked(lock_file, target, "command"):
        try:
            require_new_or_empty(target)
            with atomic(target) as draft:
                yield draft
                _refuse_to_overwrite(draft, target)
        finally:
            with suppress(OSError):  # Windows cannot delete an open file, so there filelock does it.
                lock_file.unlink()


def _refuse_to_overwrite(draft: Path, target: Path) -> None:
    both_folders = draft.is_dir() and target.is_dir()
    needed = [target / entry.name for entry in draft.iterdir()] if both_folders else [target]
    if taken := [path for path in needed if os.path.lexists(path)]:
        names = (target.with_stem(f"{target.stem}-{number}") for number in itertools.count(1))
        spare = draft.rename(next(name for name in names if not os.path.lexists(name)))
        raise UserError(
            f"{taken[0]} appeared while this command ran, and is left as it is. The result is in {spare}."
        )


def link(file: StrPath, name: StrPath) -> None:
    """A hard link takes no room, survives when its folder is copied or uploaded, and needs no privilege on Windows."""
    try:
        os.link(Path(file).resolve(), name)
    except OSError:  # The file system has none, or is another.
        shutil.copyfile(file, name)


def discard(target: Path) -> None:
    """Delete a folder so that a kill never leaves half of it under its own name."""
    doomed = target.with_name(f".{target.name}.discarded")
    remove(doomed)
    target.rename(doomed)
    remove(doomed)


def lasting_scratch() -> Path:
    """A new temporary folder, which lasts as long as the process."""
    scratch = tempfile.mkdtemp(prefix="parelm-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    return Path(scratch).resolve()


def shell_line(*words: StrPath) -> str:
    """A command for the user to paste."""
    return (subprocess.list2cmdline if os.name == "nt" else shlex.join)([os.fspath(word) for word in words])


def write_text(target: Path, text: str) -> None:
    with atomic(target) as draft:
        draft.write_text(text, encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {error}. Restore it from a copy, or make it again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object. Restore it from a copy, or make it again.")
    return content


def size_on_disk(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def version_of(path: Path) -> tuple[int, ...] | None:
    """Changes whenever the file does. None if it is not there."""
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksums_of(folder: Path, *patterns: str) -> dict[str, Any]:
    """An entry for the folder's header, which `verify_checksums` reads."""
    files = sorted(file for pattern in patterns for file in folder.glob(pattern))
    return {"checksums": {file.name: checksum(file) for file in files}}


def verify_checksums(header_path: Path, header: dict[str, Any], remedy: str) -> None:
    """Folders of earlier releases have none."""
    checksums = header.get("checksums", {})
    if not isinstance(checksums, dict):
        raise UserError(f"{header_path} is damaged. {remedy}")
    for name, expected in checksums.items():
        path = header_path.parent / name
        if not path.is_file():
            raise UserError(f"{path} is missing. {remedy}")
        # One command opens a large file several times. A small one may change within one tick of the file clock.
        is_large = path.stat().st_size > _REMEMBERED_ABOVE
        if (_remembered_checksum(path, version_of(path)) if is_large else checksum(path)) != expected:
            raise UserError(
                f"{path} is damaged: it does not match its checksum. {remedy} If you changed it on purpose, delete "
                f"'checksums' from {header_path.name}."
            )


@functools.lru_cache(maxsize=4096)
def _remembered_checksum(path: Path, _version: object) -> str:
    return checksum(path)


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

    @contextmanager
    def reading(self, path: Path, remedy: str) -> Iterator[dict[str, Any]]:
        """The header, once its folder's files are verified. An entry that the block cannot use counts as damage."""
        header = self.read(path)
        verify_checksums(path, header, remedy)
        try:
            yield header
        except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError) as error:
            reason = f"{error} is missing" if isinstance(error, KeyError) else error
            raise UserError(f"{path} is damaged: {reason}. {remedy}") from None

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
