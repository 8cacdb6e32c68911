"""Accuracy, span F1, UAS and LAS. A label that the model lacks counts as a mistake, and is left out of the loss."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from parelm.data.batch import Annotation
from parelm.data.labeled.annotation import Example
from parelm.data.labeled.bio import PREDICATE, spans_of
from parelm.inference.annotate import Annotated
from parelm.models.heads import IMPOSSIBLE


@dataclass(frozen=True)
class ClassScores:
    loss: float
    accuracy: float
    macro_f1: float  # The mean over the classes that occur or are predicted.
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
class TreeScores:
    """Over all words, punctuation too, and without relations' subtypes, as Universal Dependencies scores."""

    loss: float
    las: float
    uas: float
    las_without_punctuation: float
    tag_accuracy: float | None  # None for a parser that does not predict parts of speech.
    words: int
    examples: int


def _mean(values: Iterable[float]) -> float:
    return fmean(listed) if (listed := list(values)) else 0.0


def score_annotations(
    layout: Annotation, gold: Sequence[Example], found: Sequence[Annotated]
) -> ClassScores | SpanScores | TreeScores:
    losses = [loss for judgement in found for loss in judgement.losses]
    loss = fmean(losses) if losses else -IMPOSSIBLE  # The model has none of the labels.
    pairs = [(wanted, judgement.found) for wanted, judgement in zip(gold, found, strict=True)]

    def agreements(field: str) -> list[bool]:
        return [
            a == b
            for pair in pairs
            for a, b in zip(*(getattr(example, field) for example in pair), strict=True)
        ]

    if layout == "classes":
        right = Counter(wanted.labels[0] for wanted, given in pairs if wanted.labels[0] == given.labels[0])
        both = Counter(example.labels[0] for pair in pairs for example in pair)
        return ClassScores(
            loss,
            _mean(agreements("labels")),
            _mean(2 * right[label] / both[label] for label in both),
            len(gold),
        )
    if layout == "trees":
        attached = agreements("heads")
        labelled = [head and label for head, label in zip(attached, agreements("labels"), strict=True)]
        tags = (tag for example in gold for tag in example.tags)
        unpunctuated = _mean(is_right for is_right, tag in zip(labelled, tags, strict=True) if tag != "PUNCT")
        tagged = _mean(agreements("tags")) if found[0].is_tagged else None
        return TreeScores(
            loss, _mean(labelled), _mean(attached), unpunctuated, tagged, len(attached), len(gold)
        )
    wanted_spans, given_spans = (
        {
            (number, *span)
            for number, example in enumerate(side)
            for span in spans_of(example.labels)
            if layout == "tags" or span[0] != PREDICATE
        }
        for side in zip(*pairs, strict=True)
    )
    hits, wanted_count, given_count = len(wanted_spans & given_spans), len(wanted_spans), len(given_spans)
    shares = (
        2 * hits / max(1, wanted_count + given_count),
        hits / max(1, given_count),
        hits / max(1, wanted_count),
    )
    return SpanScores(loss, *shares, _mean(agreements("labels")), wanted_count, len(gold))
