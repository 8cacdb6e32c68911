"""Recall and mean reciprocal rank, from the scores that each query gives its candidates."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from parelm.data.labeled.scheme import RELEVANT
from parelm.evaluation.labeled_scores import mean_or_zero, spearman


@dataclass(frozen=True)
class RetrievalScores:
    """Over the queries that have a relevant passage. A tie with a wrong passage counts against the model."""

    loss: float  # The cross-entropy of the relevant passages among the candidates.
    recall_at_1: float  # The share of queries whose first passage is relevant.
    recall_at_10: float
    mrr: float  # The mean of 1 / the rank of the first relevant passage.
    spearman: float | None  # Of scores and relevance, over all pairs. None unless relevance has grades.
    queries: int
    examples: int  # Pairs.


class Ranking(NamedTuple):
    scores: np.ndarray  # One query's, for each candidate.
    relevance: dict[int, float]  # Of the candidates that it was paired with, from 0 to 1.


def score_rankings(rankings: Iterable[Ranking]) -> RetrievalScores:
    ranks, losses, given, wanted = list[int](), list[float](), list[float](), list[float]()
    for scores, relevance in rankings:
        given += scores[list(relevance)].tolist()
        wanted += relevance.values()
        if relevant := [index for index, grade in relevance.items() if grade >= RELEVANT]:
            ranks.append(1 + int((np.delete(scores, relevant) >= scores[relevant].max()).sum()))
            losses.append(float(np.logaddexp.reduce(scores) - np.logaddexp.reduce(scores[relevant])))
    return RetrievalScores(
        loss=mean_or_zero(losses),
        recall_at_1=mean_or_zero(rank == 1 for rank in ranks),
        recall_at_10=mean_or_zero(rank <= 10 for rank in ranks),
        mrr=mean_or_zero(1 / rank for rank in ranks),
        spearman=spearman(np.array(given), np.array(wanted)) if len(set(wanted)) > 2 else None,
        queries=len(ranks),
        examples=len(wanted),
    )
