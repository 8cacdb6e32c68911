"""The losses of classifiers, taggers and parsers."""

from abc import abstractmethod
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from parelm.core.config import ProperFraction
from parelm.data.batch import IGNORED, Batch
from parelm.models.base import LanguageModel, evaluation_mode, normalized
from parelm.models.task_model import TaskModel
from parelm.objectives.base import (
    OBJECTIVES,
    Objective,
    ObjectiveSetting,
    PlainObjectiveConfig,
    Result,
    Term,
)


@OBJECTIVES.register
class ClassifyConfig(PlainObjectiveConfig):
    kind: str = "classify"
    """Cross-entropy of a text's label."""
    label_smoothing: ProperFraction = 0.0
    """The share of the target that is spread evenly over all labels."""
    dropout: bool = True
    """If false, all of the model's dropout is off, which is faster on a CPU."""
    word_dropout: ProperFraction = 0.0
    """The share of tokens that are read as masked or unknown, so that the model learns from a new word's
    context."""

    def build(self, setting: ObjectiveSetting) -> Objective:
        return self._labelling(setting, by_sentence=False)

    def _labelling(self, setting: ObjectiveSetting, by_sentence: bool) -> Objective:
        tokenizer = setting.tokenizer
        unknown = tokenizer.pad_id if tokenizer.unknown_id is None else tokenizer.unknown_id
        word_dropout = self.word_dropout, unknown if tokenizer.mask_id is None else tokenizer.mask_id
        return Labelling(self.label_smoothing, by_sentence, self.dropout, word_dropout)


@OBJECTIVES.register
class TagConfig(ClassifyConfig):
    kind: str = "tag"
    """Cross-entropy of each word's tag, or of an extractor's call."""
    average: Literal["words", "sentences"] = "words"
    """With `sentences`, each counts alike, whatever its length."""

    def build(self, setting: ObjectiveSetting) -> Objective:
        return self._labelling(setting, self.average == "sentences")


@OBJECTIVES.register
class ParseConfig(PlainObjectiveConfig):
    kind: str = "parse"
    """Cross-entropy of each word's head and relation."""
    tag_weight: NonNegativeFloat = 1.0
    """The weight of the loss on parts of speech, for a head that predicts them."""

    def build(self, setting: ObjectiveSetting) -> Objective:
        return Parsing(self.tag_weight)


def losses_and_hits(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
    """For each target, and 0 where it is IGNORED. Smoothing spreads ε over all classes, the target too."""
    log_probs, scored = normalized(logits), targets != IGNORED
    losses = -log_probs.take_along_dim(targets.clamp_min(0)[..., None], -1)[..., 0]
    losses = losses.lerp(-log_probs.mean(-1), smoothing) if smoothing else losses
    return losses * scored, (log_probs.argmax(-1) == targets).to(losses.dtype)


class OnCodes(Objective):
    """The head reads a bottleneck's samples, not their mean, so that its noise reaches the task."""

    untaught = ("kl", "type_kl")

    @abstractmethod
    def _terms(self, model: TaskModel, codes: Tensor, batch: Batch) -> dict[str, Term]: ...

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return {"tokens": batch.scored_tokens, "sentences": batch.targets.new_tensor(len(batch.targets))}

    def __call__(self, model: LanguageModel, batch: Batch, state: Any) -> Result:
        assert isinstance(model, TaskModel)
        output = model.read(batch)
        terms = self._terms(model, output.hidden, batch.repeated(output.samples))
        terms = {name: term._replace(total=term.total / output.samples) for name, term in terms.items()}
        if model.bottleneck is not None:
            weights = {"kl": model.bottleneck.config.beta, "type_kl": model.bottleneck.config.gamma}
            terms |= {name: Term(total, weight=weights[name]) for name, total in output.divergences.items()}
        return Result(terms, output)


class Labelling(OnCodes):
    def __init__(
        self,
        smoothing: float = 0.0,
        by_sentence: bool = False,
        dropout: bool = True,
        word_dropout: tuple[float, int] = (0.0, 0),
    ) -> None:
        self._dropped_share, self._stand_in = word_dropout
        self._smoothing, self._by_sentence, self._dropout = smoothing, by_sentence, dropout

    def __call__(self, model: LanguageModel, batch: Batch, state: Any) -> Result:
        if self._dropped_share:
            dropped = torch.rand(batch.inputs.shape, device=batch.inputs.device) < self._dropped_share
            dropped[:, 0] = False
            batch = replace(batch, inputs=batch.inputs.masked_fill(dropped, self._stand_in))
        with nullcontext() if self._dropout else evaluation_mode(model):
            return super().__call__(model, batch, state)

    def _terms(self, model: TaskModel, codes: Tensor, batch: Batch) -> dict[str, Term]:
        losses, hits = losses_and_hits(model.head(codes, batch)["logits"], batch.targets, self._smoothing)
        loss = Term(losses.sum())
        if self._by_sentence:
            loss = Term((losses.sum(1) / (batch.targets != IGNORED).sum(1)).sum(), "sentences")
        return {"label_loss": loss, "accuracy": Term(hits.sum(), weight=0)}


class Parsing(OnCodes):
    """The scores that it logs take each word's best head, which need not make a tree."""

    def __init__(self, tag_weight: float = 1.0) -> None:
        self._tag_weight = tag_weight

    def _terms(self, model: TaskModel, codes: Tensor, batch: Batch) -> dict[str, Term]:
        assert batch.heads is not None and batch.tags is not None
        found = model.head(codes, batch, batch.heads)
        heads = batch.heads.masked_fill(batch.targets == IGNORED, IGNORED)
        arc_losses, attached = losses_and_hits(found["arc_logits"], heads)
        relation_losses, related = losses_and_hits(found["logits"], batch.targets)
        terms = {
            "arc_loss": Term(arc_losses.sum()),
            "relation_loss": Term(relation_losses.sum()),
            "uas": Term(attached.sum(), weight=0),
            "las": Term((attached * related).sum(), weight=0),
        }
        if "tag_logits" in found:
            losses, hits = losses_and_hits(found["tag_logits"], batch.tags)
            terms |= {
                "tag_loss": Term(losses.sum(), weight=self._tag_weight),
                "tag_accuracy": Term(hits.sum(), weight=0),
            }
        return terms
