"""Scores a meta-trained model on tasks that it never saw, before and after it adapts to each."""

import functools
from dataclasses import asdict
from typing import Any

from parelm.evaluation.runtime import TorchRuntime
from parelm.evaluation.task_scores import Scorer
from parelm.models.folder import Bundle
from parelm.recipes.feeding import Feeder
from parelm.training.meta_update import Adapter


def score_held_out_tasks(
    feeder: Feeder, adapter: Adapter, max_tokens: int | None, seed: int
) -> dict[str, Any]:
    corpus, model, meta = feeder.corpus, feeder.model, feeder.stage.meta
    assert meta is not None
    runtime, found = TorchRuntime(Bundle(model, corpus.tokenizer, feeder.context)), {}
    for name, (support, query) in corpus.held_out_tasks.items():
        scorer, stream = (
            Scorer(query, corpus.tokenizer, feeder.context, max_tokens),
            feeder.task_stream(name, support, seed),
        )
        model.eval()  # Also while it adapts, so that no quantizer's range moves.
        weights = adapter.adapted(next(stream) for _ in range(meta.adaptation_steps))
        before, after = scorer(runtime), adapter.using(weights, functools.partial(scorer, runtime))
        found[name] = {"before": asdict(before), "after": asdict(after)}
    return found
