"""What needs no model at all. A model that a run has trained must beat it."""

from collections import Counter
from typing import Any

import numpy as np

from parelm.data.stores.examples import ExampleStore, Store
from parelm.data.stores.tokens import TokenStore
from parelm.evaluation.perplexity import perplexity_of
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
