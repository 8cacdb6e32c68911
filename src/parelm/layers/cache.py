"""The neural cache (Grave et al., 2017): a word is likelier if it followed a like hidden state lately."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from parelm.layers.linear import linear

_QUERY_CHUNK = 256
_NO_PROBABILITY = 1e-30  # In place of 0, whose logarithm has no gradient.


class Recall(NamedTuple):
    """Recent positions, oldest first and ending with the current window. Rows never mix."""

    hidden: Tensor  # [rows, positions, width]
    ids: Tensor  # [rows, positions]: the input at each, which is the word that followed the one before.


class NeuralCache(nn.Module):
    """p = (1 − λ)·p_model + λ·p_cache, where p_cache weighs earlier positions by softmax(θ·h_i·h_j)."""

    size: Tensor

    def __init__(self, size: int, theta: float, share: float) -> None:
        super().__init__()
        self.register_buffer("size", torch.tensor(size))
        self.raw_theta = nn.Parameter(torch.zeros(()))
        self.raw_share = nn.Parameter(torch.zeros(()))
        self.assign(theta, share)

    @torch.no_grad()
    def assign(self, theta: float, share: float) -> None:
        self.raw_theta.fill_(theta + math.log(-math.expm1(-theta)))
        self.raw_share.fill_(math.log(share / (1 - share)))

    @property
    def theta(self) -> Tensor:
        return functional.softplus(self.raw_theta)

    @property
    def share(self) -> Tensor:
        """λ."""
        return torch.sigmoid(self.raw_share)

    def recall(self, hidden: Tensor, ids: Tensor, past: list[Tensor] | None) -> Recall:
        if past is None:
            return Recall(hidden, ids)
        return Recall(torch.cat([past[0], hidden], 1), torch.cat([past[1], ids], 1))

    def carried(self, recall: Recall) -> list[Tensor]:
        return [part[:, -int(self.size) :].detach() for part in recall]

    def _attention(
        self, recall: Recall, queries: int, theta: Tensor
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """For chunks of the last `queries` positions: their place, weights on earlier positions, those words."""
        total, size = recall.ids.shape[1], int(self.size)
        first = total - queries
        for start in range(max(1, first), total, _QUERY_CHUNK):
            stop, oldest = min(total, start + _QUERY_CHUNK), max(0, start - size)
            asking, keys = recall.hidden[:, start:stop] * theta, recall.hidden[:, oldest : stop - 1]
            scores = linear(asking[0], keys[0])[None] if len(keys) == 1 else asking @ keys.mT
            visible = (
                torch.ones_like(scores[0], dtype=torch.bool)
                .tril(start - oldest - 1)
                .triu(start - oldest - size)
            )
            mask_bias = torch.where(visible, 0.0, -torch.inf).to(scores.dtype)
            weights = (scores + mask_bias).softmax(-1, dtype=theta.dtype)
            yield slice(start - first, stop - first), weights, recall.ids[:, oldest + 1 : stop]

    def target_probs(self, recall: Recall, targets: Tensor, theta: Tensor) -> Tensor:
        """p_cache of [rows, length] targets. It is 0 at the start of a text, where the cache is empty."""
        probs = theta.new_zeros(targets.shape)
        for place, weights, words in self._attention(recall, targets.shape[1], theta):
            probs[:, place] = torch.where(words[:, None] == targets[:, place, None], weights, 0).sum(-1)
        return probs

    def mix_targets(self, recall: Recall, log_probs: Tensor, targets: Tensor) -> Tensor:
        mixed = mix(log_probs, self.target_probs(recall, targets, self.theta), self.raw_share)
        starts_text = recall.ids.shape[1] == targets.shape[1]
        return torch.cat([log_probs[:, :1], mixed[:, 1:]], 1) if starts_text else mixed

    def mix_next(self, recall: Recall, log_probs: Tensor) -> Tensor:
        """`log_probs` is [rows, vocabulary], for the token after the last position."""
        chunk = next(self._attention(recall, 1, self.theta), None)
        if chunk is None:  # The cache is empty.
            return log_probs
        _, weights, words = chunk
        return mix(
            log_probs, torch.zeros_like(log_probs).scatter_add(1, words, weights[:, 0]), self.raw_share
        )


def mix(model_log_probs: Tensor, cache_probs: Tensor, share_logit: Tensor) -> Tensor:
    from_cache = cache_probs.clamp_min(_NO_PROBABILITY).log() + functional.logsigmoid(share_logit)
    return torch.logaddexp(model_log_probs + functional.logsigmoid(-share_logit), from_cache)
