"""The batches of one stage: for training, for calibration, and for methods that search."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from parelm.compression.base import MethodSetting
from parelm.core.clock import Clock
from parelm.core.devices import batch_items
from parelm.core.errors import UserError
from parelm.data.batch import Batch
from parelm.data.collate import Collator, content_of, in_reading_order
from parelm.data.sources.tasks import Episodes
from parelm.data.stores.examples import ExampleStore, Store
from parelm.data.stores.tokens import TokenStore
from parelm.data.streams import (
    STREAMS,
    Examples,
    Interleaved,
    OpenedWindows,
    Opening,
    Sampling,
    SeparateDialogues,
    Stream,
    TwoLengths,
    Unlabeled,
)
from parelm.data.swapping import SwappingCollator
from parelm.data.task_spec import is_labeled, spec_of
from parelm.models.base import LanguageModel
from parelm.models.hf import HuggingFaceModel, expects_begin_token
from parelm.models.native.electra import Electra
from parelm.runner.corpus import Corpus
from parelm.training.config import TrainingConfig

_CALIBRATION_BATCH_TOKENS = 2048
_SORTED_BATCH_TOKENS = 256
_MOST_VALIDATION_TOKENS = 32_768
_SHORTEST_REPLAY = 32
_SHORT_WINDOWS_IN_ONE = 4


def _joined_batches(batches: int, device: torch.device) -> int:
    """How many of a CPU's calibration batches a device takes as one, so that its own come out about equal."""
    most = round(batch_items(device, _CALIBRATION_BATCH_TOKENS) / _CALIBRATION_BATCH_TOKENS)
    return math.ceil(batches / math.ceil(batches / most))


@dataclass(frozen=True)
class StageData:
    stage: TrainingConfig
    model: LanguageModel
    corpus: Corpus
    context: int
    replay_share: float = 0.0

    def stream(self, seed: int) -> Stream:
        if (meta := self.stage.meta) is not None:
            streams = {name: self.task_stream(name, store, seed) for name, store in self.corpus.tasks.items()}
            return Episodes(streams, meta.tasks_in_step(len(streams)), meta.batches, seed)
        carries = self.model.carries_state and isinstance(self.corpus.train, TokenStore)
        # Contiguous rows carry state from one batch to the next, so accumulation simply reads further along.
        sampling = self.stage.sampling or ("contiguous" if carries else "windows")
        stream = self._stream(self.corpus.train, sampling, self.stage.batch_size, seed)
        if self.stage.short_windows:
            stream = TwoLengths(stream, self._in_short_windows(sampling, seed), self.stage.short_windows)
        if (unlabeled := self.corpus.unlabeled) is not None and self.stage.objective.uses_unlabeled():
            others = Unlabeled(self._stream(unlabeled, sampling, self.stage.batch_size, seed + 1))
            total = others.batches_per_epoch + stream.batches_per_epoch
            return Interleaved(stream, others, others.batches_per_epoch / total)
        if self.corpus.replay is None or not self.replay_share:
            return stream
        if sampling == "contiguous":
            raise UserError("data.replay cannot work with contiguous sampling. Set sampling=windows.")
        if not (objective := self.stage.objective).works_in_episodes():
            raise UserError(f"data.replay cannot work with {objective.kind}. Drop one of them.")
        return Interleaved(stream, self._replayed(self.corpus.replay, seed), self.replay_share)

    def _in_short_windows(self, sampling: Sampling, seed: int) -> Stream:
        """They cost less attention, and make a small batch a fairer sample of the text."""
        train, length = self.corpus.train, self.context // _SHORT_WINDOWS_IN_ONE
        if self.model.task != "causal" or not isinstance(train, TokenStore) or sampling == "contiguous":
            raise UserError(
                "short_windows is for a causal model on running text, without contiguous sampling. Drop it."
            )
        if length < 2:
            raise UserError(f"A context of {self.context} is too short to divide. Drop short_windows.")
        rows = _SHORT_WINDOWS_IN_ONE * self.stage.batch_size
        return replace(self, context=length)._stream(train, sampling, rows, seed)

    def _replayed(self, replay: Store, seed: int) -> Stream:
        """In windows as long as the other rows, so that each step costs about the same."""
        length = min(self.context, max(_SHORTEST_REPLAY, self._row_length))
        try:
            return replace(self, context=length)._stream(replay, "windows", self.stage.batch_size, seed)
        except UserError as error:
            raise UserError(f"data.replay: {error}") from None

    @property
    def _row_length(self) -> int:
        train = self.corpus.train
        return self.context if isinstance(train, TokenStore) else max(1, len(train) // train.count)

    def task_stream(self, name: str, store: Store, seed: int, in_episodes: bool = True) -> Stream:
        try:
            own_seed = zlib.crc32(f"{seed}/{name}".encode())
            if (
                in_episodes
                and self.stage.meta
                and isinstance(store, ExampleStore)
                and store.content == "dialogues"
            ):
                collator = Collator(self.model.task, store, self.corpus.tokenizer)
                return SeparateDialogues(
                    store, collator, self.stage.batch_size, own_seed, self.stage.meta.batches
                )
            return self._stream(store, self.stage.sampling or "windows", self.stage.batch_size, own_seed)
        except UserError as error:
            raise UserError(f"Task '{name}': {error}") from None

    def clock(self, stream: Stream, fit_steps: int | None = None) -> Clock:
        return self.stage.clock(stream.batches_per_epoch, fit_steps, len(self.corpus.tasks))

    def _stream(self, train: Store, sampling: Sampling, rows: int, seed: int) -> Stream:
        tokenizer, task = self.corpus.tokenizer, self.model.task
        answers_only, pack = self.stage.train_on == "answers", self.stage.pack
        collator = Collator(task, train, tokenizer, self.stage.masking, answers_only, pack)
        if self.stage.swap_values and train is not self.corpus.replay:
            collator = SwappingCollator(train, tokenizer, answers_only, pack, self.stage.swap_values)
        if (task != "causal" or isinstance(train, ExampleStore)) and (
            sampling == "contiguous" or self.stage.fresh_starts
        ):
            raise UserError(
                "Contiguous sampling and fresh_starts are for causal models on running text. Drop them."
            )
        if isinstance(train, ExampleStore):
            return Examples(train, collator, rows, seed, sampling == "random", sorts=not self._packs(train))
        length = collator.window_length(self.context) if spec_of(task).reads_masks else self.context
        stream = STREAMS[sampling](train.ids, length, rows, seed)
        share = 1.0 if expects_begin_token(self.model, tokenizer) else self.stage.fresh_starts
        stream.opening = Opening(tokenizer.start_id, share)
        stream.collator = collator if spec_of(task).reads_masks else None
        return stream

    def _packs(self, train: ExampleStore) -> bool:
        can_pack = isinstance(self.model, HuggingFaceModel) and self.model.packs(train.longest)
        return train.content == "chats" and self.stage.pack and can_pack

    def method_setting(self, clock: Clock, seed: int) -> MethodSetting:
        train, valid, model = self.corpus.train, self.corpus.held_out["valid"], self.model
        length, bos_id = self._row_length, self.corpus.tokenizer.bos_id

        def held_out() -> Iterator[Batch]:
            assert isinstance(valid, TokenStore)
            return (batch.to(model.device) for batch in in_reading_order(valid.ids, self.context))

        def drawn(tokens: int) -> Iterator[Batch]:
            # A task's examples go in batches of like length, or else the padding would outweigh them.
            sorts = is_labeled(model.task) or content_of(train) == "chats"
            pads = sorts and not (isinstance(train, ExampleStore) and self._packs(train))
            rows = max(1, min(tokens, _SORTED_BATCH_TOKENS if pads else _CALIBRATION_BATCH_TOKENS) // length)
            if not pads:
                rows *= _joined_batches(math.ceil(tokens / rows / length), model.device)
            stream = self._stream(train, "windows", rows, seed)
            if model.task == "causal" and isinstance(train, TokenStore) and bos_id is not None:
                stream = OpenedWindows(train.ids, self.context, rows, seed, bos_id)
            moved = (next(stream).to(model.device) for _ in range(math.ceil(tokens / rows / length)))
            return map(model.replaced, moved) if isinstance(model, Electra) else moved

        def examples() -> Iterator[Batch]:
            collator = Collator(model.task, valid, self.corpus.tokenizer)
            units = collator.scoring_units(self.context, _MOST_VALIDATION_TOKENS)
            rows = max(1, _CALIBRATION_BATCH_TOKENS // length)
            for start in range(0, len(units), rows):
                yield collator.for_scoring(units[start : start + rows], self.context).to(model.device)

        return MethodSetting(
            clock,
            validation_batches=held_out if isinstance(valid, TokenStore) else None,
            validation_examples=examples if is_labeled(model.task) else None,
            calibration_batches=drawn,
        )
