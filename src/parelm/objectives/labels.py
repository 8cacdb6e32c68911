"""Next-token prediction."""

from typing import Any

from torch import Tensor

from parelm.data.streams import IGNORED, Batch
from parelm.models.base import LanguageModel, Output
from parelm.objectives.base import OBJECTIVES, Objective, ObjectiveConfig, ObjectiveSetting, Result, Term
from parelm.objectives.chunked import chunked_loss, cross_entropy_with_gradient, scored_rows


@OBJECTIVES.register
class CausalConfig(ObjectiveConfig):
    kind: str = "causal"

    def build(self, setting: ObjectiveSetting) -> "Causal":
        return Causal()


class Causal(Objective):
    def __call__(self, model: LanguageModel, batch: Batch, state: Any) -> Result:
        output = model(batch.inputs, state, remember=model.carries_state)
        return Result({"label_loss": Term(label_loss(model, output, batch.targets))}, output)


def label_loss(model: LanguageModel, output: Output, targets: Tensor) -> Tensor:
    """The summed cross-entropy of the targets."""
    head = model.linear_head()
    if head is None:
        return -scored_rows(model.target_log_probs(output, targets.clamp_min(0)), targets).sum()
    wanted = targets[targets != IGNORED]
    hidden = scored_rows(output.hidden, targets)
    return chunked_loss(hidden, head, lambda logits, rows: cross_entropy_with_gradient(logits, wanted[rows]))[
        0
    ]
