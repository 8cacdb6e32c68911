"""A score for a query and a passage that are read together, by which the query's passages are ranked."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from parelm.core.errors import UserError
from parelm.data.labeled.classes import Rankings
from parelm.data.labeled.queries import by_query
from parelm.data.labeled.scheme import Example, Scheme
from parelm.evaluation.retrieval_scores import Ranking, RetrievalScores, score_rankings
from parelm.inference.labeling import Labeled, Outputs, outputs_for
from parelm.models.heads import RerankerConfig
from parelm.models.native.electra import Electra
from parelm.runtimes.base import Runtime
from parelm.tasks.base import WITH_RECOVERY, Column, Quality
from parelm.tasks.headed.base import as_labels
from parelm.tasks.headed.retrieval import RetrievalTask

if TYPE_CHECKING:
    from parelm.tasks.scorer import Scorer


class Reranking(RetrievalTask):
    name = "rankings"
    noun = "a reranker"
    layout = Rankings()
    head = RerankerConfig
    objective = "rerank"
    pipeline_tag = "text-ranking"
    quality = Quality("mrr", "MRR", "higher", is_share=True)
    columns = (
        Column("mrr", "MRR", ".3f", WITH_RECOVERY),
        Column("recall_at_1", "recall at 1", ".1%", agreement_title="same best"),
        Column("spearman", "Spearman", ".3f"),
    )

    def decode(self, outputs: Outputs, example: Example, scheme: Scheme) -> Labeled:
        if len(example.words) < 2:
            raise UserError(
                f"{example.place} is one text, and a reranker scores a query with a passage. Give `parelm predict` "
                "both in each row. If this model rates single texts, set problem_type to regression in its config.json."
            )
        (logits,) = outputs["logits"]
        scores = np.exp(-np.logaddexp(0, -logits)) if scheme.activation == "sigmoid" else logits
        return Labeled(example._replace(labels=as_labels(scores)), [], 1.0)

    def as_values(self, labeled: Labeled, scheme: Scheme) -> dict[str, Any]:
        return self.texts_of(labeled.found) | {"score": self.layout.value_of(labeled.found)}

    def closeness(self, ours: Tensor, theirs: Tensor) -> dict[str, float]:
        return {"mean_difference": float((ours - theirs).abs().mean())}

    def label(self, runtime: Runtime, examples: Sequence[Example], context: int) -> list[Example]:
        """Each query's best passage is its one answer."""
        groups = by_query(examples)
        return [
            pair._replace(labels=[repr(float(index == scores.argmax()))])
            for group, scores in zip(groups, _logits(runtime, groups, context), strict=True)
            for index, pair in enumerate(group)
        ]

    def score(self, scorer: "Scorer", runtime: Runtime, electra: Electra | None) -> RetrievalScores:
        """Each query ranks the passages that it comes with."""
        groups = by_query(self.scored_pairs(scorer))
        return score_rankings(
            Ranking(scores, {index: float(pair.labels[0]) for index, pair in enumerate(group)})
            for group, scores in zip(groups, _logits(runtime, groups, scorer.context), strict=True)
        )


def _logits(runtime: Runtime, groups: list[list[Example]], context: int) -> list[np.ndarray]:
    outputs = outputs_for(runtime, [pair for group in groups for pair in group], context)
    logits = np.array([output["logits"].item() for output in outputs])
    return np.split(logits, np.cumsum([len(group) for group in groups])[:-1])


TASKS = [Reranking()]
