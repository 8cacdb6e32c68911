"""The scores of masked tokens, replaced tokens and targets, and what every task's scores share."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from parelm.core.errors import UserError
from parelm.data.batch import IGNORED, Batch
from parelm.data.stores.examples import ExampleStore, Store
from parelm.evaluation.dialogue_scores import DialogueScores
from parelm.evaluation.labeled_scores import (
    CallScores,
    ClassScores,
    LabelSetScores,
    NumberScores,
    SpanScores,
    TreeScores,
)
from parelm.evaluation.perplexity import Scores
from parelm.evaluation.retrieval_scores import RetrievalScores
from parelm.runtimes.base import Runtime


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
    bleu_margin: float | None = None  # Half of its 95% interval. None for under 20 pairs.


AnyScores = (
    Scores
    | MaskedScores
    | DetectionScores
    | TargetScores
    | CallScores
    | ClassScores
    | LabelSetScores
    | NumberScores
    | RetrievalScores
    | SpanScores
    | TreeScores
    | DialogueScores
)


def check_lengths(store: Store, max_context: int | None) -> None:
    if isinstance(store, ExampleStore) and max_context is not None and store.longest > max_context:
        raise UserError(
            f"The data has an example of {store.longest} tokens, and the model has only {max_context} "
            "positions. Raise the model's max_length, split the example, or lower the lengths in data.pairs."
        )


def area_under_curve(positives: Tensor, negatives: Tensor) -> float:
    """The chance that a positive scores above a negative. A tie counts half."""
    ranked = negatives.sort().values
    below = torch.searchsorted(ranked, positives) + torch.searchsorted(ranked, positives, right=True)
    return mean_of(below) / 2 / len(negatives) if len(negatives) else math.nan


def losses_and_hits(runtime: Runtime, batch: Batch) -> tuple[Tensor, Tensor]:
    log_probs, wanted = runtime.predictions(batch), batch.targets[batch.targets != IGNORED]
    return -log_probs.gather(1, wanted[:, None])[:, 0], log_probs.argmax(1) == wanted


def mean_of(values: Tensor) -> float:
    return float(values.double().mean())
