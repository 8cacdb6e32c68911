"""Outputs that are written again. We change or delete only the files that we wrote, and nobody has edited."""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from parelm.core.errors import UserError
from parelm.core.files import StoredFormat, atomic, checksum, flush, publish, remove, with_sidecar

log = logging.getLogger(__name__)

LEDGER_FORMAT = StoredFormat("parelm-outputs", 1)
LEDGER, DRAFTS = ".outputs.json", ".outputs.partial"
WEIGHT_SUFFIXES = (".gguf", ".onnx", ".onnx_data", ".npz", ".safetensors")
HTML_COMMENT, HASH_COMMENT = "<!-- {} -->", "# {}"
_BLOCK = 1 << 24  # Bytes.


class Outputs:
    """The files that we wrote in a folder whose lock is held, by their checksums. Any other file is the user's."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._ledger = folder, folder / LEDGER

    def is_ours(self, file: Path) -> bool:
        known = self._checksums().get(self._name(file))
        return known is not None and file.is_file() and checksum(file) in known

    @contextmanager
    def writing(self, target: Path, must_replace: bool = False) -> Iterator[Path]:
        """As `atomic`. Our earlier files at `target` give way, even if the draft has none of their name.

        A file of the user's stays in place of ours. If it holds weights, or with `must_replace`, that is an error,
        since what follows would take it for ours.
        """
        drafts = self._folder / DRAFTS
        remove(drafts)
        (draft := drafts / self._name(target)).parent.mkdir(parents=True)
        try:
            yield draft
            files = {self._folder / file.relative_to(drafts): file for file in files_in(drafts)}
            for place, file in list(files.items()):
                if self._stays(place, file, must_replace):
                    files.pop(place).unlink()
                else:
                    flush(file)
            # The record comes first, so that after a kill both the old file and the new are known as ours.
            self._record(files)
            self.remove(target, but=files)
            for entry in sorted(drafts.iterdir(), reverse=True):  # A graph comes after its data.
                publish(entry, self._folder / entry.name)
        finally:
            remove(drafts)

    def write_text(self, target: Path, text: str, must_replace: bool = False) -> None:
        with self.writing(target, must_replace) as draft:
            draft.write_text(text, encoding="utf-8", newline="")

    def remove(self, target: Path, but: Iterable[Path] = ()) -> None:
        """Deletes our files at or under `target`, and the folders that this leaves empty."""
        for file in {file for path in with_sidecar(target) for file in files_in(path)}.difference(but):
            if self.is_ours(file):
                file.unlink()
                with suppress(OSError):
                    for parent in file.relative_to(self._folder).parents[:-1]:
                        (self._folder / parent).rmdir()

    def adopt(self, files: Iterable[Path]) -> None:
        """Records files that we wrote in another way."""
        self._record({file: file for file in files})

    def _stays(self, place: Path, new: Path, must_replace: bool) -> bool:
        if not place.exists() or self.is_ours(place):
            return False
        holds_weights = place.suffix in WEIGHT_SUFFIXES
        if _is_start_of(place, new) and (holds_weights or place.stat().st_size == new.stat().st_size):
            return False
        if holds_weights or must_replace:
            raise UserError(
                f"{place} is not as this run wrote it, and is left alone. Move it away, then repeat the command."
            )
        log.warning(
            "%s may hold your edits, so it stays. For a new one, delete it and repeat the command", place
        )
        return True

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()

    def _checksums(self) -> dict[str, list[str]]:
        if not self._ledger.is_file():
            return {}
        with LEDGER_FORMAT.reading(self._ledger, "Delete it, then repeat the command.") as ledger:
            return {name: list(known) for name, known in ledger["files"].items()}

    def _record(self, files: dict[Path, Path]) -> None:
        """`files` has each one's place, and where it lies now."""
        known = self._checksums()
        for place, file in files.items():
            known[self._name(place)] = sorted({*known.get(self._name(place), ()), checksum(file)})
        LEDGER_FORMAT.write(self._ledger, {"files": known})


def files_in(path: Path) -> list[Path]:
    return [file for file in (path, *path.rglob("*")) if file.is_file()]


def _is_start_of(copy: Path, whole: Path) -> bool:
    """Nothing is lost by replacing an equal file, or weights whose copying was interrupted."""
    if not copy.is_file():
        return False
    with copy.open("rb") as part, whole.open("rb") as full:
        return all(block == full.read(len(block)) for block in iter(lambda: part.read(_BLOCK), b""))


def may_write_signed(target: Path, comment: str) -> bool:
    """Whether nothing is there, or else a text that `write_signed` wrote and nobody has edited."""
    if not target.is_file():
        return not (target.exists() or target.is_symlink())
    content = target.read_bytes().decode(errors="replace")
    return content == _signed(content[: -len(_signed("", comment))], comment)


def write_signed(target: Path, text: str, comment: str) -> bool:
    """For a single text in a folder of the user's, where no ledger belongs: its last line is its checksum.

    Returns False, and writes nothing, if the file there is the user's.
    """
    if is_free := may_write_signed(target, comment):
        with atomic(target) as draft:
            draft.write_bytes(_signed(text, comment).encode())
    return is_free


def _signed(text: str, comment: str) -> str:
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    return f"{text}\n{comment.format(f'parelm replaces this file only while it is unedited: {digest}')}\n"
