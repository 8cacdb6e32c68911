"""Cross-entropy on a batch's labels: the next token, a masked one, or a target's."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from parelm.core.config import ProperFraction
from parelm.core.derivatives import needs_second_order
from parelm.core.errors import UserError
from parelm.data.batch import IGNORED, Batch, TaskName
from parelm.models.base import LanguageModel, Output
from parelm.objectives.base import OBJECTIVES, Objective, ObjectiveConfig, ObjectiveSetting, Result, Term
from parelm.objectives.chunked import chunked_loss, cross_entropy_with_gradient, scored_rows


class LabelsConfig(ObjectiveConfig):
    label_smoothing: ProperFraction = 0.0
    """The share of the target that is spread over the other tokens but padding."""

    def check_models(self, model: LanguageModel, others: Mapping[str, LanguageModel]) -> None:
        if self.label_smoothing and model.linear_head() is None:
            raise UserError("label_smoothing needs a plain output layer, and this model has none. Drop it.")

    def build(self, setting: ObjectiveSetting) -> "Labels":
        tokenizer = setting.tokenizer
        return Labels(
            self.label_smoothing, None if tokenizer.pad_id == tokenizer.eos_id else tokenizer.pad_id
        )


@OBJECTIVES.register
class CausalConfig(LabelsConfig):
    tasks: ClassVar[tuple[TaskName, ...]] = ("causal",)
    kind: str = "causal"
    """Cross-entropy of the next token."""


@OBJECTIVES.register
class MaskedConfig(LabelsConfig):
    tasks: ClassVar[tuple[TaskName, ...]] = ("masked",)
    kind: str = "masked"
    """Cross-entropy of masked tokens (Devlin et al., 2019)."""


@OBJECTIVES.register
class Seq2SeqConfig(LabelsConfig):
    tasks: ClassVar[tuple[TaskName, ...]] = ("seq2seq",)
    kind: str = "seq2seq"
    """Cross-entropy of an encoder-decoder's target."""


class Labels(Objective):
    """`pad_id` is a token that only pads, and so gets no share of the smoothing."""

    def __init__(self, smoothing: float = 0.0, pad_id: int | None = None) -> None:
        self._smoothing = smoothing
        self._pad_id = pad_id

    def __call__(self, model: LanguageModel, batch: Batch, state: Any) -> Result:
        output = model.read(batch, state)
        if not self._smoothing:
            return Result({"label_loss": Term(label_loss(model, output, batch.targets))}, output)
        wanted = batch.targets[batch.targets != IGNORED]
        hidden, settings = scored_rows(output.hidden, batch.targets), (self._smoothing, self._pad_id)
        if needs_second_order():
            smoothed, plain = _smoothed(model.log_probs(hidden), wanted, *settings)[0].unbind()
        else:
            smoothed, plain = chunked_loss(
                hidden,
                model,
                lambda logits, rows: smoothed_with_gradient(logits, wanted[rows], *settings),
                sums=2,
            )
        return Result({"smoothed_loss": Term(smoothed), "label_loss": Term(plain, weight=0)}, output)


def label_loss(model: LanguageModel, output: Output, targets: Tensor) -> Tensor:
    """The summed cross-entropy of the targets."""
    if model.linear_head() is None or needs_second_order():
        return -scored_rows(model.target_log_probs(output, targets.clamp_min(0)), targets).sum()
    wanted = targets[targets != IGNORED]
    hidden = scored_rows(output.hidden, targets)
    (loss,) = chunked_loss(
        hidden, model, lambda logits, rows: cross_entropy_with_gradient(logits, wanted[rows])
    )
    return loss


def _smoothed(
    log_probs: Tensor, targets: Tensor, smoothing: float, pad_id: int | None
) -> tuple[Tensor, Tensor, float]:
    """The divergence and the plain loss; then each token's share of ε, and what the target has on top."""
    each = smoothing / (log_probs.shape[1] - (1 if pad_id is None else 2))
    spread, extra = log_probs.new_full(log_probs.shape[1:], each), 1 - smoothing - each
    if pad_id is not None:
        spread[pad_id] = 0
    plain = -log_probs.gather(1, targets[:, None]).sum()
    entropy = -(1 - smoothing) * math.log(1 - smoothing) - smoothing * math.log(each)
    divergence = extra * plain - (log_probs.sum(0) * spread).sum() - len(targets) * entropy
    return torch.stack([divergence, plain]), spread, extra


def smoothed_with_gradient(
    logits: Tensor, targets: Tensor, smoothing: float, pad_id: int | None
) -> tuple[Tensor, Tensor]:
    """The divergence from 1 − ε on the target and ε spread over the rest, and the plain loss; and the gradient."""
    log_probs = torch.log_softmax(logits, -1, out=logits)
    sums, spread, extra = _smoothed(log_probs, targets, smoothing, pad_id)
    gradient = log_probs.exp_().sub_(spread)
    return sums, gradient.scatter_add_(1, targets[:, None], gradient.new_full((len(targets), 1), -extra))
