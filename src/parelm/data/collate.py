"""From stored ids to the batch that a task needs, for training and scoring alike."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from parelm.core.errors import UserError
from parelm.data.batch import IGNORED, Batch, TaskName, padded, real_tokens
from parelm.data.masking import Masker, MaskingConfig
from parelm.data.stores.examples import ExampleStore, Store
from parelm.data.stores.id_files import Ids
from parelm.data.stores.tokens import TokenStore
from parelm.data.task_spec import spec_of
from parelm.data.tokenizers.base import Tokenizer

_NOUNS = {"text": "running text", "sequences": "lines", "masked": "already masked", "chats": "conversations"}


def content_of(store: Store) -> str:
    return "text" if isinstance(store, TokenStore) else store.content


def evenly(numbers: Sequence[int], most: int | None) -> list[int]:
    count = min(len(numbers), most or len(numbers))
    return [numbers[index * len(numbers) // count] for index in range(count)]


class Collator:
    def __init__(
        self,
        task: TaskName,
        store: Store,
        tokenizer: Tokenizer,
        masking: MaskingConfig | None = None,
        answers_only: bool = True,
        packs: bool = True,
    ) -> None:
        content, spec = content_of(store), spec_of(task)
        if content not in (spec.contents if spec.layout is None else (task,)):
            raise UserError(
                f"The data is {_NOUNS.get(content, content)}, which {spec.noun} cannot learn from. Give other "
                "data, another data.layout or another kind of model."
            )
        self._task, self._store, self._tokenizer = task, store, tokenizer
        self._holds_chats, self._answers_only, self._packs = content == "chats", answers_only, packs
        self._labeled = None
        if spec.layout is not None and isinstance(store, ExampleStore):
            self._labeled = spec.layout.batches(store, tokenizer)
        masks_afresh = spec.reads_masks and content != "masked"
        self._masker = Masker(masking or MaskingConfig(), tokenizer) if masks_afresh else None
        # An encoder that was trained between [CLS] and [SEP] needs them around every window.
        self._frame = () if tokenizer.bos_id is None else (tokenizer.bos_id, tokenizer.eos_id)

    def window_length(self, context: int) -> int:
        """The tokens of text in a masked model's window."""
        return max(1, context - len(self._frame))

    def of_windows(self, windows: Sequence[NDArray[np.integer]], generator: np.random.Generator) -> Batch:
        before, after = (np.array(ids, np.int64) for ids in (self._frame[:1], self._frame[1:]))
        return self._masked([np.concatenate([before, window, after]) for window in windows], None, generator)

    def of_examples(self, numbers: Sequence[int], generator: np.random.Generator) -> Batch:
        if self._labeled is not None:
            return self._labeled(numbers, [generator] * len(numbers))
        assert isinstance(self._store, ExampleStore)
        xs, *rest = ([column[number] for number in numbers] for column in self._store.columns)
        if self._holds_chats:
            return self._chats(xs, rest[0])
        if spec_of(self._task).reads_masks:
            return self._masked(xs, rest[0] if rest else None, generator)
        filler, texts = self._tokenizer.pad_id, rest[0] if rest else xs
        inputs, present = padded([row[:-1] for row in texts], filler)
        batch = Batch(inputs, padded([row[1:] for row in texts], IGNORED)[0], present=present)
        if self._task == "seq2seq":
            source, source_present = padded(xs, filler)
            return replace(batch, source=source, source_present=source_present)
        return batch

    def _chats(self, rows: Sequence[NDArray[np.integer]], answers: Sequence[NDArray[np.integer]]) -> Batch:
        inputs, present = padded([row[:-1] for row in rows], self._tokenizer.pad_id)
        targets, _ = padded([row[1:] for row in rows], IGNORED)
        if self._answers_only:
            targets[padded([marks[1:] for marks in answers], 0)[0] == 0] = IGNORED
        # Always with `present`: two batches of one shape may pack differently, and calibration tells them by it.
        return Batch(inputs, targets, present=real_tokens(inputs, present), packable=self._packs)

    def _masked(
        self,
        rows: Sequence[NDArray[np.integer]],
        labels: Sequence[NDArray[np.integer]] | None,
        generator: np.random.Generator,
    ) -> Batch:
        inputs, present = padded(rows, self._tokenizer.pad_id)
        if labels is None:
            assert self._masker is not None
            batch = self._masker(Batch(inputs, inputs, present=present), generator)
        else:
            targets, _ = padded(labels, 0)
            batch = Batch(inputs, targets.masked_fill(targets == 0, IGNORED), present=present)
        if self._task == "replaced":
            return replace(batch, noise=torch.from_numpy(generator.random(inputs.shape, np.float32)))
        return batch

    def scoring_units(self, context: int, max_tokens: int | None) -> Sequence[int]:
        """The windows' starts, or the examples' numbers, for about the first `max_tokens`.

        A task's examples and chats often come sorted, so those are taken from all over, and in order of length.
        """
        store = self._store
        if isinstance(store, TokenStore):
            return range(0, min(len(store), max_tokens or len(store)), self.window_length(context))
        if self._labeled is not None or self._holds_chats:
            units = evenly(
                range(store.count), math.ceil(store.count * (max_tokens or len(store)) / len(store))
            )
            return sorted(units, key=store.lengths.__getitem__)
        totals = store.columns[-1].lengths.cumsum()
        return range(
            store.count if max_tokens is None else min(store.count, int(totals.searchsorted(max_tokens)) + 1)
        )

    def for_scoring(self, units: Sequence[int], context: int) -> Batch:
        """Each unit has random numbers of its own, so that its score does not depend on the batch."""
        if self._labeled is not None:
            return self._labeled(units, [np.random.default_rng([unit]) for unit in units])
        if self._holds_chats:
            return self.of_examples(units, np.random.default_rng(0))
        store, parts = self._store, []
        for unit in units:
            generator = np.random.default_rng([unit])
            if isinstance(store, TokenStore):
                parts.append(
                    self.of_windows([store.ids[unit : unit + self.window_length(context)]], generator)
                )
            else:
                parts.append(self.of_examples([unit], generator))

        def joined(name: str, filler: int) -> tuple[torch.Tensor, torch.Tensor | None]:
            return padded([getattr(part, name)[0] for part in parts], filler)

        inputs, present = joined("inputs", self._tokenizer.pad_id)
        batch = Batch(inputs, joined("targets", IGNORED)[0], present=present)
        if self._task == "seq2seq":
            source, source_present = joined("source", self._tokenizer.pad_id)
            return replace(batch, source=source, source_present=source_present)
        noises = [part.noise[0] for part in parts if part.noise is not None]
        return replace(batch, noise=torch.nn.utils.rnn.pad_sequence(noises, True)) if noises else batch


def in_reading_order(ids: Ids, context: int) -> Iterator[Batch]:
    """One pass in a single row, with every token after the first as a target once."""
    for start in range(0, len(ids) - 1, context):
        window = torch.from_numpy(ids[start : start + context + 1].astype(np.int64))[None]
        yield Batch(window[:, :-1], window[:, 1:], torch.tensor([start]), continues=start > 0)
