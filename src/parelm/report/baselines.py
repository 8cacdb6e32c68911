"""What needs no neural model. A model that a run has trained must beat it."""

from collections import Counter
from typing import Any

import numpy as np

from parelm.data.collate import evenly
from parelm.data.labeled.scheme import Example
from parelm.data.stores.examples import ExampleStore, Store
from parelm.data.stores.tokens import TokenStore
from parelm.evaluation.bag_of_words import NAME, BagOfWords
from parelm.evaluation.labeled_scores import score_classes
from parelm.evaluation.perplexity import perplexity_of
from parelm.inference.labeling import Labeled
from parelm.report.summary import Row
from parelm.tasks.headed.base import RowTask
from parelm.tasks.registry import task_named

_COUNTED_TOKENS = 1 << 20


def trivial_baselines(result: Row, train: Store, held_out: dict[str, Store], vocab_size: int) -> list[Row]:
    """`result` is the model's row. Only running text and classes have such a baseline."""
    task = task_named(result["task"])
    splits = {name: store for name, store in held_out.items() if name in result}
    if task.name == "causal" and all(isinstance(store, TokenStore) for store in (train, *splits.values())):
        assert isinstance(train, TokenStore)
        counts = 1 + np.bincount(train.ids[:_COUNTED_TOKENS], minlength=vocab_size)
        nats = -np.log(counts / counts.sum())
        scores = {name: _unigram_scores(nats, store, result[name]) for name, store in splits.items()}
        return [{"name": "token frequencies", "is_trivial": True, **scores}]
    if isinstance(task, RowTask) and task.quality.key == "accuracy":
        scores = {name: _commonest(store) for name, store in splits.items()}
        return [{"name": "commonest label", "is_trivial": True, **scores}]
    return []


def scored_examples(store: ExampleStore, scores: Row) -> list[Example]:
    """Those on which a model got these scores."""
    examples = store.items()
    return [examples[at] for at in evenly(range(len(examples)), scores["examples"])]


def bag_of_words(result: Row, train: Store, held_out: dict[str, Store]) -> list[Row]:
    """Of a classifier whose data has labels of its own."""
    if result["task"] != "classes" or not (isinstance(train, ExampleStore) and train.has_labels):
        return []
    if len(train.labels) < 2:
        return []
    model, row = BagOfWords(train.items()), Row(name=NAME)
    for name, store in held_out.items():
        if name in result and isinstance(store, ExampleStore) and not store.is_model_labeled:
            gold = scored_examples(store, result[name])
            labels = zip(gold, model.labels(gold), strict=True)
            scores = score_classes(
                gold, [Labeled(one._replace(labels=[label]), [], 1.0) for one, label in labels]
            )
            row[name] = {key: getattr(scores, key) for key in ("accuracy", "macro_f1", "examples")}
    return [row | {"parameters": model.parameters}]


def _unigram_scores(nats: np.ndarray, store: Store, model: dict[str, Any]) -> dict[str, Any]:
    """On the tokens that the model predicted."""
    assert isinstance(store, TokenStore)
    loss = float(nats[store.ids[1 : 1 + model["tokens"]]].mean())
    return {"loss": loss, "perplexity": perplexity_of(loss), "tokens": model["tokens"]}


def _commonest(store: Store) -> dict[str, Any]:
    """The most that one fixed answer can score."""
    assert isinstance(store, ExampleStore)
    counts = Counter(tuple(example.labels) for example in store.items())
    return {"accuracy": max(counts.values()) / store.count, "examples": store.count}
