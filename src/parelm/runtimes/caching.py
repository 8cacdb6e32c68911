"""Gives any causal model a neural cache as it reads or writes. Nothing is trained."""

from collections.abc import Sequence
from pydoc_data.topics import topics
from typing import Any

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn import functional

from parelm.core.config import Config, Length
from parelm.core.errors import UserError
from parelm.layers.cache import NeuralCache
from parelm.models.io.folder import Bundle
from parelm.runtimes.base import Runtime
from parelm.runtimes.pytorch import TorchRuntime

_PROBE_TOKENS = 512


class CachingConfig(Config):
    size: Length  # The positions that it looks back on.
    theta: PositiveFloat = 24.0  # Multiplies the cosine of two states.
    share: float = Field(0.1, gt=0, lt=1)


def with_cache(runtime: Runtime, config: CachingConfig | None, to_score: bool) -> Runtime:
    if config is None:
        return runtime
    if not isinstance(runtime, TorchRuntime) or runtime.task != "causal":
        raise UserError(
            "A cache reads a causal model's hidden states. Give its folder or hub name, or drop --cache."
        )
    if isinstance(getattr(runtime.model, "cache", None), NeuralCache):
        raise UserError("This model has a cache of its own. Drop --cache, or resize that with cache_search.")
    return CachingRuntime(runtime.bundle, config, to_score)


class CachingRuntime(TorchRuntime):
    """States are standardized channel by channel, so that a few huge ones do not decide, and one θ suits any model."""

    @torch.no_grad()
    def __init__(self, bundle: Bundle, config: CachingConfig, to_score: bool) -> None:
        super().__init__(bundle)
        self.carries_state |= to_score  # The cache outlasts a window, so those must come in order.
        self.decodes_rows = False
        self._cache = NeuralCache(config.size, config.theta, config.share).to(self._device)
        self._recalled: list[Tensor] | None = None
        # On a fixed text, since the scored one would give away what is still to come.
        ids = self.codec.encode(topics["specialnames"][: 8 * _PROBE_TOKENS])[
            : min(_PROBE_TOKENS, self.context)
        ]
        states = self.model(torch.tensor([ids], device=self._device)).hidden[0]
        self._mean, self._spread = states.mean(0), states.std(0, correction=0).clamp_min(1e-6)

    def _keys(self, hidden: Tensor) -> Tensor:
        return functional.normalize((hidden - self._mean) / self._spread, dim=-1)

    @torch.no_grad()
    def losses(self, inputs: Tensor, targets: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        (own, recalled), carries = state or (None, None), self.model.carries_state
        read = inputs = inputs.to(self._device)
        if self.codec.bos_id is not None and not carries:  # As every window does without a cache.
            read = torch.cat([torch.full_like(inputs[:, :1], self.codec.bos_id), inputs[:, 1:]], 1)
        output, targets = self.model(read, own, remember=carries), targets.to(self._device)
        recall = self._cache.recall(self._keys(output.hidden), inputs, recalled)
        log_probs = self._cache.mix_targets(recall, self.model.target_log_probs(output, targets), targets)
        return -log_probs.cpu(), (output.state, self._cache.carried(recall))

    def reset(self, room: int) -> None:
        self._state = self._recalled = None

    @torch.inference_mode()
    def feed(self, ids: Sequence[int]) -> Tensor:
        inputs = torch.tensor([ids], device=self._device)
        output = self.model(inputs, self._state, remember=True)
        recall = self._cache.recall(self._keys(output.hidden), inputs, self._recalled)
        self._state, self._recalled = output.state, self._cache.carried(recall)
        return self._cache.mix_next(recall, self.model.next_log_probs(output))[0].cpu()
