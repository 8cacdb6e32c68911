"""Distillation between task models: the task's own terms, and the divergence of each decision from a teacher's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from parelm.data.batch import Batch, real_tokens
from parelm.models.base import LanguageModel
from parelm.models.blocks import blocks_of, outputs_of
from parelm.objectives.base import Objective, Result, Term
from parelm.objectives.distillation.hidden_states import hidden_state_loss


class TaughtTask(Objective):
    """`weight` gives the teacher's share at present."""

    def __init__(
        self,
        task: Objective,
        teacher: LanguageModel,
        divergence: Callable[[Tensor, Tensor], Tensor],
        weight: Callable[[], float],
        hidden_weight: float,
    ) -> None:
        self._task, self._teacher = task, teacher.eval().requires_grad_(False)
        self._divergence, self._weight, self._hidden_weight = divergence, weight, hidden_weight

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return self._task.counts(batch) | {"positions": batch.targets.new_tensor(batch.tokens)}

    def __call__(self, model: LanguageModel, batch: Batch, state: Any) -> Result:
        our_blocks, their_blocks = (
            blocks_of(network) if self._hidden_weight else [] for network in (model, self._teacher)
        )
        with torch.no_grad(), outputs_of(their_blocks) as theirs:
            wanted = self._teacher.predictions(self._teacher.read(batch), batch)
        with outputs_of(our_blocks) as ours:
            result = self._task(model, batch, state)
        samples, weight = result.output.samples, self._weight()
        given = model.predictions(result.output, batch.repeated(samples))
        terms = {
            name: term if name in self._task.untaught else term._replace(weight=term.weight * (1 - weight))
            for name, term in result.terms.items()
        }
        terms["teacher_loss"] = Term(
            self._divergence(given, wanted.repeat(samples, 1)) / samples, weight=weight
        )
        if self._hidden_weight:
            real = real_tokens(batch.inputs, batch.present)
            states = ([hidden[real] for hidden in found] for found in (ours[: len(our_blocks)], theirs))
            total = hidden_state_loss(*([*layers, layers[-1]] for layers in states))
            terms["hidden_loss"] = Term(total, "positions", self._hidden_weight)
        return Result(terms, result.output)

    def metrics(self) -> dict[str, float]:
        return {"teacher_weight": self._weight()}
