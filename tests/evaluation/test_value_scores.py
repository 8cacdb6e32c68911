"""The scores of label sets, numbers and rankings, against scikit-learn and SciPy."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

import parelm
from parelm.evaluation.retrieval_scores import Ranking, score_rankings

from support import encoders, labelled


def predicted(bundle, path, key):
    return [example[key] for item in parelm.predict(bundle, path) for example in item.examples]


def test_label_sets_are_scored_as_scikit_learn_does(tmp_path):
    bundle, chance = (
        parelm.load(encoders.checkpoint(tmp_path / "model", "label_sets")),
        np.random.default_rng(0),
    )
    wanted = chance.integers(2, size=(30, 3))
    rows = (
        {"text": text, "labels": row}
        for text, row in zip(encoders.sentences(30), wanted.tolist(), strict=True)
    )
    path = encoders.write_rows(tmp_path / "rows.jsonl", rows)
    chances = np.array([list(row.values()) for row in predicted(bundle, path, "probabilities")])
    scores = parelm.evaluate(bundle, path)
    assert scores.f1 == pytest.approx(metrics.f1_score(wanted, chances > 0.5, average="micro"))
    assert scores.macro_f1 == pytest.approx(metrics.f1_score(wanted, chances > 0.5, average="macro"))
    assert scores.accuracy == pytest.approx(metrics.accuracy_score(wanted, chances > 0.5))
    assert scores.loss == pytest.approx(metrics.log_loss(wanted.ravel(), chances.ravel()), rel=1e-4)


@pytest.mark.parametrize("task", ["numbers", "embeddings", "rankings"])
def test_graded_pairs_get_scipys_correlation(task, tmp_path):
    bundle, wanted = parelm.load(encoders.checkpoint(tmp_path / "model", task)), [0, 1, 5, 2.5, 1, 4] * 2
    pairs = zip(
        encoders.sentences(2) * 6, list(dict.fromkeys(encoders.sentences(40, 1)))[2:], wanted, strict=False
    )
    rows = ({"sentence1": f"{first}!", "sentence2": second, "score": score} for first, second, score in pairs)
    path = encoders.write_rows(tmp_path / "rows.jsonl", rows)
    given, scores = predicted(bundle, path, "score"), parelm.evaluate(bundle, path)
    assert scores.spearman == pytest.approx(stats.spearmanr(wanted, given).statistic)
    if task == "numbers":
        assert scores.pearson == pytest.approx(stats.pearsonr(wanted, given).statistic, abs=1e-4)
        assert scores.loss == pytest.approx(metrics.mean_squared_error(wanted, given), rel=1e-4)


def test_an_embedders_recall_is_that_of_its_vectors(tmp_path):
    bundle, path = (
        parelm.load(encoders.embedder(tmp_path / "model")),
        labelled.write("embeddings", tmp_path, 40),
    )
    pairs = dict(zip(predicted(bundle, path, "text"), predicted(bundle, path, "text_pair"), strict=True))
    queries, passages = (
        np.array(predicted(bundle, encoders.write_lines(tmp_path / "side.txt", side), "embedding"))
        for side in (pairs, pairs.values())
    )
    scores, cosines = parelm.evaluate(bundle, path), queries @ passages.T
    assert scores.recall_at_1 == pytest.approx(np.mean(cosines.argmax(1) == np.arange(len(pairs))))
    assert scores.mrr == pytest.approx(
        metrics.label_ranking_average_precision_score(np.eye(len(pairs)), cosines)
    )
    assert scores.queries == len(pairs)


def test_a_tie_counts_against_the_model_and_a_query_with_no_answer_is_left_out():
    rankings = [Ranking(np.array([1.0, 1.0, 0.0]), {0: 1.0}), Ranking(np.array([3.0, 0.0]), {0: 0.0, 1: 0.0})]
    scores = score_rankings(rankings)
    assert (scores.recall_at_1, scores.mrr, scores.queries, scores.examples) == (0, 0.5, 1, 3)
