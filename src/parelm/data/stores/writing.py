"""Tokenizes a split into a store."""

import hashlib
import itertools
import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from parelm.core.background import mapped_ahead
from parelm.core.errors import UserError
from parelm.core.files import atomic, checksums_of
from parelm.data.batch import IGNORED
from parelm.data.chat.conversations import Conversation
from parelm.data.chat.encoding import Cuts
from parelm.data.chat.reading import read_conversations
from parelm.data.chat.rendering import ChatTemplate
from parelm.data.labeled.encoding import Columns, LabeledEncoder
from parelm.data.labeled.matching import has_labels, label_names, matched
from parelm.data.labeled.scheme import scheme_of
from parelm.data.readers.records import Record
from parelm.data.sources.splits import Split
from parelm.data.stores.examples import AS_WRITTEN, EXAMPLES_FORMAT, OFFSET_TYPE, ExampleStore, Store
from parelm.data.stores.id_files import IdWriter, id_type
from parelm.data.stores.tokens import Writing, write_store
from parelm.data.task_spec import is_labeled
from parelm.data.tokenizers.base import Codec, Tokenizer
from parelm.data.tokenizers.pairs import Framing

log = logging.getLogger(__name__)

_RECORDS_AT_ONCE = 2048

Example = tuple[list[int], ...]  # x, or x and y.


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
    if split.options.layout == "chats":
        is_held_out = split.spread is not None and not split.spread.rest
        if not (is_held_out or (writing and writing.quiet)):  # Those are parts of files that are checked.
            _check_conversations(split)
        name = f"the part held out of {split}" if is_held_out else str(split)
        template = ChatTemplate(codec)
        return write_chats(folder, items_in(split), template, context, name, writing, scored, is_held_out)
    if not isinstance(codec, Tokenizer):
        raise UserError(
            "A GGUF file is scored on running text or chats only. Give those, or the model's folder."
        )
    if is_labeled(split.options.layout):
        return write_items(
            folder, matched([*items_in(split)], scheme_of(codec)), codec, context, str(split), writing
        )
    keeps_text = scored and split.options.is_paired and not split.holds_ids
    encoder = _Encoder(split, codec, context)
    return _write_examples(folder, str(split), split.records(), encoder, writing or Writing(), keeps_text)


def _check_conversations(split: Split) -> None:
    """Reads whole files, since bad records are accounted for at a file's end, which a part may never reach."""
    layouts = Counter[str]()
    for path in split.files:
        for _ in read_conversations(path, split.options, layouts):
            pass
    found = " and ".join(f"{count:,} as {layout}" for layout, count in layouts.items())
    log.info("Conversations in %s: %s", split, found or "none")


def write_chats(
    folder: Path,
    conversations: Iterable[Conversation],
    template: ChatTemplate,
    context: int | None,
    name: str,
    writing: Writing | None = None,
    scored: bool = True,
    is_held_out: bool = False,
) -> ExampleStore:
    """All of them, as for a task. Rendering is Python's work, which threads would not speed up.

    Losing many to the context is refused, except of a part that `is_held_out`, which is too small to judge by.
    """
    writing = replace(writing or Writing(), enough_tokens=None, workers=0)
    encoder = _ChatEncoder(template, context, writing.context_setting)
    try:
        store = _write_examples(folder, name, iter(conversations), encoder, writing, keeps_text=scored)
    except _NoExamples:
        encoder.cuts.require_some(name)
        raise
    if not (writing.quiet or is_held_out):
        encoder.cuts.require_most(name)
    if (remark := encoder.cuts.remark()) is not None and not writing.quiet:
        log.warning("%s", remark)
    return store


def items_in(split: Split) -> Iterator[Any]:
    """A task's examples, or dialogues, or conversations."""
    return (item for record in split.records() for item in record.source)


def write_items(
    folder: Path,
    items: list[Any],
    tokenizer: Tokenizer,
    context: int,
    name: str,
    writing: Writing | None = None,
    model_labeled: bool = False,
) -> ExampleStore:
    """All of them, because a score on some of a task's examples takes those from all over."""
    whole = replace(writing or Writing(), enough_tokens=None)
    encoder = _TaskEncoder(tokenizer, context, items, model_labeled)
    return _write_examples(folder, name, iter(items), encoder, whole, keeps_text=True)


class _NoExamples(UserError):
    pass


class _Encoded(NamedTuple):
    examples: list[Columns]
    shortened: int = 0
    references: Sequence[Any] = ()


def _named(examples: Iterable[Example]) -> list[Columns]:
    return [dict(zip("xy", example, strict=False)) for example in examples]


class _TaskEncoder:
    dtype = np.dtype("<u4")

    def __init__(self, tokenizer: Tokenizer, context: int, items: list[Any], model_labeled: bool) -> None:
        scheme = scheme_of(tokenizer)
        self._labels = label_names(items, scheme.layout)
        self._encoder = LabeledEncoder(tokenizer, context, self._labels)
        self._origin = {"has_labels": has_labels(items), "model_labeled": model_labeled}
        self.on_cutting = (
            f"%s: %d examples are over {context} tokens, and are cut as the model's own tokenizer cuts them"
            if scheme.from_checkpoint
            else "%s: %d examples were too long, and lost some tokens. Raise data.context"
        )

    def __call__(self, items: list[Any]) -> _Encoded:
        found = self._encoder.examples(items)
        placeless = [item._replace(place="") for item in items]  # A store that is shared should name no path.
        return _Encoded(
            [encoded.columns for encoded in found], sum(encoded.shortened for encoded in found), placeless
        )

    def header(self, names: Iterable[str]) -> dict[str, Any]:
        return {"content": self._encoder.scheme.layout, "labels": self._labels, **self._origin}


class _ChatEncoder:
    on_cutting = ""  # `cuts` says more.

    def __init__(self, template: ChatTemplate, context: int | None, context_setting: str | None) -> None:
        self._template, self._context = template, context
        self.dtype, self.cuts = id_type(template.codec.vocab_size), Cuts(context, context_setting)
        self._used: set[int] = set()

    def __call__(self, conversations: list[Conversation]) -> _Encoded:
        rows = []
        for conversation in conversations:
            found = self._template.rows(conversation, self._context)
            self.cuts.add(conversation, found)
            rows += found
        self._used.update(*(row.ids for row in rows))
        placeless = [row.conversation._replace(place="") for row in rows]
        return _Encoded(_named((row.ids, row.trained) for row in rows), references=placeless)

    def header(self, names: Iterable[str]) -> dict[str, Any]:
        codec = self._template.codec
        added = codec.definition["added_tokens"] if isinstance(codec, Tokenizer) else []
        return {
            "content": "chats",
            "added_ids": [token["id"] for token in added if token["id"] in self._used],
        }


class _Encoder:
    on_cutting = "%s: %d sources and targets were cut. Raise data.pairs.source_length or target_length"

    def __init__(self, split: Split, tokenizer: Tokenizer, context: int) -> None:
        self.tokenizer, self._context, self._split = tokenizer, context, split
        self._framing = Framing(tokenizer, context) if split.options.is_paired else None
        self.dtype = id_type(tokenizer.vocab_size)

    def header(self, names: Iterable[str]) -> dict[str, Any]:
        return {"content": "pairs" if self._framing else "masked" if "y" in names else "sequences"}

    def __call__(self, records: list[Record]) -> _Encoded:
        if self._split.holds_ids:
            return _Encoded(_named(map(self._as_given, records)))
        _, sources, targets = zip(*records, strict=True)
        if self._framing is None:
            return _Encoded(
                _named(row for ids in self.tokenizer.encode_batch(sources) for row in self._framed(ids))
            )
        (xs, cut_xs), (ys, cut_ys) = (
            self._framing.sources(list(sources)),
            self._framing.targets(list(targets)),
        )
        return _Encoded(_named(zip(xs, ys, strict=True)), cut_xs + cut_ys, targets)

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
                found, usual = (
                    self.tokenizer.tokens[token_id] for token_id in (y[0], self._framing.target_begin)
                )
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
    folder: Path,
    split: str,
    records: Iterator[Any],
    encode: _Encoder | _TaskEncoder | _ChatEncoder,
    writing: Writing,
    keeps_text: bool,
) -> ExampleStore:
    dtype = encode.dtype
    batches = iter(lambda: list(itertools.islice(records, _RECORDS_AT_ONCE)), [])
    columns: dict[str, tuple[IdWriter, IdWriter]] = {}
    count = longest = shortened = 0
    with atomic(folder) as draft, ExitStack() as files:
        draft.mkdir()
        references = (
            files.enter_context((draft / AS_WRITTEN).open("w", encoding="utf-8")) if keeps_text else None
        )
        for encoded in mapped_ahead(encode, batches, writing.workers):
            if encoded.examples and not columns:
                for name in encoded.examples[0]:
                    bounds = IdWriter(draft, f"{name}-bounds", OFFSET_TYPE)
                    bounds.write([0])
                    columns[name] = IdWriter(draft, name, dtype, writing.shard_bytes), bounds
            if any(len(example) != len(columns) for example in encoded.examples):
                raise UserError(f"{split} has records with labels and records without. Give one kind.")
            if encoded.examples:
                for name, (ids, bounds) in columns.items():
                    rows = [example[name] for example in encoded.examples]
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
            raise _NoExamples(f"{split} holds no examples. Give more.")
        files.close()
        digests = [writer.digest.digest() for pair in columns.values() for writer in pair]
        header = {
            **encode.header(columns),
            "examples": count,
            "longest": longest,
            "dtype": dtype.str,
            "shards": {name: ids.shards for name, (ids, _) in columns.items()},
            "checksum": hashlib.sha256(b"".join(digests)).hexdigest(),
            **checksums_of(draft, "*.bin", AS_WRITTEN),
        }
        EXAMPLES_FORMAT.write(draft / "examples.json", header)
    if shortened and not writing.quiet:
        log.warning(encode.on_cutting, split, shortened)
    return ExampleStore(folder)
