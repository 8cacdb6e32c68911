"""Scores a meta-trained model on tasks that it never saw, before and after it adapts to each."""

import functools
import random
from dataclasses import asdict
from typing import Any, Self

from pydantic import PositiveInt

from parelm.core.config import Config, parse
from parelm.core.files import StrPath, read_json
from parelm.data.stores.examples import ExampleStore, Store
from parelm.evaluation.dialogue_scores import score_replies
from parelm.inference.reply import Retriever
from parelm.models.io.folder import Bundle
from parelm.models.io.loading import own_folder
from parelm.models.task_model import DialogueModel
from parelm.objectives.dialogue import ReplyConfig
from parelm.optim.inner import InnerOptimizerConfig
from parelm.runner.dataloaders import StageData
from parelm.runner.run_folder import FACTS_FILE
from parelm.runtimes.pytorch import TorchRuntime
from parelm.tasks.headed.dialogue import turns_to_decode
from parelm.tasks.scorer import Scorer, reported_replies
from parelm.training.config import TrainingConfig
from parelm.training.meta.update import InnerLoop


class Adaptation(Config):
    """How a model was meta-trained to adapt, which its folder records."""

    inner: InnerOptimizerConfig = InnerOptimizerConfig()
    steps: PositiveInt = 10
    batch_size: PositiveInt = 8
    reply: ReplyConfig = ReplyConfig()  # A dialogue model's loss.

    @classmethod
    def taught_by(cls, stage: TrainingConfig) -> Self:
        assert stage.meta is not None
        reply = stage.objective if isinstance(stage.objective, ReplyConfig) else ReplyConfig()
        return cls(
            inner=stage.meta.inner,
            steps=stage.meta.adaptation_steps,
            batch_size=stage.batch_size,
            reply=reply,
        )

    @classmethod
    def of(cls, model: StrPath) -> Self | None:
        folder = own_folder(model)
        facts = read_json(folder / FACTS_FILE) if folder and (folder / FACTS_FILE).is_file() else {}
        return parse(cls, facts["adaptation"], FACTS_FILE) if "adaptation" in facts else None


def score_held_out_tasks(
    stage_data: StageData, inner_loop: InnerLoop, max_tokens: int | None, seed: int, steps: int
) -> dict[str, Any]:
    corpus, model = stage_data.corpus, stage_data.model
    bundle, found = Bundle(model, corpus.tokenizer, stage_data.context), {}
    runtime, talks = TorchRuntime(bundle), isinstance(model, DialogueModel)
    for name, (support, query) in corpus.held_out_tasks.items():
        scorer = Scorer(
            query,
            corpus.tokenizer,
            stage_data.context,
            max_tokens,
            decoded_replies=reported_replies(max_tokens),
        )
        stream = stage_data.task_stream(name, support, seed, in_episodes=False)
        model.eval()  # Also while it adapts, so that no quantizer's range moves.
        weights = inner_loop.adapted(next(stream) for _ in range(steps))
        before, after = scorer(runtime), inner_loop.using(weights, functools.partial(scorer, runtime))
        found[name] = {"before": asdict(before), "after": asdict(after)}
        found[name] |= _baselines(bundle, support, scorer, seed) if talks else {}
    return found


def _baselines(bundle: Bundle, support: Store, scorer: Scorer, seed: int) -> dict[str, Any]:
    """For the turns that the model replied to: the support's best turn, and any of that speaker's."""
    assert isinstance(support, ExampleStore)
    retriever, turns, chance = (
        Retriever(bundle, support.items()),
        turns_to_decode(scorer),
        random.Random(seed),
    )
    replies = {
        "retrieval": [retriever.reply_to(*turn) for turn in turns],
        "random": [chance.choice(retriever.choices(*turn)) for turn in turns],
    }
    return {name: asdict(score_replies(turns, texts)) for name, texts in replies.items()}
