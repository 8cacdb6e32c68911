"""Finds the training, validation and test text behind `--data`."""

import glob
import hashlib
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from parelm.core.errors import UserError
from parelm.core.files import checksum
from parelm.data.decoding import content_suffix
from parelm.data.documents import RECORD_SUFFIXES, TABLE_SUFFIXES, Piece, read_pieces

log = logging.getLogger(__name__)

_DATA_SUFFIXES = (
    ".txt",
    ".text",
    ".md",
    ".rst",
    ".xml",
    ".raw",
    ".tokens",
    *RECORD_SUFFIXES,
    *TABLE_SUFFIXES,
)
_PAPERWORK = re.compile(r"(readme|licen[cs]e)\b", re.IGNORECASE)
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev"), "valid"),
    "test": "test",
}


@dataclass(frozen=True)
class Split:
    """The characters from `start` up to `stop` of the documents in some files."""

    files: tuple[Path, ...]
    text_field: str | None = None
    start: int = 0
    stop: int | None = None

    def pieces(self) -> Iterator[Piece]:
        position = 0
        for piece in read_pieces(self.files, self.text_field):
            if self.stop is not None and position >= self.stop:
                return
            text = piece.text[
                max(0, self.start - position) : None if self.stop is None else self.stop - position
            ]
            if text:
                yield Piece(text, piece.opens_document or position <= self.start)
            position += len(piece.text)

    def first(self, characters: int) -> "Split":
        end = self.start + characters
        return replace(self, stop=end if self.stop is None else min(self.stop, end))

    def fingerprint(self) -> str:
        """Depends on what the files hold, not on where they are."""
        parts = [*map(checksum, self.files), self.text_field, self.start, self.stop]
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def __str__(self) -> str:
        others = len(self.files) - 1
        return f"{self.files[0]} and {others} more" if others else str(self.files[0])


def find_splits(
    data: str,
    valid: str | None = None,
    test: str | None = None,
    text_field: str | None = None,
    hold_out: float = 0.05,
) -> dict[str, Split]:
    """Always `train` and `valid`, and `test` if there is one."""
    files = _group_by_split(data)
    for name, path in (("valid", valid), ("test", test)):
        if path is not None:
            files[name] = list_files(path)
    held_out = {file.resolve() for name in ("valid", "test") for file in files.get(name, [])}
    files["train"] = [file for file in files.get("train", []) if file.resolve() not in held_out]
    if not files["train"]:
        raise UserError(f"{data} holds only validation or test files. Add a file to train on.")
    splits = {name: Split(tuple(found), text_field) for name, found in files.items()}
    if "valid" not in splits:
        splits["train"], splits["valid"] = _hold_out_end(splits["train"], hold_out)
    return splits


def find_scoring_split(data: str, text_field: str | None = None) -> Split:
    """All of a file or glob; of a folder with named splits, the test split or else the validation split."""
    if Path(data).expanduser().is_dir():
        files = _group_by_split(data)
        name = next(name for name in ("test", "valid", "train") if name in files)
        split = Split(tuple(files[name]), text_field)
        log.info("Scoring %s", split)
        return split
    return Split(tuple(list_files(data)), text_field)


def list_files(data: str) -> list[Path]:
    path = Path(data).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        return _data_files_in(path)
    matched = [Path(name) for name in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
    if found := [file for file in matched if file.is_file()]:
        return found
    raise UserError(f"No data at {data}. Give a file, a folder or a quoted glob.")


def _data_files_in(folder: Path) -> list[Path]:
    visible = [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    ]
    found = [
        file for file in visible if content_suffix(file) in _DATA_SUFFIXES and not _PAPERWORK.match(file.name)
    ]
    if not found:
        raise UserError(
            f"{folder} holds no file that ends in {', '.join(_DATA_SUFFIXES)}. "
            f"To read other files as text, give a glob such as '{folder}/**/*.py'."
        )
    if skipped := sorted(set(visible) - set(found)):
        log.warning("Not reading %d file(s) in %s, such as %s", len(skipped), folder, skipped[0].name)
    return found


def _split_named_by(file: Path, root: Path) -> str | None:
    """`valid.txt`, `valid-01.txt`, `wiki.valid.raw`, `wiki_valid.txt` and `valid/a.txt` all name one."""
    folders = file.relative_to(root).parts[:-1] if file.is_relative_to(root) else ()
    stem = re.sub(r"\.[a-z]+(\.(gz|bz2|xz))?$", "", file.name.lower())
    last_word = re.split(r"[._-]", re.sub(r"([._-]?(of-)?\d+)+$", "", stem))[-1]
    words = [*(folder.lower() for folder in folders), last_word]
    return next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), None)


def _group_by_split(data: str) -> dict[str, list[Path]]:
    files, root = list_files(data), Path(data).expanduser()
    if root.is_file():
        return {"train": files}
    while glob.has_magic(str(root)) and not root.is_dir():
        root = root.parent
    groups: dict[str, list[Path]] = {}
    for file in files:
        groups.setdefault(_split_named_by(file, root) or "train", []).append(file)
    for name in ("valid", "test"):
        if name in groups:
            log.info("The %s split is %s", name, Split(tuple(groups[name])))
    return groups


def _hold_out_end(split: Split, share: float) -> tuple[Split, Split]:
    length = sum(len(piece.text) for piece in split.pieces())
    if length == 0:
        raise UserError(f"{split} holds no text. Check --data.")
    boundary = int(length * (1 - share))
    return replace(split, stop=boundary), replace(split, start=boundary)
