"""A dialogue model's two heads: the words of the true reply, and the choice of it among distractors."""

from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from parelm.data.batch import IGNORED, Batch
from parelm.models.base import LanguageModel
from parelm.models.task_model import DialogueModel, chooses_rightly
from parelm.objectives.base import OBJECTIVES, Objective, ObjectiveSetting, PlainObjectiveConfig, Result, Term
from parelm.objectives.cross_entropy import label_loss
from parelm.objectives.labeled import losses_and_hits


@OBJECTIVES.register
class ReplyConfig(PlainObjectiveConfig):
    kind: str = "reply"
    """A dialogue model's losses."""
    language_weight: PositiveFloat = 2.0
    """The weight of the loss on the reply."""
    choice_weight: NonNegativeFloat = 1.0
    """That of choosing it among the candidates."""
    history_weight: NonNegativeFloat = 0.0
    """That of a loss on the history too, from which a new model learns faster."""

    def build(self, setting: ObjectiveSetting) -> "Replying":
        return Replying(self)


def _history_targets(batch: Batch) -> Tensor:
    before_reply = (batch.targets != IGNORED).cumsum(1) == 0
    return batch.inputs.roll(-1, 1).masked_fill(~before_reply, IGNORED)


class Replying(Objective):
    untaught = ("choice_loss",)

    def __init__(self, config: ReplyConfig) -> None:
        self._config = config

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        rows, history = (
            batch.targets.new_tensor(len(batch.targets)),
            (_history_targets(batch) != IGNORED).sum(),
        )
        return {"tokens": batch.scored_tokens, "replies": rows, "history": history}

    def __call__(self, model: LanguageModel, batch: Batch, state: Any) -> Result:
        assert isinstance(model, DialogueModel)
        config, output = self._config, model.read(batch)
        terms = {"label_loss": Term(label_loss(model, output, batch.targets), weight=config.language_weight)}
        if config.history_weight:
            total = label_loss(model, output, _history_targets(batch))
            terms["history_loss"] = Term(total, "history", config.history_weight)
        if config.choice_weight:
            logits = model.choice_logits(batch, output.hidden)
            losses, _ = losses_and_hits(logits, torch.zeros_like(batch.targets[:, 0]))
            terms["choice_loss"] = Term(losses.sum(), "replies", config.choice_weight)
            terms["choice_accuracy"] = Term(chooses_rightly(logits).sum().float(), "replies", 0)
        return Result(terms, output)
