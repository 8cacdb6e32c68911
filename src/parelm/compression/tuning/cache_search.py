"""After training, searches the neural cache's θ and λ on validation text."""

import functools
import logging
import math
from collections.abc import Callable, Sequence

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from parelm.compression.base import METHODS, Method, MethodConfig, MethodSetting
from parelm.core.errors import UserError
from parelm.layers.cache import NeuralCache, Recall, mix
from parelm.models.native.adaptive import AdaptiveModel, CacheConfig

log = logging.getLogger(__name__)

_FINEST_STEP = 0.005  # Relative to the value.
_MOST_ROUNDS = 100  # A value whose best lies at 0 would shrink for ever.


def coordinate_search(loss: Callable[..., float], start: Sequence[float]) -> list[float]:
    """For each value in turn, try a step either way: take the better and lengthen the step, or halve it."""
    values, steps = list(start), [value / 20 for value in start]
    best = loss(*values)
    for _ in range(_MOST_ROUNDS):
        for index, step in enumerate(steps):
            tries = [
                [*values[:index], values[index] + change, *values[index + 1 :]] for change in (step, -step)
            ]
            lowest, where = min((loss(*setting), setting) for setting in tries)
            if lowest < best:
                best, values, steps[index] = lowest, where, 1.2 * step
            else:
                steps[index] = step / 2
        if all(step / value < _FINEST_STEP for step, value in zip(steps, values, strict=True)):
            break
    return values


def _as_adaptive(model: nn.Module) -> AdaptiveModel:
    if not isinstance(model, AdaptiveModel):
        raise UserError("cache_search needs a model that can have a cache: micronet, sru or transformer_xl.")
    return model


@METHODS.register
class CacheSearchConfig(MethodConfig):
    kind: str = "cache_search"
    """Tunes a neural cache's θ and λ on validation text when its stage ends. An SRU, Transformer-XL or MicroNet
    without a cache gets one."""
    size: PositiveInt | None = None
    """It may be longer than in training. By default, as trained."""
    max_tokens: PositiveInt = 32_768
    """The validation tokens to search on."""

    def rehearse(self, model: nn.Module) -> None:
        if (adaptive := _as_adaptive(model)).cache is None:
            adaptive.add_cache(CacheConfig())

    def build(self, model: nn.Module, setting: MethodSetting) -> "CacheSearch":
        model = _as_adaptive(model)
        if setting.validation_batches is None:
            raise UserError(
                "cache_search needs running validation text, so it runs only as part of a recipe."
            )
        return CacheSearch(self, model, setting)


class CacheSearch(Method):
    """A model that was trained without a cache is given one."""

    def __init__(self, config: CacheSearchConfig, model: AdaptiveModel, setting: MethodSetting) -> None:
        self._config = config
        self._model = model
        self._setting = setting

    @torch.no_grad()
    def finalize(self) -> None:
        model = self._model
        recall, log_probs, targets = self._read_once()
        cache = model.cache or model.add_cache(CacheConfig(share=0.1))
        if self._config.size is not None:
            cache.size.fill_(self._config.size)

        @functools.lru_cache(maxsize=4)
        def cache_probs(theta: float) -> Tensor:
            return cache.target_probs(recall, targets, log_probs.new_tensor(theta))

        def loss(share: float, theta: float) -> float:
            if not (0 < share < 1 and theta > 0):
                return math.inf
            mixed = mix(log_probs, cache_probs(theta), log_probs.new_tensor(share).logit())
            return -float(mixed[:, 1:].cpu().double().sum())  # The first position has an empty cache.

        share, theta = coordinate_search(loss, _starting_point(cache))
        cache.assign(theta, share)
        found = CacheConfig(size=int(cache.size), theta=theta, share=share)
        model.config = model.config.model_copy(update={"cache": found})
        log.info("Cache search: lambda %.4f and theta %.5f, for %d positions", share, theta, int(cache.size))

    def _read_once(self) -> tuple[Recall, Tensor, Tensor]:
        """Hidden states do not depend on the cache, so the model runs only once."""
        assert self._setting.validation_batches is not None
        model, state, parts, tokens = self._model.eval(), None, [], 0
        for batch in self._setting.validation_batches():
            output = model(batch.inputs, state, remember=True)
            log_probs = model.selected_log_probs(output.hidden[0], batch.targets.T).T
            parts.append((output.hidden, batch.inputs, log_probs, batch.targets))
            state, tokens = output.state, tokens + batch.targets.numel()
            if tokens >= self._config.max_tokens:
                break
        hidden, inputs, log_probs, targets = (torch.cat(pieces, 1) for pieces in zip(*parts, strict=True))
        return Recall(hidden, inputs), log_probs, targets


def _starting_point(cache: NeuralCache) -> list[float]:
    """Training can drive a value so near its bound that float32 rounds it there."""
    return [min(max(cache.share.item(), 1e-6), 1 - 1e-6), max(cache.theta.item(), 1e-9)]
