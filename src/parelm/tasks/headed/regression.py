"""A number, or several, for a text or a pair of texts."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from parelm.data.labeled.classes import Numbers
from parelm.data.labeled.scheme import Example, Scheme
from parelm.evaluation.labeled_scores import NumberScores, score_numbers
from parelm.inference.labeling import Labeled, Outputs
from parelm.models.heads import RegressorConfig
from parelm.tasks.base import WITH_RECOVERY, Column, Quality
from parelm.tasks.headed.base import RowTask, as_labels


class Regression(RowTask):
    name = "numbers"
    noun = "a regression model"
    layout = Numbers()
    head = RegressorConfig
    objective = "regress"
    pipeline_tag = "text-classification"
    quality = Quality("pearson", "Pearson", "higher")
    columns = (
        Column("mean_error", "mean error", ".4g", WITH_RECOVERY, "mean difference"),
        Column("pearson", "Pearson", ".3f"),
        Column("spearman", "Spearman", ".3f"),
    )

    def decode(self, outputs: Outputs, example: Example, scheme: Scheme) -> Labeled:
        return Labeled(example._replace(labels=as_labels(outputs["logits"][0])), [], 1.0)

    def measure(self, gold: Sequence[Example], found: Sequence[Labeled]) -> NumberScores:
        return score_numbers(gold, found)

    def as_values(self, labeled: Labeled, scheme: Scheme) -> dict[str, Any]:
        return self.texts_of(labeled.found) | {"score": self.layout.value_of(labeled.found)}

    def closeness(self, ours: Tensor, theirs: Tensor) -> dict[str, float]:
        return {"mean_difference": float((ours - theirs).abs().mean())}


TASKS = [Regression()]
