"""From a task model's logits to labels and trees."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parelm.data.batch import Batch
from parelm.data.labeled.annotation import UPOS, Example, Scheme
from parelm.inference.structured_decoding import Scores, best_tags, best_tree
from parelm.models.base import normalized
from parelm.runtimes.base import Runtime

_ROOT = "root"


class Annotated(NamedTuple):
    found: Example  # With the model's labels in place of any that it came with.
    losses: list[float]  # Of the labels that it came with, where the model has those.
    confidence: float  # The probability of all that was found.
    is_tagged: bool = False  # Whether the parts of speech are the model's too.


def annotate(runtime: Runtime, scheme: Scheme, batch: Batch, examples: Sequence[Example]) -> list[Annotated]:
    log_probs = {name: normalized(logits).numpy() for name, logits in runtime.logits(batch).items()}
    numbers = {label: number for number, label in enumerate(scheme.labels)}
    decode = _tree if scheme.layout == "trees" else _labels
    return [
        decode(
            {name: values[row, : len(example.words)] for name, values in log_probs.items()},
            example,
            scheme,
            numbers,
        )
        for row, example in enumerate(examples)
    ]


def _losses(log_probs: Scores, example: Example, numbers: dict[str, int]) -> list[float]:
    return [
        -float(log_probs[at, numbers[label]]) for at, label in enumerate(example.labels) if label in numbers
    ]


def _labels(found: dict[str, Scores], example: Example, scheme: Scheme, numbers: dict[str, int]) -> Annotated:
    log_probs = found["logits"]
    best = [int(log_probs.argmax())] if scheme.layout == "classes" else best_tags(log_probs, scheme.labels)
    labelled = example._replace(labels=[scheme.labels[index] for index in best])
    return Annotated(
        labelled, _losses(log_probs, example, numbers), math.exp(-sum(_losses(log_probs, labelled, numbers)))
    )


def _tree(found: dict[str, Scores], example: Example, scheme: Scheme, numbers: dict[str, int]) -> Annotated:
    """The root's one word is labelled `root`, and no other is."""
    count, root = len(example.words), numbers[_ROOT]
    words, arcs = np.arange(count), found["arc_logits"][:, : count + 1]
    heads = best_tree(arcs)
    relations = found["logits"][words, heads].copy()
    relations[:, root] = np.where(np.equal(heads, 0), np.inf, -np.inf)
    tree = example._replace(heads=heads, labels=[scheme.labels[index] for index in relations.argmax(1)])
    if "tag_logits" in found:
        tree = tree._replace(tags=[UPOS[index] for index in found["tag_logits"].argmax(1)])

    def losses(given: Example) -> list[float]:
        if not given.heads:
            return []
        return _losses(
            found["logits"][words, given.heads] + arcs[words, given.heads][:, None], given, numbers
        )

    return Annotated(tree, losses(example), math.exp(-sum(losses(tree))), "tag_logits" in found)
