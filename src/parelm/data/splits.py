"""Finds the training, validation and test text behind `--data`."""

import hashlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from parelm.core.errors import UserError
from parelm.core.files import checksum
from parelm.data.documents import Piece, read_pieces
from parelm.data.finding import files_by_split, list_files

log = logging.getLogger(__name__)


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
    files = files_by_split(data)
    for name, path in (("valid", valid), ("test", test)):
        if path is not None:
            files[name] = list_files(path)
    held_out = {file.resolve() for name in ("valid", "test") for file in files.get(name, [])}
    files["train"] = [file for file in files.get("train", []) if file.resolve() not in held_out]
    if not files["train"]:
        raise UserError(f"{data} holds only validation or test files. Add a file to train on.")
    splits = {name: Split(tuple(found), text_field) for name, found in files.items()}
    if len(splits) > 1:
        log.info("Splits: %s", "; ".join(f"{name} is {split}" for name, split in splits.items()))
    if "valid" not in splits:
        splits["train"], splits["valid"] = _hold_out_end(splits["train"], hold_out)
    return splits


def find_scoring_split(data: str, text_field: str | None = None) -> Split:
    """All of a file or glob; of a folder with named splits, the test split or else the validation split."""
    if Path(data).expanduser().is_dir():
        files = files_by_split(data)
        name = next(name for name in ("test", "valid", "train") if name in files)
        split = Split(tuple(files[name]), text_field)
        log.info("Scoring %s", split)
        return split
    return Split(tuple(list_files(data)), text_field)


def _hold_out_end(split: Split, share: float) -> tuple[Split, Split]:
    length = sum(len(piece.text) for piece in split.pieces())
    if length == 0:
        raise UserError(f"{split} holds no text. Check --data.")
    boundary = int(length * (1 - share))
    return replace(split, stop=boundary), replace(split, start=boundary)
