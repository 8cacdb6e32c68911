"""Files that appear whole or not at all, and that say which format they are in."""

import atexit
import functools
import hashlib
import itertools
import json
import os
import secrets
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock, Timeout

from parelm.core.errors import UserError

StrPath = str | os.PathLike[str]
_REMEMBERED_ABOVE = 1 << 24  # Bytes.
_CLOCK_TICK_SECONDS = 2.0  # Of the coarsest file system's timestamps.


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
        publish(draft, target)
    finally:
        remove(draft)


def published_name(path: Path) -> Path:
    """The target of a draft of `atomic`'s. Any other path is its own."""
    is_draft = path.name.startswith(".") and path.suffix == ".partial"
    return path.with_name(path.stem[1:]) if is_draft else path


def publish(draft: Path, target: Path) -> None:
    """Moves a file or folder into place. A folder that is there already keeps its other entries."""
    if draft.is_dir() and target.is_dir():
        try:
            target.rmdir()  # Only an empty folder goes, and then one rename does it all.
        except OSError:
            # Headers come last, because they mark a folder as whole.
            for entry in sorted(draft.iterdir(), key=lambda entry: entry.suffix == ".json"):
                publish(entry, target / entry.name)
            return
    draft.replace(target)
    flush(target.parent)


def with_sidecar(path: Path) -> list[Path]:
    """A large ONNX graph names a file of weights beside it, which therefore has its final name from the start."""
    return [path, path.with_name(f"{path.name}_data")] if path.suffix.lower() == ".onnx" else [path]


@contextmanager
def new_output(target: Path) -> Iterator[Path]:
    """As `atomic`, for a path that the user named: it is locked, must be new or empty, and nothing is replaced."""
    target = target.resolve()
    clear_abandoned(target.parent)
    with _lock_beside(target):
        _, *sidecars = with_sidecar(target)
        for path in (target, *sidecars):
            require_new_or_empty(path)
        with atomic(target) as draft:
            try:
                yield draft
            except BaseException:
                for sidecar in sidecars:
                    remove(sidecar)
                raise
            _refuse_to_overwrite(draft, target)


@contextmanager
def _lock_beside(target: Path) -> Iterator[None]:
    """Only a kill leaves its file behind."""
    lock_file = target.with_name(f".{target.name}.lock")
    with locked(lock_file, target, "command"):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete an open file, so there filelock does it.
                lock_file.unlink()


def clear_abandoned(folder: Path) -> None:
    """Deletes the drafts and scratch folders that killed commands left there. A living command holds its lock."""
    for lock_file in folder.glob(".?*.lock"):
        target = folder / lock_file.stem[1:]
        with suppress(UserError, OSError):
            if _unfinished_parts(
                target
            ):  # Other programs have lock files too, and those are not even opened.
                with _lock_beside(target):
                    for path in _unfinished_parts(target):
                        remove(path)


def _unfinished_parts(target: Path) -> list[Path]:
    sidecars = [] if target.exists() else with_sidecar(target)[1:]
    return [path for path in (target.with_name(f".{target.name}.partial"), *sidecars) if path.exists()]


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


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A temporary folder, by default in the system's. After a kill, the next one that is made there deletes it."""
    parent = Path(parent or tempfile.gettempdir()).resolve()
    clear_abandoned(parent)
    name = f"parelm-{secrets.token_hex(8)}"
    with _lock_beside(parent / name):
        (scratch := parent / f".{name}.partial").mkdir(mode=0o700)
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)  # Windows cannot delete a file that is still mapped.


def lasting_scratch() -> Path:
    """A new temporary folder, which lasts as long as the process."""
    held = ExitStack()
    atexit.register(held.close)
    return held.enter_context(scratch_folder())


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


def kept_checksum(path: Path) -> str:
    """A large file is read once on a machine, and again only when its inode, size or times have changed."""
    status = path.stat()
    # A file that was written just now could change again without getting a later time.
    if status.st_size <= _REMEMBERED_ABOVE or time.time() - status.st_ctime < _CLOCK_TICK_SECONDS:
        return checksum(path)
    key = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]
    note, version = platformdirs.user_cache_path("parelm") / "checksums" / key, str(version_of(path))
    with suppress(UserError, KeyError):
        return str(read_json(note)[version])
    found = checksum(path)
    with suppress(OSError):  # The home folder may be read-only.
        write_text(note, json.dumps({version: found}))
    return found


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
