"""Where a classifier errs: how right it is when it abstains on its least sure texts, and what it confuses."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from parelm.data.labeled.scheme import Example
from parelm.inference.labeling import Labeled

_SHARES_ANSWERED = (0.95, 0.9, 0.8, 0.5)
_CONFUSIONS = 5
_LONGEST_EXAMPLE = 80  # Characters.


def mistakes_of(gold: Sequence[Example], found: Sequence[Labeled]) -> dict[str, Any]:
    confidences = np.array([labeled.confidence for labeled in found])
    right = np.array(
        [one.labels[0] == labeled.found.labels[0] for one, labeled in zip(gold, found, strict=True)]
    )
    coverage = []
    for share in _SHARES_ANSWERED:
        threshold = np.sort(confidences)[-math.ceil(share * len(gold))]
        answered = confidences >= threshold
        point = {"answered": answered.mean(), "accuracy": right[answered].mean(), "threshold": threshold}
        coverage.append({key: float(value) for key, value in point.items()})
    confused = defaultdict(list)
    for index in np.flatnonzero(~right).tolist():
        confused[gold[index].labels[0], found[index].found.labels[0]].append(gold[index])
    confusions = [
        {"label": label, "predicted": predicted, "count": len(examples), "example": _shortened(examples[0])}
        for (label, predicted), examples in sorted(confused.items(), key=lambda entry: -len(entry[1]))[
            :_CONFUSIONS
        ]
    ]
    return {"coverage": coverage, "confusions": confusions}


def _shortened(example: Example) -> str:
    text = " ".join(" ".join(example.words)[: 4 * _LONGEST_EXAMPLE].split())
    return text if len(text) <= _LONGEST_EXAMPLE else f"{text[:_LONGEST_EXAMPLE]}..."
