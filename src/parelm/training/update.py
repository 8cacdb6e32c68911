"""The update rule: how one step's batches become gradients."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from parelm.compression.base import Method
from parelm.core.trees import map_tensors
from parelm.data.batch import Batch
from parelm.data.chat.packing import in_passes
from parelm.models.base import LanguageModel
from parelm.objectives.base import Objective
from parelm.optim.groups import ParameterGroup
from parelm.training.distributed.base import Parallel
from parelm.training.precision import Precision


def _zeros() -> dict[str, Tensor]:
    return defaultdict(lambda: torch.tensor(0.0))


@dataclass
class _Tally:
    """Of one step."""

    counts: dict[str, Tensor] = field(default_factory=_zeros)
    sums: dict[str, Tensor] = field(default_factory=_zeros)
    divisors: dict[str, str] = field(default_factory=dict)
    penalty: Tensor | None = None


class Backpropagation:
    """Accumulates over batches. Each sum is divided by the whole step's count, and a penalty is added once."""

    def __init__(
        self,
        model: LanguageModel,
        objective: Objective,
        methods: Method,
        precision: Precision,
        parallel: Parallel | None = None,
    ) -> None:
        self._model = model
        self._objective = objective
        self._methods = methods
        self._precision = precision
        self._parallel = parallel or Parallel(model)
        self._carried: Any = None
        self._forgotten = False

    def __call__(self, batches: Sequence[Batch]) -> dict[str, Tensor]:
        """Leaves the gradients on the parameters. Returns `loss`, and the mean of each term."""
        parallel, tally = self._parallel, _Tally()
        for batch in batches:
            for name, count in self._objective.counts(parallel.counted(batch)).items():
                tally.counts[name] = tally.counts[name] + count
        passes = [part for batch in batches for part in self._passes(parallel.own(batch))]
        for number, batch in enumerate(passes, start=1):
            last, own = number == len(passes), batch.to(self._model.device)
            parallel.differentiate(
                functools.partial(self._loss, own, tally, last), self._precision.backward, last
            )
        parallel.reconcile()
        sums = parallel.totals(tally.sums)
        means = {"loss": sums["loss"]}
        for name, per in tally.divisors.items():
            means[name] = sums[name] / (tally.counts if per in tally.counts else sums)[per].clamp_min(1)
        return means if tally.penalty is None else means | {"penalty": tally.penalty.detach()}

    def _passes(self, batch: Batch) -> list[Batch]:
        """Not where processes meet in every pass, since their rows need not make equally many."""
        meets = self._parallel.meets_in_each_pass or (
            self._methods.observes and self._parallel.group.size > 1
        )
        return (
            list(in_passes(batch))
            if batch.packable and self._model.device.type == "cpu" and not meets
            else [batch]
        )

    def _loss(self, batch: Batch, tally: _Tally, last: bool) -> Tensor:
        if self._forgotten:
            batch, self._forgotten = replace(batch, continues=False), False
        with self._precision.autocast():
            result = self._objective(self._model, batch, self._carried if batch.continues else None)
        weighted = [term for term in result.terms.values() if term.weight]
        loss = torch.stack(
            [term.weight * term.total / tally.counts[term.per].clamp_min(1) for term in weighted]
        ).sum()
        tally.sums["loss"] = tally.sums["loss"] + loss.detach()
        for name, term in result.terms.items():
            if name != "loss":
                tally.sums[name], tally.divisors[name] = tally.sums[name] + term.total.detach(), term.per
        self._carried = map_tensors(Tensor.detach, result.output.state)
        if self._methods.observes:
            seen = result.output.hidden.detach(), batch.targets
            self._methods.observe(*map(self._parallel.group.concatenated, seen))
        tally.penalty = self._methods.penalty() if last else None
        # Every process has the same penalty, so averaging leaves it counted once.
        return self._parallel.loss_scale * loss + (0.0 if tally.penalty is None else tally.penalty)

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        return {}

    def forget(self) -> None:
        """Drop the carried state: a failed step may have poisoned it, or it belongs to other rows."""
        self._carried, self._forgotten = None, True

    def state_dict(self) -> dict[str, Any]:
        return {"carried": self._carried, "forgotten": self._forgotten}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._carried = map_tensors(lambda tensor: tensor.to(self._model.device), state["carried"])
        self._forgotten = state.get("forgotten", False)
