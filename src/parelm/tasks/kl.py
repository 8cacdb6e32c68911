"""How far one model's predictions are from another's, on the same tokens."""

import itertools
from dataclasses import asdict, dataclass
from typing import Any

import torch

from parelm.data.stores.examples import running_ids
from parelm.runtimes.base import Runtime
from parelm.tasks.headed.base import RowTask
from parelm.tasks.language.replaced import electra_of, replaced_by
from parelm.tasks.registry import task_named
from parelm.tasks.scorer import Scorer

_TOKENS = 512
_LONGEST_WINDOW = 256


@dataclass(frozen=True)
class Divergence:
    nats: float  # KL(reference ‖ model), a token.
    same_top_token: float
    tokens: int


class Reference:
    """Holds one model's predictions for the start of some data."""

    def __init__(self, runtime: Runtime, scorer: Scorer) -> None:
        store, length = scorer.store, min(scorer.context, _LONGEST_WINDOW)
        ids = running_ids(store)[:_TOKENS].tolist()
        self._windows = [ids[start : start + length] for start in range(0, len(ids), length)]
        if (bos_id := runtime.codec.bos_id) is not None:
            self._windows = [
                [bos_id, *itertools.dropwhile(lambda token: token == bos_id, window[1:])]
                for window in self._windows
            ]
        self._batch = None if runtime.task == "causal" else scorer.opening(runtime, _TOKENS)
        if self._batch is not None and runtime.task == "replaced":
            self._batch = replaced_by(electra_of(runtime), self._batch)
        self._log_probs = self._predictions(runtime)
        self._task = task_named(runtime.task)
        self._outputs = None
        if self._batch is not None and isinstance(self._task, RowTask):
            self._outputs = runtime.logits(self._batch)["logits"]

    def distance_of(self, runtime: Runtime, name: str) -> dict[str, Any]:
        """For a report's row: its `closeness` to the model called `name`, or else its `divergence`."""
        if self._batch is not None and self._outputs is not None and isinstance(self._task, RowTask):
            closeness = self._task.closeness(self._outputs, runtime.logits(self._batch)["logits"])
            if closeness is not None:
                return {"closeness": {"from": name, **closeness}}
        return {"divergence": {"from": name, **asdict(self.divergence_of(runtime))}}

    def _predictions(self, runtime: Runtime) -> torch.Tensor:
        if self._batch is not None:
            return runtime.predictions(self._batch)
        return torch.cat([runtime.window_logits(window).log_softmax(-1) for window in self._windows])

    def divergence_of(self, runtime: Runtime) -> Divergence:
        theirs, ours = self._predictions(runtime), self._log_probs
        nats = (ours.exp() * (ours - theirs)).sum(-1).mean().clamp_min(0)
        return Divergence(float(nats), float((theirs.argmax(1) == ours.argmax(1)).float().mean()), len(ours))
