"""The update rule: how one step's batches become gradients."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from parelm.compression.base import Method
from parelm.core.trees import map_tensors
from parelm.data.streams import Batch
from parelm.models.base import LanguageModel
from parelm.objectives.base import Objective
from parelm.training.precision import Precision


class Backpropagation:
    """Accumulates over batches. Each sum is divided by the whole step's count, and a penalty is added once."""

    def __init__(
        self, model: LanguageModel, objective: Objective, methods: Method, precision: Precision
    ) -> None:
        self._model = model
        self._objective = objective
        self._methods = methods
        self._precision = precision
        self._carried: Any = None

    def __call__(self, batches: Sequence[Batch]) -> dict[str, Tensor]:
        """Leaves the gradients on the parameters. Returns `loss`, and the mean of each term."""
        counts: dict[str, Tensor] = defaultdict(lambda: torch.tensor(0))
        for batch in batches:
            for name, count in self._objective.counts(batch).items():
                counts[name] = counts[name] + count
        means: dict[str, Tensor] = defaultdict(lambda: torch.tensor(0.0))
        for batch in batches:
            with self._precision.autocast():
                result = self._objective(self._model, batch, self._carried if batch.continues else None)
            shares = {name: term.total / counts[term.per].clamp_min(1) for name, term in result.terms.items()}
            loss = torch.stack(
                [term.weight * shares[name] for name, term in result.terms.items() if term.weight]
            ).sum()
            self._precision.backward(loss)
            self._carried = map_tensors(Tensor.detach, result.output.state)
            self._methods.observe(result.output.hidden.detach(), batch.targets)
            for name, share in {"loss": loss, **shares}.items():
                means[name] = means[name] + share.detach()
        if (penalty := self._methods.penalty()) is not None:
            self._precision.backward(penalty)
            means["penalty"] = penalty.detach()
        return means

    def forget(self) -> None:
        """Drop the carried state, which a failed step may have poisoned."""
        self._carried = None

    def state_dict(self) -> dict[str, Any]:
        return {"carried": self._carried}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._carried = map_tensors(lambda tensor: tensor.to(self._model.device), state["carried"])
