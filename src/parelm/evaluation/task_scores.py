"""Scores for every task: masked tokens, replaced tokens, targets, and next tokens in separate lines."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from parelm.core.errors import UserError
from parelm.core.group import ALONE, Group
from parelm.data.batch import IGNORED, Batch, is_annotation
from parelm.data.chat.packing import CPU_PASS_TOKENS
from parelm.data.chat.rendering import ChatTemplate
from parelm.data.collate import Collator, content_of, evenly
from parelm.data.labeled.annotation import scheme_of
from parelm.data.masking import require_mask_token
from parelm.data.stores.examples import ExampleStore, Store
from parelm.data.stores.tokens import TokenStore
from parelm.data.tokenizers.base import Tokenizer
from parelm.data.tokenizers.pairs import Framing
from parelm.evaluation.annotation_scores import ClassScores, SpanScores, TreeScores, score_annotations
from parelm.evaluation.chat_scores import ChatScores, attempt, questions_in, scored_losses, with_attempts
from parelm.evaluation.dialogue_scores import DialogueScores, Turn, judge, score_dialogues, turns_of
from parelm.evaluation.perplexity import Scores, check_windows, perplexity_of, score
from parelm.inference.annotate import Annotated, annotate
from parelm.inference.beam_search import beam_search
from parelm.inference.reply import reply_to
from parelm.models.io.folder import Bundle
from parelm.models.native.electra import Electra
from parelm.models.task_model import DialogueModel
from parelm.runtimes.base import BATCH_TOKENS, Runtime
from parelm.runtimes.pytorch import TorchRuntime

_SOURCES_AT_ONCE = 64
REPORTED_REPLIES = 300  # They are decoded one at a time.

T = TypeVar("T")


@dataclass(frozen=True)
class MaskedScores:
    """Of the positions that show the mask token."""

    loss: float
    perplexity: float
    accuracy: float
    tokens: int
    context: int


@dataclass(frozen=True)
class DetectionScores:
    loss: float  # The discriminator's, a position.
    accuracy: float
    recall: float  # The share of replaced tokens that it caught.
    precision: float
    auc: float
    replaced: float  # The share of tokens that were.
    generator_loss: float  # As a masked model's loss.
    tokens: int
    context: int


@dataclass(frozen=True)
class TargetScores:
    loss: float  # Of the reference targets, a token.
    perplexity: float
    tokens: int
    pairs: int
    bleu: float | None = None  # None where nothing was decoded, as in validation.
    chrf: float | None = None
    beams: int | None = None


AnyScores = (
    Scores
    | MaskedScores
    | DetectionScores
    | TargetScores
    | ClassScores
    | SpanScores
    | TreeScores
    | DialogueScores
)


@dataclass(frozen=True)
class Scorer:
    """Scores any model of a task on one store. Masks and draws are fixed, so all models meet the same."""

    store: Store
    tokenizer: Tokenizer
    context: int
    max_tokens: int | None = None
    batch_size: int | None = None
    beams: int | None = None  # With these, targets are also decoded and compared with their references.
    group: Group = ALONE
    decoded_replies: int = 0  # Of a dialogue model, for BLEU; or a chat model's answers, for exact match.

    def __call__(self, runtime: Runtime, electra: Electra | None = None) -> AnyScores:
        """A discriminator in a file needs the `electra` model whose generator replaces tokens."""
        if runtime.task == "causal" and isinstance(self.store, TokenStore):
            return score(
                runtime, self.store, self.context, None, self.max_tokens, False, self.batch_size, self.group
            )
        check_windows(runtime, self.context, None, False)
        check_lengths(self.store, runtime.max_context)
        if is_annotation(runtime.task):
            return self._dialogues(runtime) if runtime.task == "dialogues" else self._annotations(runtime)
        if runtime.task == "replaced":
            return self._detection(runtime, electra or electra_of(runtime))
        if runtime.task == "masked":
            losses, right = self._over_batches(runtime, lambda batch: self._at_masks(runtime, batch))
            loss = _mean(losses)
            return MaskedScores(loss, perplexity_of(loss), _mean(right), len(losses), self.context)
        if content_of(self.store) == "chats":
            return self._chats(runtime)
        return self._lines(runtime) if runtime.task == "causal" else self._targets(runtime)

    def opening(self, runtime: Runtime, tokens: int) -> Batch:
        """The first batch, of about so many tokens."""
        collator = Collator(runtime.task, self.store, self.tokenizer)
        return collator.for_scoring(collator.scoring_units(self.context, tokens), self.context)

    def _of_each_batch(self, runtime: Runtime, work: Callable[[Batch, Sequence[int]], T]) -> list[T]:
        """`work` is also told which windows or examples the batch holds."""
        collator = Collator(runtime.task, self.store, self.tokenizer)
        units = collator.scoring_units(self.context, self.max_tokens)
        longest = self.store.longest if isinstance(self.store, ExampleStore) else self.context
        tokens = 2 * CPU_PASS_TOKENS if content_of(self.store) == "chats" else BATCH_TOKENS
        rows = self.batch_size or max(1, tokens // longest)
        parts = (units[start : start + rows] for start in range(0, len(units), rows))
        return self.group.divided(lambda part: work(collator.for_scoring(part, self.context), part), parts)

    def _over_batches(self, runtime: Runtime, work: Callable[[Batch], tuple[Tensor, ...]]) -> list[Tensor]:
        results = self._of_each_batch(runtime, lambda batch, _: work(batch))
        return [torch.cat(parts) for parts in zip(*results, strict=True)]

    @cached_property
    def items(self) -> list[Any]:
        """A task's examples, or its replies as a dialogue and a turn, in the store's order."""
        assert isinstance(self.store, ExampleStore)
        found = self.store.items()
        return turns_of(found, scheme_of(self.tokenizer)) if self.store.content == "dialogues" else found

    def _annotations(self, runtime: Runtime) -> ClassScores | SpanScores | TreeScores:
        assert isinstance(runtime.codec, Tokenizer)
        scheme = scheme_of(runtime.codec)

        def work(batch: Batch, units: Sequence[int]) -> list[tuple[int, Annotated]]:
            return list(
                zip(
                    units, annotate(runtime, scheme, batch, [self.items[unit] for unit in units]), strict=True
                )
            )

        units, found = zip(*itertools.chain(*self._of_each_batch(runtime, work)), strict=True)
        return score_annotations(scheme.layout, [self.items[unit] for unit in units], found)

    def turns_to_decode(self) -> list[Turn]:
        if not self.decoded_replies:
            return []
        units = Collator("dialogues", self.store, self.tokenizer).scoring_units(self.context, self.max_tokens)
        return [self.items[unit] for unit in evenly(sorted(units), self.decoded_replies)]

    def _dialogues(self, runtime: Runtime) -> DialogueScores:
        assert isinstance(runtime, TorchRuntime) and isinstance(runtime.model, DialogueModel)
        model = runtime.model
        parts = self._of_each_batch(
            runtime, lambda batch, units: list(zip(units, judge(model, batch), strict=True))
        )
        units, judged = zip(*itertools.chain(*parts), strict=True)
        reply = functools.partial(reply_to, Bundle(model, self.tokenizer, self.context))
        return score_dialogues([self.items[unit] for unit in units], judged, self.turns_to_decode(), reply)

    def _at_masks(self, runtime: Runtime, batch: Batch) -> tuple[Tensor, Tensor]:
        shown = batch.inputs == require_mask_token(self.tokenizer)
        return _losses_and_hits(runtime, replace(batch, targets=batch.targets.masked_fill(~shown, IGNORED)))

    def _detection(self, runtime: Runtime, electra: Electra) -> DetectionScores:
        generator = TorchRuntime(Bundle(electra.generator, self.tokenizer, self.context))

        def work(batch: Batch) -> tuple[Tensor, ...]:
            shown = replaced_by(electra, batch)
            labels = shown.targets[shown.targets != IGNORED]
            return runtime.predictions(shown), labels, self._at_masks(generator, batch)[0]

        log_probs, labels, generator_losses = self._over_batches(runtime, work)
        odds, replaced = log_probs[:, 1] - log_probs[:, 0], labels == 1
        return DetectionScores(
            loss=_mean(-log_probs.gather(1, labels[:, None])),
            accuracy=_mean((odds > 0) == replaced),
            recall=_mean(odds[replaced] > 0),
            precision=_mean(replaced[odds > 0]) if (odds > 0).any() else 0.0,
            auc=area_under_curve(odds[replaced], odds[~replaced]),
            replaced=_mean(replaced),
            generator_loss=_mean(generator_losses),
            tokens=len(labels),
            context=self.context,
        )

    def _chats(self, runtime: Runtime) -> ChatScores:
        attempts = []
        if self.decoded_replies:
            units = Collator("causal", self.store, self.tokenizer).scoring_units(
                self.context, self.max_tokens
            )
            questions = questions_in([self.items[unit] for unit in sorted(units)], self.decoded_replies)
            template = ChatTemplate(runtime.codec, self.tokenizer)
            attempts = [attempt(runtime, template, question) for question in questions]
        return with_attempts(self._lines(runtime), attempts)

    def _lines(self, runtime: Runtime) -> Scores:
        def work(batch: Batch) -> tuple[Tensor, Tensor]:
            return scored_losses(runtime, batch), batch.targets[batch.targets != IGNORED]

        losses, targets = self._over_batches(runtime, work)
        size = max(1, np.take([len(token) for token in runtime.codec.token_bytes], targets.numpy()).sum())
        loss = _mean(losses)
        bits = loss * len(losses) / math.log(2) / float(size)
        return Scores(loss, perplexity_of(loss), bits, len(losses), self.context, self.context)

    def _targets(self, runtime: Runtime) -> TargetScores:
        losses, _ = self._over_batches(runtime, lambda batch: _losses_and_hits(runtime, batch))
        pairs = len(
            Collator("seq2seq", self.store, self.tokenizer).scoring_units(self.context, self.max_tokens)
        )
        scores = TargetScores(_mean(losses), perplexity_of(_mean(losses)), len(losses), pairs)
        if self.beams is None:
            return scores
        import sacrebleu

        found, references = self.decoded(runtime, pairs, self.beams)
        bleu = sacrebleu.BLEU(force=True).corpus_score(found, [references]).score
        return replace(
            scores, bleu=bleu, chrf=sacrebleu.corpus_chrf(found, [references]).score, beams=self.beams
        )

    def decoded(self, runtime: Runtime, pairs: int, beams: int) -> tuple[list[str], list[str]]:
        """The model's targets for the first sources, and the references."""
        assert isinstance(self.store, ExampleStore)
        (sources, targets), framing = self.store.columns, Framing(self.tokenizer, self.context)
        order, found = np.argsort(sources.lengths[:pairs], kind="stable").tolist(), [""] * pairs
        longest = min(framing.target_length, 2 * self.store.longest)  # Ends a model that repeats itself.
        for start in range(0, pairs, _SOURCES_AT_ONCE):
            numbers = order[start : start + _SOURCES_AT_ONCE]
            paths = beam_search(
                runtime, [sources[number].tolist() for number in numbers], framing, longest, beams
            )
            for number, path in zip(numbers, paths, strict=True):
                found[number] = self.tokenizer.decode(path).strip()
        stored = (self.tokenizer.decode(targets[number].tolist()).strip() for number in range(pairs))
        references = itertools.islice(self.store.references() or stored, pairs)
        return found, list(map(str.lower, references) if self.tokenizer.lowercases else references)


def check_lengths(store: Store, max_context: int | None) -> None:
    if isinstance(store, ExampleStore) and max_context is not None and store.longest > max_context:
        raise UserError(
            f"The data has an example of {store.longest} tokens, and the model has only {max_context} "
            "positions. Raise the model's max_length, split the example, or lower the lengths in data.pairs."
        )


def replaced_by(electra: Electra, masked: Batch) -> Batch:
    """On the CPU, where every runtime takes its input."""
    return electra.replaced(masked.to(electra.device)).to(torch.device("cpu"))


def electra_of(runtime: Runtime) -> Electra:
    if not (isinstance(runtime, TorchRuntime) and isinstance(runtime.model, Electra)):
        raise UserError(
            "This file holds a discriminator and no generator to test it against. Score its folder."
        )
    return runtime.model


def area_under_curve(positives: Tensor, negatives: Tensor) -> float:
    """The chance that a positive scores above a negative. A tie counts half."""
    ranked = negatives.sort().values
    below = torch.searchsorted(ranked, positives) + torch.searchsorted(ranked, positives, right=True)
    return _mean(below) / 2 / len(negatives) if len(negatives) else math.nan


def _losses_and_hits(runtime: Runtime, batch: Batch) -> tuple[Tensor, Tensor]:
    log_probs, wanted = runtime.predictions(batch), batch.targets[batch.targets != IGNORED]
    return -log_probs.gather(1, wanted[:, None])[:, 0], log_probs.argmax(1) == wanted


def _mean(values: Tensor) -> float:
    return float(values.double().mean())
