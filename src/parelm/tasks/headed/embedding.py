"""A vector for each text, such that a query lies near its passage."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from parelm.core.errors import UserError
from parelm.data.labeled.classes import Embeddings
from parelm.data.labeled.queries import by_query
from parelm.data.labeled.scheme import Example, Scheme, scheme_of
from parelm.evaluation.retrieval_scores import Ranking, RetrievalScores, score_rankings
from parelm.inference.labeling import Labeled, Outputs, outputs_for
from parelm.models.heads import EmbedderConfig
from parelm.models.native.electra import Electra
from parelm.models.pooling import COSINE_SCALE, similarities
from parelm.models.task_model import Embedder
from parelm.runtimes.base import Runtime
from parelm.tasks.base import WITH_RECOVERY, Column, Quality
from parelm.tasks.headed.base import as_labels
from parelm.tasks.headed.retrieval import RetrievalTask

if TYPE_CHECKING:
    from parelm.tasks.scorer import Scorer


class Embedding(RetrievalTask):
    name = "embeddings"
    noun = "an embedder"
    layout = Embeddings()
    head = EmbedderConfig
    model_class = Embedder
    objective = "embed"
    pipeline_tag = "sentence-similarity"
    quality = Quality("recall_at_1", "recall at 1", "higher", is_share=True)
    columns = (
        Column("recall_at_1", "recall at 1", ".1%", WITH_RECOVERY, "same nearest"),
        Column("mrr", "MRR", ".3f"),
        Column("spearman", "Spearman", ".3f"),
    )

    def decode(self, outputs: Outputs, example: Example, scheme: Scheme) -> Labeled:
        """A text gets its vector, and a pair its similarity."""
        vectors = torch.from_numpy(outputs["logits"])
        found = vectors if len(vectors) == 1 else similarities(vectors[:1], vectors[1:], scheme.similarity)
        return Labeled(example._replace(labels=as_labels(found[0].numpy())), [], 1.0)

    def as_values(self, labeled: Labeled, scheme: Scheme) -> dict[str, Any]:
        found = labeled.found
        return self.texts_of(found) | {
            "score" if len(found.words) == 2 else "embedding": self.layout.value_of(found)
        }

    def closeness(self, ours: Tensor, theirs: Tensor) -> dict[str, float]:
        return {"cosine": float(functional.cosine_similarity(ours, theirs, dim=-1).mean())}

    def label(self, runtime: Runtime, examples: Sequence[Example], context: int) -> list[Example]:
        """Each text with its nearest neighbor among the others."""
        texts = [example.words[0] for example in examples]
        if len(texts) < 2:
            raise UserError(
                f"{examples[0].place} is the only held-out text, and has no neighbor. Give more texts."
            )
        nearest = _similarities(runtime, texts, texts, context).argmax(1).tolist()
        return [
            Example(example.place, [text, texts[index]], ["1.0"])
            for example, text, index in zip(examples, texts, nearest, strict=True)
        ]

    def score(self, scorer: "Scorer", runtime: Runtime, electra: Electra | None) -> RetrievalScores:
        """Each query looks for its passages among those of all the queries."""
        groups = by_query(self.scored_pairs(scorer))
        passages = list(dict.fromkeys(pair.words[1] for group in groups for pair in group))
        numbers = {passage: number for number, passage in enumerate(passages)}
        queries = [group[0].words[0] for group in groups]
        own = {row for row, group in enumerate(groups) if any(len(set(pair.words)) == 1 for pair in group)}
        found = _similarities(runtime, queries, passages, scorer.context, own)
        scale = COSINE_SCALE if scheme_of(runtime.tokenizer).similarity == "cosine" else 1.0
        return score_rankings(
            Ranking(scale * scores, {numbers[pair.words[1]]: float(pair.labels[0]) for pair in group})
            for scores, group in zip(found, groups, strict=True)
        )


def _similarities(
    runtime: Runtime, queries: list[str], passages: list[str], context: int, own: Collection[int] = ()
) -> np.ndarray:
    """[queries, passages]. A text does not find itself, unless its number is among `own`."""
    scheme = scheme_of(runtime.tokenizer)
    sides = [
        [(scheme.prompt_for("query"), text) for text in queries],
        [(scheme.prompt_for("passage"), text) for text in passages],
    ]
    distinct = list(dict.fromkeys(sides[0] + sides[1]))
    outputs = outputs_for(runtime, [Example("", [text], prompt=prompt) for prompt, text in distinct], context)
    vectors = {
        key: torch.from_numpy(output["logits"][0]) for key, output in zip(distinct, outputs, strict=True)
    }
    left, right = (torch.stack([vectors[key] for key in side]) for side in sides)
    found = similarities(left, right, scheme.similarity).numpy()
    columns = {passage: number for number, passage in enumerate(passages)}
    for row, query in enumerate(queries):
        if query in columns and row not in own:
            found[row, columns[query]] = -np.inf
    return found


TASKS = [Embedding()]
