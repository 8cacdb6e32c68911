"""Accuracy, F1, correlations, UAS and LAS. A label that the model lacks is a mistake, and is left out of the loss."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from parelm.data.labeled.bio import as_spans, spans_of
from parelm.data.labeled.scheme import NO_LABEL, Example
from parelm.inference.labeling import Labeled
from parelm.models.heads import IMPOSSIBLE


@dataclass(frozen=True)
class ClassScores:
    loss: float
    accuracy: float
    macro_f1: float  # The mean over the classes that occur or are predicted.
    examples: int


@dataclass(frozen=True)
class LabelSetScores:
    loss: float  # Binary cross-entropy, a label.
    f1: float  # Over all labels together.
    macro_f1: float
    accuracy: float  # The share of examples whose whole set is right.
    examples: int


@dataclass(frozen=True)
class NumberScores:
    """Each is a mean over the model's outputs."""

    loss: float  # The mean squared error.
    mean_error: float  # Absolute.
    pearson: float
    spearman: float
    examples: int


@dataclass(frozen=True)
class SpanScores:
    """A span is right if its kind and both its ends are. A predicate's own span is left out."""

    loss: float
    f1: float
    precision: float
    recall: float
    accuracy: float  # Of single tags.
    spans: int
    examples: int


@dataclass(frozen=True)
class CallScores:
    loss: float
    exact: float  # The share whose tool and arguments are all right.
    name_accuracy: float
    argument_f1: float
    examples: int


@dataclass(frozen=True)
class TreeScores:
    """Over all words, punctuation too, and without relations' subtypes, as Universal Dependencies scores."""

    loss: float
    las: float
    uas: float
    las_without_punctuation: float
    tag_accuracy: float | None  # None for a parser that does not predict parts of speech.
    words: int
    examples: int


def mean_or_zero(values: Iterable[float]) -> float:
    return fmean(listed) if (listed := list(values)) else 0.0


def pearson(left: np.ndarray, right: np.ndarray) -> float:
    """0 if either never varies."""
    return float(np.corrcoef(left, right)[0, 1]) if np.ptp(left) and np.ptp(right) else 0.0


def spearman(left: np.ndarray, right: np.ndarray) -> float:
    def ranks(values: np.ndarray) -> np.ndarray:
        ordered = np.sort(values)
        return ordered.searchsorted(values) + ordered.searchsorted(values, "right")

    return pearson(ranks(left), ranks(right))


def _loss(found: Sequence[Labeled]) -> float:
    losses = [loss for judgement in found for loss in judgement.losses]
    return fmean(losses) if losses else -IMPOSSIBLE  # The model has none of the labels.


def _agreements(gold: Sequence[Example], found: Sequence[Labeled], field: str) -> list[bool]:
    return [
        ours == theirs
        for wanted, given in zip(gold, found, strict=True)
        for ours, theirs in zip(getattr(wanted, field), getattr(given.found, field), strict=True)
    ]


def _label_counts(gold: Sequence[Example], found: Sequence[Labeled]) -> tuple[Counter[str], Counter[str]]:
    """For each label: how often it was rightly given, and how often it was wanted or given."""
    sets = [
        (set(wanted.labels) - {NO_LABEL}, set(given.found.labels) - {NO_LABEL})
        for wanted, given in zip(gold, found, strict=True)
    ]
    right = Counter(label for wanted, given in sets for label in sorted(wanted & given))
    return right, Counter(label for pair in sets for labels in pair for label in sorted(labels))


def score_classes(gold: Sequence[Example], found: Sequence[Labeled]) -> ClassScores:
    right, both = _label_counts(gold, found)
    macro_f1 = mean_or_zero(2 * right[label] / both[label] for label in both)
    return ClassScores(_loss(found), right.total() / len(gold), macro_f1, len(gold))


def score_label_sets(gold: Sequence[Example], found: Sequence[Labeled]) -> LabelSetScores:
    right, both = _label_counts(gold, found)
    return LabelSetScores(
        loss=_loss(found),
        f1=2 * right.total() / both.total() if both else 1.0,
        macro_f1=fmean(2 * right[label] / both[label] for label in both) if both else 1.0,
        accuracy=fmean(set(a.labels) == set(b.found.labels) for a, b in zip(gold, found, strict=True)),
        examples=len(gold),
    )


def score_numbers(gold: Sequence[Example], found: Sequence[Labeled]) -> NumberScores:
    wanted = np.array([example.labels for example in gold], float)
    given = np.array([labeled.found.labels for labeled in found], float)
    return NumberScores(
        loss=float(np.square(wanted - given).mean()),
        mean_error=float(np.abs(wanted - given).mean()),
        pearson=fmean(map(pearson, wanted.T, given.T)),
        spearman=fmean(map(spearman, wanted.T, given.T)),
        examples=len(gold),
    )


def score_trees(gold: Sequence[Example], found: Sequence[Labeled]) -> TreeScores:
    attached, related = (_agreements(gold, found, field) for field in ("heads", "labels"))
    labelled = [head and label for head, label in zip(attached, related, strict=True)]
    tags = (tag for example in gold for tag in example.tags)
    unpunctuated = mean_or_zero(
        is_right for is_right, tag in zip(labelled, tags, strict=True) if tag != "PUNCT"
    )
    tagged = mean_or_zero(_agreements(gold, found, "tags")) if found[0].is_tagged else None
    shares = mean_or_zero(labelled), mean_or_zero(attached), unpunctuated, tagged
    return TreeScores(_loss(found), *shares, len(attached), len(gold))


def score_spans(gold: Sequence[Example], found: Sequence[Labeled], left_out: str | None = None) -> SpanScores:
    """`left_out` is a kind of span that does not count."""
    tags = [
        [as_spans(example.labels) for example in side] for side in (gold, [given.found for given in found])
    ]
    wanted_spans, given_spans = (
        {
            (number, *span)
            for number, labels in enumerate(side)
            for span in spans_of(labels)
            if span[0] != left_out
        }
        for side in tags
    )
    hits, wanted_count, given_count = len(wanted_spans & given_spans), len(wanted_spans), len(given_spans)
    shares = (
        2 * hits / max(1, wanted_count + given_count),
        hits / max(1, given_count),
        hits / max(1, wanted_count),
    )
    accuracy = mean_or_zero(a == b for pair in zip(*tags, strict=True) for a, b in zip(*pair, strict=True))
    return SpanScores(_loss(found), *shares, accuracy, wanted_count, len(gold))
