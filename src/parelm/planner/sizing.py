"""Chooses the vocabulary and shape that a budget of bytes allows."""

import bisect
import functools
import math
from contextlib import suppress
from dataclasses import dataclass, replace

from parelm.compression.base import Phase
from parelm.compression.stack import phase_reached, sharing_weights
from parelm.core.errors import UserError
from parelm.core.units import format_bytes
from parelm.data.sources.splits import Split
from parelm.data.tokenizers.base import Tokenizer
from parelm.data.tokenizers.learning import can_learn_tokens
from parelm.data.tokenizers.trimming import trim_tokenizer
from parelm.models.base import LanguageModel
from parelm.models.blocks import blocks_of
from parelm.models.io.folder import Bundle
from parelm.models.surgery.vocabulary import trim_to
from parelm.models.weights import count_parameters
from parelm.planner.file_size import (
    CHOICES,
    SAFE_CHOICES,
    FileFormat,
    UnreachableSize,
    fast_four_bits_and_up,
    least_tensor_bytes,
    overhead_bytes,
)
from parelm.planner.shapes import PruningPlan, pruning_plans
from parelm.planner.throughput import working_parameters
from parelm.runner.vocabulary import Trim, fitted_to_text

_EMBEDDING_SHARE = 1 / 3  # The most of the budget that a trimmed vocabulary may take.
_NARROW_EMBEDDING_SHARE = 1 / 5  # A narrow model has two rows for each token, with more bits in them.
_LEARNED_SHARE = 0.2  # Of the trimmed vocabulary, at most.
# A deep cut must be trained anew, and a smaller model trains further in the time. So it is cut deeper still, and
# gets more bits: at most these shares more, with time enough and with none.
_EXTRA_BITS = 0.3, 1.2
# The share of the blocks below which a model is as good as trained anew, and so can learn new tokens too. What a
# milder cut keeps of the original, a text could not teach it again, so that gets no extra bits.
_DEEP_CUT, _RETRAINED_EXTRA_BITS = 1 / 3, (0.35, 1.4)
# Short answers are few tokens, and a cut model gets them right only after several epochs. So it is cut until this share
# of the time pays for those, but to no less than the second share of the parameters that would fit.
TRAINING_SHARE, _LEAST_FOR_ANSWERS = 0.8, 1 / 3
# Of the blocks' parameters that would fit. To get down to fewer, a cut would lose more than their training gains.
_LEAST_TRAINABLE = 1 / 5


@dataclass(frozen=True)
class Sizing:
    bundle: Bundle  # Of the chosen shape and vocabulary. Its values mean nothing.
    trim: Trim
    cut: PruningPlan
    overhead: int  # The bytes of the file that are no quantized matrix's.
    least: int  # The file's size with each matrix in its smallest format.
    learn: int | None = None  # The most new tokens.
    room: "Room | None" = None  # Of a model that is retrained on the data, and so may take another shape.

    @property
    def rebuilding(self) -> float:
        return 0.0 if self.room is None else self.room.rebuilding(self.bundle.model)


@dataclass(frozen=True)
class Room:
    """The shapes that a budget has room for, once the vocabulary is chosen."""

    bundle: Bundle  # Uncut.
    trim: Trim
    budget: int
    file_format: FileFormat
    choices: list[str]
    training_cost: float
    retrains: bool
    learn: int | None = None

    @functools.cached_property
    def _overhead(self) -> int:
        return overhead_bytes(self.bundle, self.file_format)

    @functools.cached_property
    def _all_layers(self) -> int:
        return least_tensor_bytes(self.bundle.model, self.choices).layers

    def rebuilding(self, shaped: LanguageModel) -> float:
        """How far a cut model must be trained anew: 0 after any mild cut, and 1 if nothing is left."""
        return self._rebuilding(least_tensor_bytes(shaped, self.choices).layers)

    def _rebuilding(self, layer_bytes: int) -> float:
        return max(0.0, 1 - layer_bytes / self._all_layers / _DEEP_CUT)

    def is_deep(self, cut: PruningPlan) -> bool:
        return self.rebuilding(cut.shape_of(self.bundle.model)) > 0

    def parameters(self, cut: PruningPlan) -> int:
        return working_parameters(cut.shape_of(self.bundle.model))

    def block_parameters(self, cut: PruningPlan) -> int:
        return sum(map(count_parameters, blocks_of(cut.shape_of(self.bundle.model))))

    def fits(self, cut: PruningPlan) -> bool:
        shaped = cut.shape_of(self.bundle.model)
        tensors = least_tensor_bytes(shaped, self.choices)
        untrained = 1 - 1 / max(1.0, self.training_cost * working_parameters(shaped))
        least, most = _RETRAINED_EXTRA_BITS if self.retrains else _EXTRA_BITS
        removed = 1 - tensors.layers / self._all_layers
        depth = self._rebuilding(tensors.layers) if self.retrains else removed**2
        extra = depth * (least + untrained * (most - least))
        return self._overhead + tensors.total + extra * tensors.layers <= self.budget

    def first_to_fit(self, cuts: list[PruningPlan], most_parameters: float | None = None) -> PruningPlan:
        def fits(cut: PruningPlan) -> bool:
            return (most_parameters is None or self.parameters(cut) <= most_parameters) and self.fits(cut)

        return cuts[min(bisect.bisect_left(cuts, True, key=fits), len(cuts) - 1)]

    def sized(self, cut: PruningPlan) -> Sizing:
        return replace(_sized(self.bundle, self.trim, cut, self.file_format, self.choices), learn=self.learn)


def choose_size(
    original: Bundle,
    budget: int,
    file_format: FileFormat,
    trim_to_text: Split | None = None,
    training_cost: float = 0.0,
    learns_answers: bool = False,
    prefers_speed: bool = False,
    trainable: int | None = None,
) -> Sizing:
    """Quantization alone if the safe formats are enough; then trimming, if allowed; then a cut.

    A mild cut goes on to `trainable` parameters, if those are near. For ONNX it zeroes the model's weights.
    """
    # A narrower model cannot be taught its original's hidden states, so it must be one that learns from the text.
    # Short answers are too few tokens to retrain a new width and new rows on.
    retrains = trim_to_text is not None and original.model.task == "causal" and not learns_answers
    cuts = pruning_plans(original.model, may_narrow=retrains)
    # What cannot be cut has only the smallest formats left.
    choices = SAFE_CHOICES[file_format] if cuts[-1] else CHOICES[file_format]

    def sized(bundle: Bundle, trim: Trim, cut: PruningPlan) -> Sizing:
        return _sized(bundle, trim, cut, file_format, choices)

    bare = None if trim_to_text is None else _bare(original)
    smallest = sized(bare or original, None if bare is None else bare.tokenizer.vocab_size, cuts[-1])
    if smallest.least > budget:
        hint = " --specialize can go lower." if trim_to_text is None and _bare(original) else ""
        if phase_reached(original.model) > Phase.RESTRUCTURE:
            hint = " A pruned or quantized model cannot be cut, so to go lower start from its original."
        raise UnreachableSize(
            f"No {file_format} file of this model fits in {format_bytes(budget)}. The smallest reachable size is "
            f"{format_bytes(smallest.least)} ({smallest.least} bytes). Raise --size.{hint}"
        )
    whole = sized(original, None, PruningPlan())
    if whole.least > budget and bare is not None and trim_to_text is not None:
        fewest, all_tokens = bare.tokenizer.vocab_size, original.tokenizer.vocab_size
        token_bytes = (whole.least - sized(bare, None, PruningPlan()).least) / (all_tokens - fewest)
        share = _NARROW_EMBEDDING_SHARE if cuts[-1].width else _EMBEDDING_SHARE
        spare = min((budget - smallest.least) / 2, share * budget)
        tokenizer, trim = _vocabulary(original.tokenizer, trim_to_text, fewest + int(spare / token_bytes))
        whole = sized(_trimmed(original, tokenizer), trim, PruningPlan())
    if whole.least <= budget:
        return whole
    formats = fast_four_bits_and_up() if retrains and prefers_speed and file_format == "gguf" else choices
    room = Room(whole.bundle, whole.trim, budget, file_format, formats, training_cost, retrains)
    cut, most = room.first_to_fit(cuts), None
    if learns_answers and training_cost:
        most = max(TRAINING_SHARE / training_cost, _LEAST_FOR_ANSWERS * room.parameters(cut))
    elif retrains and trainable and not room.is_deep(cut):
        fitting, trained = map(room.block_parameters, (cut, room.first_to_fit(cuts, trainable)))
        most = trainable if trained >= _LEAST_TRAINABLE * fitting else None
    if most is not None:
        cut = room.first_to_fit(cuts, most)
    if retrains and room.is_deep(cut) and whole.trim is not None and can_learn_tokens(original.tokenizer):
        assert trim_to_text is not None
        learn = math.ceil(_LEARNED_SHARE * whole.bundle.tokenizer.vocab_size)
        tokenizer = fitted_to_text(whole.bundle.tokenizer, trim_to_text, None, learn)
        taught = replace(room, bundle=_trimmed(original, tokenizer, has_learned=True), learn=learn)
        if taught.sized(cuts[-1]).least <= budget:
            room, cut = taught, taught.first_to_fit(cuts, most)
    chosen = room.sized(cut)
    return replace(chosen, room=room if retrains else None) if chosen.least <= budget else smallest


def uncut(original: Bundle, file_format: FileFormat) -> Sizing:
    """With any format, down to two bits."""
    return _sized(original, None, PruningPlan(), file_format, CHOICES[file_format])


def _sized(
    bundle: Bundle, trim: Trim, cut: PruningPlan, file_format: FileFormat, choices: list[str]
) -> Sizing:
    shaped = Bundle(cut.shape_of(bundle.model), bundle.tokenizer, bundle.context)
    overhead = overhead_bytes(shaped, file_format)
    return Sizing(shaped, trim, cut, overhead, overhead + least_tensor_bytes(shaped.model, choices).total)


def _trimmed(bundle: Bundle, tokenizer: Tokenizer, has_learned: bool = False) -> Bundle:
    return trim_to(replace(bundle, model=sharing_weights(bundle.model)), tokenizer, has_learned)


def _bare(bundle: Bundle) -> Bundle | None:
    """With only bytes and special tokens, or None if this vocabulary cannot be trimmed."""
    with suppress(UserError):
        tokenizer = trim_tokenizer(bundle.tokenizer, [], None)
        if tokenizer.vocab_size < bundle.tokenizer.vocab_size:
            return _trimmed(bundle, tokenizer)
    return None


def _vocabulary(tokenizer: Tokenizer, text: Split, most: int) -> tuple[Tokenizer, Trim]:
    used = fitted_to_text(tokenizer, text, "used")
    return (used, "used") if used.vocab_size <= most else (fitted_to_text(tokenizer, text, most), most)
