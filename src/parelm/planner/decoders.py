"""The job for a causal model, or a task model of our own: its vocabulary, its shape, and how it is trained."""

import bisect
import functools
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from parelm.compression.base import Phase
from parelm.compression.stack import phase_reached, sharing_weights
from parelm.core.errors import UserError
from parelm.core.units import format_bytes
from parelm.data.sources.splits import Split
from parelm.data.tokenizers.base import Tokenizer
from parelm.data.tokenizers.learning import can_learn_tokens
from parelm.data.tokenizers.training import TokenizerConfig
from parelm.data.tokenizers.trimming import trim_tokenizer
from parelm.models.io.folder import Bundle
from parelm.models.surgery.vocabulary import trim_to
from parelm.planner.file_size import (
    CHOICES,
    SAFE_CHOICES,
    FileFormat,
    UnreachableSize,
    fast_choices,
    fast_four_bits_and_up,
    least_tensor_bytes,
    overhead_bytes,
)
from parelm.planner.measure import WINDOW, Counts, DataFacts, typical_weight
from parelm.planner.schedule import TEACHER, Job, Pruning, Stage, Training
from parelm.planner.shapes import PruningPlan, pruning_plans
from parelm.recipes.budget import BudgetConfig
from parelm.runner.vocabulary import Trim, changed_as, fitted_to_text

log = logging.getLogger(__name__)

_EMBEDDING_SHARE = 1 / 3  # The most of the file that a trimmed vocabulary may take.
_NARROW_EMBEDDING_SHARE = 1 / 5  # A narrow model has two rows for each token, with more bits in them.
_LEARNED_SHARE = 0.2  # Of the trimmed vocabulary, at most.
# With less than this share of its blocks' weights a model is as good as trained anew, and so can learn new tokens.
_RETRAINED_BELOW = 1 / 3
# With fewer trained tokens than one for so many parameters, a smaller model would have learned more in the time.
_MOST_PARAMETERS_PER_TOKEN = 50
# Of the blocks' weights that would fit. To get down to fewer, pruning would lose more than their training gains.
_LEAST_TRAINABLE = 1 / 5
# In more, a model memorizes its text and gets worse on new text.
_LABEL_EPOCHS = 4
# With more, a rare word is a token that training never shows, and that the model cannot learn to copy.
_COPYING_TOKENS = 6000
# A swapped value can only be copied. The others keep the inputs natural.
_SWAPPED_SHARE = 0.5
_AMPLE_TOKENS = 200_000  # The labels of fewer could not make up for what the full learning rate erases.


@dataclass(frozen=True)
class Sizing:
    bundle: Bundle  # Of the chosen shape and vocabulary. Its values mean nothing.
    unpruned: Bundle  # Of that vocabulary.
    pruning: PruningPlan
    tokens: TokenizerConfig  # How that vocabulary is made.
    overhead: int  # The bytes of the file that are no quantized matrix's.
    reason: str = ""

    def least(self, formats: list[str]) -> int:
        """The file's size with each matrix in the smallest of these."""
        return self.overhead + least_tensor_bytes(self.bundle.model, formats)

    @property
    def is_retrained(self) -> bool:
        kept, whole = (Counts.of(bundle.model).in_blocks for bundle in (self.bundle, self.unpruned))
        return kept < _RETRAINED_BELOW * whole


def trainable_parameters(work: float, data: DataFacts) -> float | None:
    """The most that `work`, in parameters times tokens, can train: on enough tokens for each, or for all the epochs."""
    if not work:
        return None  # Nothing would be trained, so pruning further would only lose more.
    enough = math.sqrt(work / _MOST_PARAMETERS_PER_TOKEN / data.trained_share)
    return work / min(enough, _LABEL_EPOCHS * max(1, data.tokens))


def choose_size(
    original: Bundle,
    size: int,
    file_format: FileFormat,
    text: Split | None = None,
    may_narrow: bool = False,
    trainable: Callable[[Tokenizer], float | None] = lambda _: None,
    copies: bool = False,
) -> Sizing:
    """Quantization alone if that is enough; then trimming to the `text`, if there is one; then pruning.

    A pruned model has the largest shape that fits the bytes and has at most the `trainable` parameters. If its
    answers are `copies` from its inputs, it gets a vocabulary for that.
    """

    def sized(bundle: Bundle, plan: PruningPlan, trim: Trim = None, **gains: Any) -> Sizing:
        shaped = replace(bundle, model=plan.shape_of(bundle.model)) if plan else bundle
        return Sizing(
            shaped,
            bundle,
            plan,
            TokenizerConfig(kind="model", trim=trim, **gains),
            overhead_bytes(shaped, file_format),
        )

    whole = sized(original, PruningPlan())
    # A specialist is retrained, so it loses less by pruning than by the formats of two and three bits.
    if whole.least((CHOICES if text is None else SAFE_CHOICES)[file_format]) <= size:
        return replace(whole, reason="It fits by quantization alone.")
    plans = pruning_plans(original.model, may_narrow)
    formats = (SAFE_CHOICES if plans[-1] else CHOICES)[file_format]
    bare = None if text is None else _without_words(original)
    smallest = sized(bare or original, plans[-1], None if bare is None else bare.tokenizer.vocab_size)
    if smallest.least(formats) > size:
        least = min(smallest.least(formats), whole.least(CHOICES[file_format] if text is None else formats))
        raise _unreachable(original, size, least, file_format, may_trim=text is None)
    if bare is not None and text is not None:
        fewest, all_tokens = bare.tokenizer.vocab_size, original.tokenizer.vocab_size
        token_bytes = (whole.least(formats) - sized(bare, plans[0]).least(formats)) / (all_tokens - fewest)
        share = _NARROW_EMBEDDING_SHARE if plans[-1].width else _EMBEDDING_SHARE
        spare = min((size - smallest.least(formats)) / 2, share * size)
        tokenizer, trim = _vocabulary(original.tokenizer, text, fewest + int(spare / token_bytes))
        whole = sized(_trimmed(original, tokenizer), plans[0], trim)
    if whole.least(formats) <= size:
        return replace(whole, reason="It fits by quantization, once the tokens that the data lacks are gone.")

    # A pruned model is sized for four bits, at which it loses next to nothing and runs fastest.
    usual, trim = fast_four_bits_and_up() if file_format == "gguf" else formats, whole.tokens.trim

    def pruned(tokenizer: Tokenizer | None = None, trim: Trim = trim, **gains: Any) -> Sizing:
        start = (
            whole
            if tokenizer is None
            else sized(_trimmed(original, tokenizer, True), plans[0], trim, **gains)
        )
        plan, reason = _largest_shape(start, plans, size, usual, trainable(start.bundle.tokenizer))
        return replace(sized(start.unpruned, plan, trim, **gains), reason=reason)

    if copies and text is not None and trim is not None:
        trim = min(_COPYING_TOKENS, whole.bundle.tokenizer.vocab_size)
        gains = {"spaces_last": can_learn_tokens(original.tokenizer), "fixed_parts": True}
        tokenizer = changed_as(TokenizerConfig(kind="model", trim=trim, **gains), original.tokenizer, text)
        if (candidate := pruned(tokenizer, trim, **gains)).least(formats) <= size:
            return candidate
    chosen = pruned()
    if may_narrow and chosen.is_retrained and trim is not None and can_learn_tokens(original.tokenizer):
        assert text is not None
        learn = math.ceil(_LEARNED_SHARE * whole.bundle.tokenizer.vocab_size)
        candidate = pruned(fitted_to_text(whole.bundle.tokenizer, text, None, learn), learn=learn)
        chosen = candidate if candidate.least(formats) <= size else chosen
    return chosen if chosen.least(formats) <= size else replace(smallest, reason=chosen.reason)


def _largest_shape(
    whole: Sizing, plans: list[PruningPlan], size: int, formats: list[str], most: float | None
) -> tuple[PruningPlan, str]:
    """With the reason for it."""

    @functools.cache
    def measured(index: int) -> tuple[int, Counts]:
        model = plans[index].shape_of(whole.bundle.model)
        return whole.overhead + least_tensor_bytes(model, formats), Counts.of(model)

    def first(holds: Callable[[int], bool]) -> int:
        return min(bisect.bisect_left(range(len(plans)), True, key=holds), len(plans) - 1)

    fitting = chosen = first(lambda index: measured(index)[0] <= size)
    if most is not None and measured(fitting)[1].working > most:
        fewest = _LEAST_TRAINABLE * measured(fitting)[1].in_blocks
        chosen = first(
            lambda index: measured(index)[1].working <= most or measured(index)[1].in_blocks <= fewest
        )
    limit = (
        f"fits {format_bytes(size)}"
        if chosen <= fitting
        else "the time can train. More --minutes would keep more"
    )
    return plans[max(chosen, fitting)], f"It is pruned to the largest shape that {limit}."


def _unreachable(
    original: Bundle, size: int, least: int, file_format: str, may_trim: bool
) -> UnreachableSize:
    hint = " --specialize can go lower." if may_trim and _without_words(original) else ""
    if phase_reached(original.model) > Phase.RESTRUCTURE:
        hint = " A pruned or quantized model cannot be pruned again, so to go lower start from its original."
    return UnreachableSize.naming(file_format, size, least, hint)


def _trimmed(bundle: Bundle, tokenizer: Tokenizer, has_learned: bool = False) -> Bundle:
    return trim_to(replace(bundle, model=sharing_weights(bundle.model)), tokenizer, has_learned)


def _without_words(bundle: Bundle) -> Bundle | None:
    """With only bytes and special tokens, or None if this vocabulary cannot be trimmed."""
    with suppress(UserError):
        tokenizer = trim_tokenizer(bundle.tokenizer, [], None)
        if tokenizer.vocab_size < bundle.tokenizer.vocab_size:
            return _trimmed(bundle, tokenizer)
    return None


def _vocabulary(tokenizer: Tokenizer, text: Split, most: int) -> tuple[Tokenizer, Trim]:
    used = fitted_to_text(tokenizer, text, "used")
    return (used, "used") if used.vocab_size <= most else (fitted_to_text(tokenizer, text, most), most)


def decoder_job(
    source: str,
    original: Bundle,
    sizing: Sizing,
    data: DataFacts | None,
    budget: BudgetConfig,
    file_format: FileFormat,
    in_domain: bool,
    fresh_starts: bool,
) -> Job:
    """`in_domain` says that the original has more to teach a specialist than the data has by itself."""
    counts, student = Counts.of(original.model), Counts.of(sizing.bundle.model)
    is_causal, is_chats = original.model.task == "causal", data is not None and data.is_chats
    row_tokens = min(WINDOW, original.context) if data is None else data.row_tokens
    # A task model has learned from this data already, so it is the best teacher of its pruned self.
    learns_labels = budget.specialize and is_causal
    may_narrow = learns_labels and data is not None and data.teaches_language
    gptq: dict[str, Any] = {
        "kind": "gptq",
        "size": budget.size - sizing.overhead,
        "choices": _formats(sizing, budget, file_format, is_fast=may_narrow and sizing.is_retrained),
        "together": file_format == "onnx",
    }
    # Some prompts begin with the BOS token, which a text of few documents would hardly show.
    common: Stage = {} if is_chats else {"fresh_starts": 0.5 if fresh_starts else 0.0}
    job = Job(source, counts, student, data, row_tokens, {"methods": [gptq]}, common=common)
    if not (sizing.pruning or learns_labels):
        return replace(job, generates=is_causal and data is not None)

    # A file of chats is small, and needs steps more than large ones.
    batch = functools.partial(
        Training, step_tokens=440 if is_chats else 1024, fewest_rows=4 if is_chats else 1
    )
    swapping = {"swap_values": _SWAPPED_SHARE} if data is not None and data.quotes else {}
    removed = 1 - student.working / counts.working if sizing.pruning else 0.0
    if budget.replay or (learns_labels and sizing.pruning and not is_chats):
        job = replace(job, common=common | ({} if is_chats else {"sampling": "windows"}))
    if sizing.pruning:
        pruning = Pruning(sizing.pruning.method(), passes=2.4, share=0.08)
        job = replace(job, pruning=(*_freezing(sizing), pruning))
    if not (learns_labels and sizing.pruning):
        # The learning rate is relative to the typical weight, and rises with the share that is to be rebuilt.
        lr = (1e-3 + 4e-3 * removed) * typical_weight(original.model)
        optimizer = {"kind": "adamw", "lr": float(f"{lr:.2g}")}
        if learns_labels:
            return replace(
                job, training=batch({"objective": "causal", "optimizer": optimizer} | swapping, _LABEL_EPOCHS)
            )
        objective = {"kind": "distill", "teacher": source, "weight": 1.0, "hidden_weight": 1.0}
        settings = {"objective": objective, "optimizer": optimizer}
        return replace(job, training=batch(settings, epochs=10, teacher_parameters=counts.working))

    assert data is not None
    gentleness = min(1.0, data.tokens / _AMPLE_TOKENS) ** 0.5 if in_domain else 1.0
    job = replace(
        job, training=batch(_retraining("causal", removed, data, gentleness) | swapping, _LABEL_EPOCHS)
    )
    if not (in_domain and may_narrow) or budget.replay:  # Replayed text has no stored predictions.
        return job
    teacher = Counts.of(sizing.unpruned.model)
    # Prose spreads a prediction widely, and a short list would make the student overconfident.
    kind = {"kind": "distill"} if is_chats else {"kind": "distill_top_k", "k": 256, "context": data.context}
    settings = _retraining(kind | {"teacher": TEACHER, "weight": 0.85, "final_weight": None}, removed, data)
    distillation = batch(settings, epochs=6, teacher_parameters=teacher.working if is_chats else 0)
    return replace(job, teacher=teacher, distillation=distillation)


def _freezing(sizing: Sizing) -> list[Pruning]:
    """Training would move the words that it shows away from those that it does not, which could not be copied then."""
    if not sizing.tokens.fixed_parts:
        return []
    words = sizing.bundle.tokenizer.backend.get_vocab_size(with_added_tokens=False)
    return [Pruning({"kind": "freeze", "rows": words}, passes=0.0, share=0.0)]


def _retraining(objective: str | Stage, removed: float, data: DataFacts, gentleness: float = 1.0) -> Stage:
    """For a pruned model that learns from the data. Refitting has left its tensors of very unlike sizes."""
    # A high rate would erase what mild pruning has kept.
    lr = (1e-3 + 2.4e-2 * removed**5) * gentleness
    return {
        "objective": objective,
        "optimizer": {"kind": "adamw", "lr": float(f"{lr:.2g}"), "relative": True},
        "precondition": 16,
        "short_windows": 0.75 if not data.is_chats and data.context >= 256 else 0.0,
    }


def _formats(sizing: Sizing, budget: BudgetConfig, file_format: FileFormat, is_fast: bool) -> list[str]:
    """A model that was trained anew `is_fast`: the slower formats would buy it nothing."""
    if file_format == "onnx":
        if budget.prefer == "speed":
            log.warning(
                "Both of ONNX Runtime's formats run on one kernel, so here --prefer speed changes nothing"
            )
        return CHOICES[file_format]
    if budget.prefer == "quality":
        fits = is_fast and sizing.least(fast_four_bits_and_up()) <= budget.size
        return fast_four_bits_and_up() if fits else CHOICES[file_format]
    if (needed := sizing.least(fast_choices())) > budget.size:
        raise UnreachableSize(
            f"In llama.cpp's fastest formats this model takes {format_bytes(needed)} ({needed} bytes). "
            "Raise --size, or leave --prefer speed out."
        )
    return fast_choices()
