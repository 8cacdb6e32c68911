"""Any number of labels for a text, each with a probability of its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from parelm.data.labeled.classes import LabelSets
from parelm.data.labeled.scheme import NO_LABEL, Example, Scheme
from parelm.evaluation.labeled_scores import LabelSetScores, score_label_sets
from parelm.inference.labeling import Labeled, Outputs
from parelm.models.heads import MultiLabelConfig
from parelm.tasks.base import WITH_RECOVERY, Column, Quality
from parelm.tasks.headed.base import RowTask


class MultiLabel(RowTask):
    name = "label_sets"
    noun = "a multi-label classifier"
    layout = LabelSets()
    head = MultiLabelConfig
    objective = "multi_label"
    pipeline_tag = "text-classification"
    quality = Quality("f1", "F1", "higher", is_share=True)
    columns = (
        Column("f1", "F1", ".1%", WITH_RECOVERY, "F1 against original"),
        Column("accuracy", "right sets", ".1%", agreement_title="same labels"),
    )

    def decode(self, outputs: Outputs, example: Example, scheme: Scheme) -> Labeled:
        (logits,) = outputs["logits"]
        chosen = [label for label, logit in zip(scheme.labels, logits, strict=True) if logit > 0]
        signs = np.where(np.isin(scheme.labels, list(example.labels)), 1, -1)
        return Labeled(
            example._replace(labels=chosen or [NO_LABEL]),
            np.logaddexp(0, -signs * logits).tolist() if example.labels else [],
            float(np.exp(-np.logaddexp(0, -np.abs(logits)).sum())),
            probabilities=np.exp(-np.logaddexp(0, -logits)).tolist(),
        )

    def measure(self, gold: Sequence[Example], found: Sequence[Labeled]) -> LabelSetScores:
        return score_label_sets(gold, found)

    def as_values(self, labeled: Labeled, scheme: Scheme) -> dict[str, Any]:
        probabilities = dict(zip(scheme.labels, labeled.probabilities, strict=True))
        labels = self.layout.value_of(labeled.found)
        return self.texts_of(labeled.found) | {"labels": labels, "probabilities": probabilities}


TASKS = [MultiLabel()]
