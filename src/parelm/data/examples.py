"""Separate examples as ids on disk: sequences, sequences that are already masked, or pairs."""

import hashlib
import itertools
import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from parelm.core.background import mapped_ahead
from parelm.core.errors import UserError
from parelm.core.files import StoredFormat, atomic
from parelm.data.batch import IGNORED
from parelm.data.id_files import Ids, IdWriter, id_type, open_ids
from parelm.data.pairs import Framing
from parelm.data.records import Record
from parelm.data.splits import Split
from parelm.data.store import TokenStore, Writing, write_store
from parelm.data.tokenizer import Codec, Tokenizer

log = logging.getLogger(__name__)

EXAMPLES_FORMAT = StoredFormat("parelm-examples", 1)
_OFFSET_TYPE = np.dtype("<u8")
_RECORDS_AT_ONCE = 2048

Content = Literal["sequences", "masked", "pairs"]
Example = tuple[list[int], ...]  # x, or x and y.


class Column:
    """Rows of ids, end to end, with the place at which each ends."""

    def __init__(self, folder: Path, name: str, dtype: str, shards: list[int], rows: int) -> None:
        self.ids = open_ids(folder, name, np.dtype(dtype), shards)
        self._bounds = open_ids(folder, f"{name}-bounds", _OFFSET_TYPE, [rows + 1])

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self._bounds[:]).astype(np.int64)

    def __getitem__(self, row: int) -> NDArray[np.integer]:
        start, stop = self._bounds[row : row + 2].tolist()
        return self.ids[start:stop]


class ExampleStore:
    """Of a masked sequence, y holds the labels, with 0 where there is none. Of a pair, it is the target."""

    def __init__(self, folder: Path) -> None:
        header = EXAMPLES_FORMAT.read(folder / "examples.json")
        self.folder = folder
        self.content: Content = header["content"]
        self.checksum: str = header["checksum"]
        self.count: int = header["examples"]
        self.longest: int = header["longest"]
        self.columns = [
            Column(folder, name, header["dtype"], shards, self.count)
            for name, shards in header["shards"].items()
        ]

    def __len__(self) -> int:
        """In tokens, as for running text."""
        return sum(len(column.ids) for column in self.columns[: 2 if self.content == "pairs" else 1])

    def references(self) -> Iterator[str] | None:
        """The targets as they were written, which a tokenizer may not keep. None if they came as ids."""
        path = self.folder / "references.jsonl"
        return map(json.loads, path.read_text(encoding="utf-8").split("\n")[:-1]) if path.exists() else None


Store = TokenStore | ExampleStore


def running_ids(store: Store) -> Ids:
    """Sequences end to end."""
    return store.ids if isinstance(store, TokenStore) else store.columns[0].ids


def open_store(folder: Path) -> Store:
    return ExampleStore(folder) if (folder / "examples.json").is_file() else TokenStore(folder)


def write_split(
    folder: Path,
    split: Split,
    codec: Codec,
    context: int,
    writing: Writing | None = None,
    scored: bool = True,
) -> Store:
    """A split that is `scored` keeps its targets' text too."""
    if split.is_running_text:
        return write_store(folder, split, codec, writing)
    if not isinstance(codec, Tokenizer):
        raise UserError("A GGUF file is scored on running text only. Give that, or the model's folder.")
    return _write_examples(folder, split, _Encoder(split, codec, context), writing or Writing(), scored)


class _Encoded(NamedTuple):
    examples: list[Example]
    shortened: int = 0
    references: tuple[str, ...] = ()


class _Encoder:
    def __init__(self, split: Split, tokenizer: Tokenizer, context: int) -> None:
        self.tokenizer, self._context, self._split = tokenizer, context, split
        self._framing = Framing(tokenizer, context) if split.reading.is_paired else None

    def __call__(self, records: list[Record]) -> _Encoded:
        if self._split.holds_ids:
            return _Encoded([self._as_given(record) for record in records])
        _, sources, targets = zip(*records, strict=True)
        if self._framing is None:
            return _Encoded(
                [row for ids in self.tokenizer.encode_batch(sources) for row in self._framed(ids)]
            )
        (xs, cut_xs), (ys, cut_ys) = (
            self._framing.sources(list(sources)),
            self._framing.targets(list(targets)),
        )
        return _Encoded(list(zip(xs, ys, strict=True)), cut_xs + cut_ys, targets)

    def _framed(self, ids: list[int]) -> list[Example]:
        """A line that is longer than the context becomes several."""
        tokenizer, room = self.tokenizer, max(1, self._context - 2)
        return [
            ([tokenizer.sequence_start_id, *ids[start : start + room], tokenizer.eos_id],)
            for start in range(0, len(ids), room)
        ]

    def _as_given(self, record: Record) -> Example:
        place, x, y = record
        y = y and [0 if label == IGNORED else label for label in y]  # As transformers writes "no label".
        for ids in filter(None, (x, y)):
            if not 0 <= min(ids) <= max(ids) < self.tokenizer.vocab_size:
                raise UserError(
                    f"{place} has ids from {min(ids)} to {max(ids)}, and the tokenizer has "
                    f"{self.tokenizer.vocab_size:,} tokens. Name the tokenizer that wrote it in data.tokenizer."
                )
        if self._framing is not None:
            if y[0] != self._framing.target_begin:
                found, usual = (self.tokenizer.tokens[each] for each in (y[0], self._framing.target_begin))
                raise UserError(
                    f"{place}: the target begins with '{found}', and decoding would begin with '{usual}'. "
                    "Begin every target with one token, and name it in data.pairs.target_begin."
                )
            return self._unpadded(x, least=1), self._unpadded(y, least=2)
        if y is not None and len(x) != len(y):
            raise UserError(
                f"{place} has {len(x)} ids and {len(y)} labels. If it is a pair, train an encoder-decoder on it."
            )
        x = self._unpadded(x, least=2)
        return (x,) if y is None or y[: len(x)] == x else (x, y[: len(x)])

    def _unpadded(self, ids: list[int], least: int) -> list[int]:
        end = len(ids)
        while end > least and ids[end - 1] == 0 == self.tokenizer.pad_id:
            end -= 1
        return ids[: end + (self.tokenizer.eos_id == 0)]  # Where the end token pads, the first is the end.


def _write_examples(
    folder: Path, split: Split, encode: _Encoder, writing: Writing, scored: bool
) -> ExampleStore:
    records, dtype = split.records(), id_type(encode.tokenizer.vocab_size)
    batches = iter(lambda: list(itertools.islice(records, _RECORDS_AT_ONCE)), [])
    columns: dict[str, tuple[IdWriter, IdWriter]] = {}
    count = longest = shortened = 0
    with atomic(folder) as draft, ExitStack() as files:
        draft.mkdir()
        references = None
        if scored and split.reading.is_paired and not split.holds_ids:
            references = files.enter_context((draft / "references.jsonl").open("w", encoding="utf-8"))
        for encoded in mapped_ahead(encode, batches, writing.workers):
            for name in "xy"[: len(encoded.examples[0])] if encoded.examples and not columns else ():
                bounds = IdWriter(draft, f"{name}-bounds", _OFFSET_TYPE)
                bounds.write([0])
                columns[name] = IdWriter(draft, name, dtype, writing.shard_bytes), bounds
            if any(len(example) != len(columns) for example in encoded.examples):
                raise UserError(f"{split} has records with labels and records without. Give one kind.")
            for (ids, bounds), rows in zip(
                columns.values(), zip(*encoded.examples, strict=True), strict=False
            ):
                bounds.write(len(ids) + np.cumsum(list(map(len, rows))))
                ids.write(list(itertools.chain.from_iterable(rows)))
                longest = max(longest, *map(len, rows))
            count, shortened = count + len(encoded.examples), shortened + encoded.shortened
            if references is not None:
                references.writelines(json.dumps(text) + "\n" for text in encoded.references)
            if (
                count
                and writing.enough_tokens
                and min(len(ids) for ids, _ in columns.values()) > 2 * writing.enough_tokens
            ):
                break
        if count == 0:
            raise UserError(f"{split} holds no examples. Give more.")
        files.close()
        digests = [writer.digest.digest() for pair in columns.values() for writer in pair]
        header = {
            "content": "pairs" if split.reading.is_paired else "masked" if "y" in columns else "sequences",
            "examples": count,
            "longest": longest,
            "dtype": dtype.str,
            "shards": {name: ids.shards for name, (ids, _) in columns.items()},
            "checksum": hashlib.sha256(b"".join(digests)).hexdigest(),
        }
        EXAMPLES_FORMAT.write(draft / "examples.json", header)
    if shortened:
        log.warning(
            "%s: %d sources and targets were cut. Raise data.pairs.source_length or target_length",
            split,
            shortened,
        )
    return ExampleStore(folder)
