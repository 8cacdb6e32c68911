"""Finds the training, validation and test text behind `--data`."""

import hashlib
import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from parelm.core.errors import UserError
from parelm.core.files import checksum
from parelm.data.chat.reading import with_detected_layout
from parelm.data.labeled.classes import as_trained
from parelm.data.labeled.scheme import Dialogue, Example, scheme_of
from parelm.data.readers.documents import Piece, read_pieces
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.records import Record, holds_ids, read_records
from parelm.data.sources.archives import data_root
from parelm.data.sources.finding import files_by_split, list_files
from parelm.data.task_spec import is_labeled, layout_for, reads_rows
from parelm.data.tokenizers.base import Codec, Tokenizer, whole_or_in_pieces

log = logging.getLogger(__name__)


class Spread(NamedTuple):
    """So many of all the records, evenly spaced; or all but those."""

    picked: int
    total: int
    rest: bool = False

    def holds(self, index: int) -> bool:
        return ((index + 1) * self.picked // self.total > index * self.picked // self.total) != self.rest


@dataclass(frozen=True)
class Split:
    """From `start` up to `stop` of what some files hold: in characters of running text, or else in records."""

    files: tuple[Path, ...]
    options: ReadOptions = field(default_factory=ReadOptions)
    start: int = 0
    stop: int | None = None
    spread: Spread | None = None

    @property
    def _filled(self) -> list[Path]:
        return [path for path in self.files if path.stat().st_size]

    @cached_property
    def holds_ids(self) -> bool:
        kinds = {holds_ids(path, self.options): path for path in self._filled}
        if len(kinds) > 1:
            raise UserError(f"{kinds[True]} holds token ids and {kinds[False]} holds text. Give one kind.")
        return True in kinds

    @property
    def is_running_text(self) -> bool:
        return self.options.layout in (None, "text") and not self.holds_ids

    def records(self) -> Iterator[Record]:
        found = itertools.chain.from_iterable(read_records(path, self.options) for path in self._filled)
        if self.spread is not None:
            return itertools.compress(found, map(self.spread.holds, itertools.count()))
        return itertools.islice(found, self.start, self.stop)

    def as_trained(self, tokenizer: Codec, labelled: bool = True) -> "Split":
        """With the fields that a classifier was trained on."""
        if not reads_rows(self.options.layout) or not isinstance(tokenizer, Tokenizer):
            return self
        return replace(
            self, options=as_trained(self.options, self.files[0], scheme_of(tokenizer).fields, labelled)
        )

    def whole(self) -> "Split":
        return Split(self.files, self.options)

    def parted(self, picked: int) -> tuple["Split", "Split"]:
        """So many records, evenly spaced, and the rest."""
        total = max(1, sum(1 for _ in self.records()))
        some, rest = (
            replace(self, spread=Spread(min(picked, total), total, is_rest)) for is_rest in (False, True)
        )
        return some, rest

    def texts(self, most_characters: int | None = None, tags: bool = False) -> Iterator[str]:
        """For a tokenizer to learn from. With `tags`, parts of speech stand for the words."""
        if self.is_running_text:
            part = self if most_characters is None else self.first(most_characters)
            yield from (piece.text for piece in part.pieces())
            return
        if self.holds_ids:
            raise UserError(
                f"{self} holds token ids, from which no tokenizer can be made. Name the one that wrote "
                "them in data.tokenizer, such as {kind: fastbpe, source: CODES, vocabulary: VOCAB}."
            )
        characters = 0
        for _, *parts in self.records():
            texts = list(filter(None, parts))
            if self.options.layout == "chats":
                texts = [message["content"] for message in parts[0][0].messages]
            elif is_labeled(self.options.layout):
                texts = _texts_of(parts[0], tags)
            for text in texts:
                characters += len(text)
                yield from whole_or_in_pieces(text)
            if most_characters is not None and characters >= most_characters:
                return

    def pieces(self) -> Iterator[Piece]:
        position = 0
        for piece in read_pieces(self.files, self.options):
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
        parts = [*map(checksum, self.files), self.options.text_field, self.start, self.stop]
        parts += self.spread or ()
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def __str__(self) -> str:
        others = len(self.files) - 1
        return f"{self.files[0]} and {others} more" if others else str(self.files[0])


def _texts_of(items: list[Example] | list[Dialogue], tags: bool) -> list[str]:
    first = items[0]
    texts = first.turns if isinstance(first, Dialogue) else [" ".join(first.tags if tags else first.words)]
    return [f" {text}" for text in texts]


def find_splits(
    data: str,
    valid: str | None = None,
    test: str | None = None,
    options: ReadOptions | None = None,
    hold_out: float = 0.05,
    is_chat_model: Callable[[], bool] | None = None,
) -> dict[str, Split]:
    """Always `train` and `valid`, and `test` if there is one. With `is_chat_model`, conversations are detected."""
    options = options or ReadOptions()
    files = files_by_split(data, options)
    for name, path in (("valid", valid), ("test", test)):
        if path is not None:
            files[name] = list_files(path, options)
    if is_chat_model is not None:
        options = with_detected_layout([*itertools.chain(*files.values())], options, is_chat_model)
    if is_labeled(options.layout) and valid is None:
        train_on_validation_files(files, data)
    splits = splits_from(files, data, options, hold_out)
    if len(files) > 1:
        log.info("Splits: %s", "; ".join(f"{name} is {splits[name]}" for name in files))
    return splits


def train_on_validation_files(files: dict[str, list[Path]], owner: str) -> None:
    """Where there is no training file, as many published sets come."""
    if "train" not in files and "valid" in files:
        log.warning("%s has no training file, so it trains on %s", owner, files["valid"][0].name)
        files["train"] = files.pop("valid")


def splits_from(
    files: dict[str, list[Path]], data: str, options: ReadOptions, hold_out: float
) -> dict[str, Split]:
    held_out = {file.resolve() for name in ("valid", "test") for file in files.get(name, [])}
    files["train"] = [file for file in files.get("train", []) if file.resolve() not in held_out]
    if not files["train"]:
        raise UserError(f"{data} holds only validation or test files. Add a file to train on.")
    splits = {name: Split(tuple(found), options) for name, found in files.items()}
    if "valid" not in splits:
        splits["train"], splits["valid"] = _hold_out(splits["train"], hold_out)
    return splits


def find_scoring_split(data: str, options: ReadOptions | None = None) -> Split:
    """All of a file or glob; of a folder with named splits, the test split or else the validation split."""
    options = options or ReadOptions()
    if data_root(data).is_dir():
        files = files_by_split(data, options)
        name = next(name for name in ("test", "valid", "train") if name in files)
        split = Split(tuple(files[name]), options)
        log.info("Scoring %s", split)
        return split
    return Split(tuple(list_files(data, options)), options)


def _hold_out(split: Split, share: float) -> tuple[Split, Split]:
    """The end. But classes and conversations often come sorted, so of those it is rows from all over."""
    if split.is_running_text:
        length = sum(len(piece.text) for piece in split.pieces())
    else:
        length = sum(1 for _ in split.records())
    if length == 0:
        raise UserError(f"{split} holds no text. Check --data.")
    if share == 0:
        log.warning("Nothing is held out, so the validation scores are those of the training data")
        return split, split
    boundary = int(length * (1 - share))
    layout = split.options.layout
    # A query's passages lie together, and must stay so.
    if layout == "chats" or (reads_rows(layout) and not layout_for(layout).retrieves):
        return split.parted(length - boundary)[::-1]
    return replace(split, stop=boundary), replace(split, start=boundary)
