"""Batches for task models, from rows of ids."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from parelm.data.batch import IGNORED, Batch, padded, real_tokens
from parelm.data.labeled.scheme import UPOS, scheme_of
from parelm.data.tokenizers.base import Tokenizer

if TYPE_CHECKING:
    from parelm.data.stores.examples import ExampleStore

_DRAWS = 32  # For a distractor, of which the first that fits is taken.

Rows = Sequence[Mapping[str, ArrayLike]]


def word_batch(rows: Rows, pad_id: int) -> Batch:
    def column(name: str, filler: int) -> Tensor | None:
        return padded([row[name] for row in rows], filler)[0] if name in rows[0] else None

    inputs, present = padded([row["x"] for row in rows], pad_id)
    tags, values = column("tags", IGNORED), column("values", 0)
    passages, passages_present = (
        padded([row["y"] for row in rows], pad_id) if "y" in rows[0] else (None, None)
    )
    if passages is not None:  # Calibration takes batches of one shape and no padding for alike.
        present = real_tokens(inputs, present)
    return Batch(
        inputs,
        padded([row["labels"] for row in rows], IGNORED)[0],
        present=present,
        source=passages,
        source_present=passages_present,
        values=None
        if values is None
        else torch.from_numpy(values.numpy().astype(np.uint32).view(np.float32)),
        segments=column("segments", 0),
        words=column("words", 0),
        heads=column("heads", 0),
        tags=None if tags is None else tags.masked_fill(tags == len(UPOS), IGNORED),
    )


def reply_batch(rows: Rows, replies: Sequence[ArrayLike], tokenizer: Tokenizer) -> Batch:
    """Each history with a reply and the end token, whose place is in `words`. Only the reply is a target."""
    texts, marks, targets = [], [], []
    for row, reply in zip(rows, map(np.asarray, replies), strict=True):
        history, segments = np.asarray(row["x"], np.int64), np.asarray(row["segments"], np.int64)
        texts.append(np.concatenate([history, reply, [tokenizer.eos_id]]))
        marks.append(np.concatenate([segments, segments[-1].repeat(len(reply)), [0]]))
        targets.append(np.concatenate([[IGNORED] * (len(history) - 1), texts[-1][len(history) :], [IGNORED]]))
    inputs, present = padded(texts, tokenizer.pad_id)
    ends = torch.tensor([[len(text) - 1] for text in texts])
    return Batch(
        inputs, padded(targets, IGNORED)[0], present=present, segments=padded(marks, 0)[0], words=ends
    )


class LabeledBatches:
    """A store numbers its labels in its own way. One that the model lacks becomes 0, so scorers go by name."""

    def __init__(self, store: "ExampleStore", tokenizer: Tokenizer) -> None:
        self._store, self._tokenizer, self._scheme = store, tokenizer, scheme_of(tokenizer)
        numbers = {label: number for number, label in enumerate(self._scheme.labels)}
        self._model_labels = np.array([numbers.get(label, 0) for label in store.labels] or [0])

    def __call__(self, numbers: Sequence[int], generators: Sequence[np.random.Generator]) -> Batch:
        """`generators` has one for each row."""
        rows = map(self._store.row, numbers)
        relabelled = [row | {"labels": self._model_labels[row["labels"]]} for row in rows]
        return word_batch(relabelled, self._tokenizer.pad_id)


class DialogueBatches(LabeledBatches):
    """Each true reply comes with distractors, which are drawn afresh."""

    def __call__(self, numbers: Sequence[int], generators: Sequence[np.random.Generator]) -> Batch:
        rows = [self._store.row(number) for number in numbers]
        others = self._scheme.candidates - 1
        drawn = [
            self._distractor(row, generator)
            for row, generator in zip(rows, generators, strict=True)
            for _ in range(others)
        ]
        wrong = reply_batch([row for row in rows for _ in range(others)], drawn, self._tokenizer)
        assert wrong.segments is not None and wrong.words is not None
        return replace(
            reply_batch(rows, [row["y"] for row in rows], self._tokenizer),
            distractors=torch.stack([wrong.inputs, wrong.segments], 1).unflatten(0, (len(rows), others)),
            distractor_ends=wrong.words.view(len(rows), others),
        )

    @cached_property
    def _alike(self) -> dict[tuple[int, int], list[int]]:
        """The replies of each domain and speaker."""
        segments, groups = self._store.named["segments"], defaultdict(list)
        speakers = segments.ids[segments.lengths.cumsum() - 1].tolist()
        for number, key in enumerate(zip(self._store.named["labels"].ids[:].tolist(), speakers, strict=True)):
            groups[key].append(number)
        return groups

    def _distractor(
        self, row: Mapping[str, NDArray[np.integer]], generator: np.random.Generator
    ) -> ArrayLike:
        """Other words from another dialogue, as far as the domain has them."""
        alike, named = self._alike[int(row["labels"][0]), int(row["segments"][-1])], self._store.named
        differing = None
        for draw in generator.integers(len(alike), size=_DRAWS):
            if not np.array_equal(reply := named["y"][alike[draw]], row["y"]):
                if named["dialogue"][alike[draw]][0] != row["dialogue"][0]:
                    return reply
                differing = reply
        return row["y"] if differing is None else differing
