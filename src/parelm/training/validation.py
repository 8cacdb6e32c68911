"""Validation during training: the best model so far, and patience."""

import json
import math
from dataclasses import asdict, replace
from typing import Any

from parelm.core.devices import random_state, restore_random_state
from parelm.core.group import Group
from parelm.core.trees import snapshot
from parelm.data.stores.examples import Store
from parelm.evaluation.dialogue_scores import DialogueScores
from parelm.evaluation.perplexity import token_limit
from parelm.evaluation.task_scores import AnyScores, DetectionScores
from parelm.models.io.folder import Bundle
from parelm.models.weights import count_parameters
from parelm.runtimes.pytorch import TorchRuntime
from parelm.tasks.registry import task_named
from parelm.tasks.scorer import Scorer
from parelm.training.config import ValidationConfig
from parelm.training.loop import Trainer

_AUTO_BUDGET = 1e11  # Parameters × tokens: a few seconds on a laptop.
_SHARE_OF_TOKENS = 0.1  # Of those trained on since the last. Scoring a token takes a third of the time.
_TIE_BREAK = 1e-6


class Validator:
    def __init__(
        self,
        config: ValidationConfig,
        trainer: Trainer,
        bundle: Bundle,
        store: Store,
        trained_tokens: float,
        is_held_out: bool = True,
    ) -> None:
        self.split_name = "validation" if is_held_out else "training data"
        self._config = config
        self._trainer = trainer
        self._runtime = TorchRuntime(bundle)
        parameters, clock = count_parameters(bundle.model), trainer.clock
        share = _SHARE_OF_TOKENS * clock.interval(config.every) / max(1, clock.total)
        max_tokens = token_limit(
            config.max_tokens, parameters, min(_AUTO_BUDGET, parameters * share * trained_tokens)
        )
        context = config.context or bundle.context
        self._scorer = Scorer(store, bundle.tokenizer, context, max_tokens, config.batch_size)
        self._unshared_limit = token_limit(config.max_tokens, parameters, _AUTO_BUDGET)
        self._task = task_named(bundle.model.task)
        self._headline = self._task.quality if self._task.quality.is_share else None
        self._sample = ""
        self._last_step = 0
        self._since_best = 0
        self._best_weights: dict[str, Any] | None = None
        self._best_cost: float | None = None
        self.best_step: int | None = None
        self._scores: dict[str, dict[str, Any]] = {}  # The last step's and the best one's.

    @property
    def due(self) -> bool:
        clock = self._trainer.clock
        return clock.finished or clock.step - self._last_step >= clock.interval(self._config.every)

    @property
    def due_at_start(self) -> bool:
        clock = self._trainer.clock
        return self._config.at_start and clock.step == 0 and not clock.finished

    @property
    def out_of_patience(self) -> bool:
        return self._config.patience is not None and self._since_best >= self._config.patience

    def validate(self) -> AnyScores:
        trainer = self._trainer
        randomness = random_state(trainer.model.device)
        trainer.model.eval()
        with trainer.methods.evaluating():
            scores = trainer.parallel.evaluated(self._score)
        restore_random_state(randomness, trainer.model.device)
        self._last_step = trainer.clock.step
        cost = trainer.parallel.group.gather(self._cost(scores))[0]  # Devices may differ in the last digit.
        # A discriminator's loss rises as its generator improves, so there the last model is the best.
        if trainer.methods.settled and self._runtime.task != "replaced":
            self._judge(cost)
        kept = {key: found for key, found in self._scores.items() if key == str(self.best_step)}
        self._scores = kept | {str(trainer.clock.step): asdict(scores)}
        trainer.parallel.group.wait()  # No worker may change shared weights while they are copied.
        return scores

    def _cost(self, scores: AnyScores) -> float:
        """A task model's loss can rise while it still gets better, as it grows surer of its mistakes."""
        if self._headline is None:
            return scores.loss
        return 1 - getattr(scores, self._headline.key) + _TIE_BREAK * scores.loss

    def _score(self, group: Group) -> AnyScores:
        if self._runtime.task == "replaced":
            self._sample = self._task.sample(self._runtime, self._scorer).continuation
        return replace(self._scorer, group=group)(self._runtime)

    def describe(self, scores: AnyScores) -> str:
        line = f"{self.split_name} loss {scores.loss:.4f}"
        if isinstance(scores, DetectionScores):
            line += f", AUC {scores.auc:.3f}, recall {scores.recall:.1%}, generator's loss {scores.generator_loss:.3f}"
            return f"{line}\n  {' '.join(self._sample.split())}"
        if isinstance(scores, DialogueScores):
            return f"{line}, choice accuracy {scores.choice_accuracy:.1%}"
        if self._headline is None:
            return line
        return f"{line}, {self._headline.name} {getattr(scores, self._headline.key):.1%}"

    def _judge(self, cost: float) -> None:
        if not math.isfinite(cost) or (self._best_cost is not None and cost >= self._best_cost):
            self._since_best += 1
            return
        self._best_cost, self.best_step, self._since_best = cost, self._trainer.clock.step, 0
        needs_copy = self._config.keep_best and not self._trainer.clock.finished
        self._best_weights = snapshot(self._trainer.weights_state()) if needs_copy else None

    def restore_best(self) -> int:
        """Put the best weights into the model, if they are kept. Returns the step that the model is from."""
        if self._best_weights is None or self.best_step is None:
            return self._trainer.clock.step
        self._trainer.load_weights_state(self._best_weights)
        return self.best_step

    def scores_at(self, step: int) -> dict[str, Any] | None:
        return self._scores.get(str(step))

    def state_dict(self) -> dict[str, Any]:
        return {
            "max_tokens": self._scorer.max_tokens,
            "last_step": self._last_step,
            "since_best": self._since_best,
            "best_loss": self._best_cost,
            "best_step": self.best_step,
            "best_weights": self._best_weights,
            "scores": json.dumps(self._scores),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The best loss holds only for the tokens that it was measured on. Before 0.3 they were not a share.
        self._scorer = replace(self._scorer, max_tokens=state.get("max_tokens", self._unshared_limit))
        self._last_step, self._since_best = state["last_step"], state["since_best"]
        self._best_cost, self.best_step = state["best_loss"], state["best_step"]
        self._scores = json.loads(state.get("scores", "{}"))
        # Windows cannot delete a file that is still mapped.
        self._best_weights = snapshot(state["best_weights"])
