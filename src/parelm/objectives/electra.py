"""Replaced-token detection: the generator's masked loss, and the discriminator's on what the generator drew."""

from typing import Any, ClassVar

import torch
from pydantic import PositiveFloat
from torch import Tensor

from parelm.data.batch import IGNORED, Batch, TaskName
from parelm.models.base import LanguageModel
from parelm.models.native.electra import Electra
from parelm.objectives.base import OBJECTIVES, Objective, ObjectiveConfig, ObjectiveSetting, Result, Term
from parelm.objectives.cross_entropy import Labels, label_loss

DISCRIMINATOR_WEIGHT = 50.0


@OBJECTIVES.register
class ReplacedTokensConfig(ObjectiveConfig):
    tasks: ClassVar[tuple[TaskName, ...]] = ("replaced",)
    kind: str = "electra"
    """Replaced-token detection (Clark et al., 2020)."""
    discriminator_weight: PositiveFloat = DISCRIMINATOR_WEIGHT
    """The weight of the discriminator's loss, beside the generator's."""

    def build(self, setting: ObjectiveSetting) -> "ReplacedTokens":
        return ReplacedTokens(Labels(), self.discriminator_weight)


class ReplacedTokens(Objective):
    """`detection` is the discriminator's own objective: its labels, or a teacher's verdicts too."""

    def __init__(self, detection: Objective, weight: float = DISCRIMINATOR_WEIGHT) -> None:
        self._detection = detection
        self._weight = weight

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return {"tokens": batch.scored_tokens, "positions": batch.targets.new_tensor(batch.tokens)}

    def __call__(self, model: LanguageModel, batch: Batch, state: Any) -> Result:
        assert isinstance(model, Electra)
        generated = model.generator.read(batch)
        terms = {"generator_loss": Term(label_loss(model.generator, generated, batch.targets))}
        shown = model.replaced(batch, generated)
        result = self._detection(model, shown, None)
        for name, term in result.terms.items():
            name = "discriminator_loss" if name == "label_loss" else name
            terms[name] = Term(term.total, "positions", self._weight * term.weight)
        with torch.no_grad():
            right = (model.log_probs(result.output.hidden).argmax(-1) == shown.targets) & (
                shown.targets != IGNORED
            )
        replaced = shown.targets == 1
        terms["accuracy"] = Term(right.sum().float(), "positions", 0)
        terms["replaced"] = Term(replaced.sum().float(), "positions", 0)
        terms["recall"] = Term((right & replaced).sum().float(), "replaced", 0)
        return Result(terms, result.output)

    def metrics(self) -> dict[str, float]:
        return self._detection.metrics()
