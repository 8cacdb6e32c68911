"""One class for a text, or for a pair of texts."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from parelm.data.labeled.classes import Classes
from parelm.data.labeled.scheme import Example, Scheme
from parelm.evaluation.labeled_scores import ClassScores, score_classes
from parelm.inference.labeling import Labeled, Outputs
from parelm.models.heads import ClassifierConfig
from parelm.tasks.base import WITH_RECOVERY, Column, Quality
from parelm.tasks.headed.base import RowTask, label_losses, log_probs_of


class Classification(RowTask):
    name = "classes"
    noun = "a classifier"
    layout = Classes()
    head = ClassifierConfig
    objective = "classify"
    pipeline_tag = "text-classification"
    quality = Quality("accuracy", "accuracy", "higher", is_share=True)
    columns = (
        Column("accuracy", "accuracy", ".1%", WITH_RECOVERY, "same label"),
        Column("macro_f1", "macro F1", ".1%"),
    )

    def decode(self, outputs: Outputs, example: Example, scheme: Scheme) -> Labeled:
        log_probs = log_probs_of(outputs["logits"])
        return Labeled(
            example._replace(labels=[scheme.labels[log_probs.argmax()]]),
            label_losses(log_probs, example.labels, scheme),
            math.exp(log_probs.max()),
            probabilities=np.exp(log_probs[0]).tolist(),
        )

    def measure(self, gold: Sequence[Example], found: Sequence[Labeled]) -> ClassScores:
        return score_classes(gold, found)

    def as_values(self, labeled: Labeled, scheme: Scheme) -> dict[str, Any]:
        found = labeled.found
        return self.texts_of(found) | {"label": found.labels[0], "probability": labeled.confidence}


TASKS = [Classification()]
