"""How far one model's predictions are from another's, on the same tokens."""

from dataclasses import dataclass

import torch

from parelm.data.store import TokenStore
from parelm.evaluation.runtime import Runtime

_TOKENS = 512
_LONGEST_WINDOW = 256


@dataclass(frozen=True)
class Divergence:
    nats: float  # KL(reference ‖ model), a token.
    same_top_token: float
    tokens: int


class Reference:
    """Holds one model's predictions for the start of some text."""

    def __init__(self, runtime: Runtime, store: TokenStore, context: int) -> None:
        ids, length = store.ids[:_TOKENS].tolist(), min(context, _LONGEST_WINDOW)
        self._windows = [ids[start : start + length] for start in range(0, len(ids), length)]
        self._log_probs = self._predictions(runtime)

    def _predictions(self, runtime: Runtime) -> torch.Tensor:
        return torch.cat([runtime.window_logits(window).log_softmax(-1) for window in self._windows])

    def divergence_of(self, runtime: Runtime) -> Divergence:
        theirs, ours = self._predictions(runtime), self._log_probs
        nats = (ours.exp() * (ours - theirs)).sum(-1).mean().clamp_min(0)
        return Divergence(float(nats), float((theirs.argmax(1) == ours.argmax(1)).float().mean()), len(ours))
