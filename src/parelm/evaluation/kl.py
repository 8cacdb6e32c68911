"""How far one model's predictions are from another's, on the same tokens."""

import itertools
from dataclasses import dataclass

import torch

from parelm.data.stores.examples import running_ids
from parelm.evaluation.task_scores import Scorer, electra_of, replaced_by
from parelm.runtimes.base import Runtime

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

    def _predictions(self, runtime: Runtime) -> torch.Tensor:
        if self._batch is not None:
            return runtime.predictions(self._batch)
        return torch.cat([runtime.window_logits(window).log_softmax(-1) for window in self._windows])

    def divergence_of(self, runtime: Runtime) -> Divergence:
        theirs, ours = self._predictions(runtime), self._log_probs
        nats = (ours.exp() * (ours - theirs)).sum(-1).mean().clamp_min(0)
        return Divergence(float(nats), float((theirs.argmax(1) == ours.argmax(1)).float().mean()), len(ours))
