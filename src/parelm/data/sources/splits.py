"""Finds the training, validation and test text behind `--data`."""

import hashlib
import itertools
import logging
import sys
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from parelm.core.errors import UserError, warn_once
from parelm.core.files import checksum
from parelm.data.chat.reading import with_detected_layout
from parelm.data.labeled.row_fields import as_trained, require_label_field
from parelm.data.labeled.scheme import Dialogue, Example, scheme_of
from parelm.data.readers.documents import Piece, read_pieces
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.records import Record, holds_ids, read_records
from parelm.data.sources.archives import data_root
from parelm.data.sources.finding import files_by_split, list_files
from parelm.data.sources.holding_out import Mask, Selection, Spread, from_all_over, from_the_end, text_key
from parelm.data.task_spec import is_labeled, layout_for, reads_rows
from parelm.data.tokenizers.base import Codec, Tokenizer, whole_or_in_pieces

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    """From `start` up to `stop` of what some files hold: in characters of running text, or else in records.

    With a `spread`, only the records or documents that it holds count.
    """

    files: tuple[Path, ...]
    options: ReadOptions = field(default_factory=ReadOptions)
    start: int = 0
    stop: int | None = None
    spread: Spread | Selection | None = None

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
        for found in self.texts_by_record(most_characters, tags):
            yield from [found] if isinstance(found, str) else found

    def texts_by_record(
        self, most_characters: int | None = None, tags: bool = False
    ) -> Iterator[str | list[str]]:
        """A piece of running text, or the texts of one record."""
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
            characters += sum(map(len, texts))
            yield [piece for text in texts for piece in whole_or_in_pieces(text)]
            if most_characters is not None and characters >= most_characters:
                return

    def pieces(self) -> Iterator[Piece]:
        position, document = 0, -1
        for piece in read_pieces(self.files, self.options):
            document += piece.opens_document
            if self.spread is not None and not self.spread.holds(document):
                continue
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
        parts += self.spread.fingerprint if isinstance(self.spread, Selection) else self.spread or ()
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
    require_label_field([*itertools.chain(*files.values())], options)
    if is_chat_model is not None:
        options = with_detected_layout([*itertools.chain(*files.values())], options, is_chat_model)
    if is_labeled(options.layout) and valid is None:
        train_on_validation_files(files, data)
    splits = splits_from(files, data, options, hold_out)
    if len(files) > 1:
        warn_once("Splits: " + "; ".join(f"{name} is {splits[name]}" for name in files), logging.INFO)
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
    else:
        split = Split(tuple(list_files(data, options)), options)
    require_label_field(split.files, options)
    return split


def _hold_out(split: Split, share: float) -> tuple[Split, Split]:
    """What is trained on, and what is held out."""
    parts = _hold_out_text(split, share) if split.is_running_text else _hold_out_records(split, share)
    if parts is None:
        reason = "" if share == 0 else f", because {split} has too few different texts"
        log.warning("Nothing is held out%s, so the scores are those of the training data", reason)
    return parts or (split, split)


def _boundary(split: Split, length: int, share: float) -> int:
    if length == 0:
        raise UserError(f"{split} holds no text. Check --data.")
    return int(length * (1 - share))


def _selected(split: Split, held_out: Mask) -> tuple[Split, Split] | None:
    if not held_out.any():
        return None
    train, valid = (
        replace(split, spread=Selection(held_out.tobytes(), is_rest)) for is_rest in (True, False)
    )
    return train, valid


def _hold_out_text(split: Split, share: float) -> tuple[Split, Split] | None:
    """The end, or whole documents from there if some have copies."""
    keys, lengths = array("q"), array("q")
    for text, opens_document in split.pieces():
        if opens_document:
            keys.append(0)
            lengths.append(0)
        # Case and spacing are part of what a language model learns.
        keys[-1], lengths[-1] = hash((keys[-1], text.strip())), lengths[-1] + len(text)
    length = sum(lengths)
    boundary = _boundary(split, length, share)
    if share == 0:
        return None
    divided = int(np.cumsum(lengths).searchsorted(min(boundary, length - 1), "right"))
    has_copies = keys[divided] in keys[divided + 1 :] or np.isin(keys[divided:], keys[:divided]).any()
    if has_copies and not split.options.before_0_8:
        return _selected(split, from_the_end(keys, length - boundary, lengths))
    return replace(split, stop=boundary), replace(split, start=boundary)


def _hold_out_records(split: Split, share: float) -> tuple[Split, Split] | None:
    """The end. But classes and conversations often come sorted, so of those it is rows from all over."""
    layout, keys, classes = split.options.layout, array("q"), list[str]()
    has_classes = is_labeled(layout) and layout_for(layout).has_classes
    for record in split.records():
        keys.append(_key_of(record, layout))
        if has_classes:
            classes.append(sys.intern("|".join(record.source[0].labels)))
    boundary = _boundary(split, len(keys), share)
    if share == 0:
        return None
    # Queries about one passage lie together, and should stay so.
    is_spread = layout == "chats" or (reads_rows(layout) and not layout_for(layout).retrieves)
    wanted = len(keys) - boundary
    if not split.options.before_0_8:
        return _selected(
            split, from_all_over(keys, wanted, classes) if is_spread else from_the_end(keys, wanted)
        )
    return (
        split.parted(wanted)[::-1]
        if is_spread
        else (replace(split, stop=boundary), replace(split, start=boundary))
    )


def _key_of(record: Record, layout: str | None) -> int:
    """Of what a model is given, whatever it is to answer. A query is one text with all its passages."""
    if layout != "chats" and not is_labeled(layout):
        return text_key(record.source) if isinstance(record.source, str) else hash(tuple(record.source))
    first = record.source[0]
    if layout == "chats":
        return text_key(*(message["content"] for message in first.messages if message["role"] != "assistant"))
    if isinstance(first, Dialogue):
        return text_key(*first.turns)
    return text_key(*(first.words[:1] if layout_for(layout).retrieves else first.words))


def without_copies(rest: Split, some: Split) -> Split:
    """`rest` and `some` are what `parted` gave. The copies stay if there is nothing else to score."""
    assert some.spread is not None
    keys = np.array([_key_of(record, rest.options.layout) for record in rest.whole().records()])
    is_taken = np.isin(keys, keys[list(map(some.spread.holds, range(len(keys))))])
    return rest if is_taken.all() else replace(rest, spread=Selection(is_taken.tobytes(), rest=True))
