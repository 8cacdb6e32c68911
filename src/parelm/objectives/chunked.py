"""Losses over the vocabulary, a chunk of tokens at a time.

Each chunk's gradient is formed in the forward pass, so its logits are dropped at once and never recomputed.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from parelm.core.derivatives import needs_second_order
from parelm.core.devices import batch_items
from parelm.data.batch import IGNORED
from parelm.layers.widening import HALF_TYPES, back_through
from parelm.models.base import LOGIT_BYTES, LanguageModel, chunk_rows

# Takes float32 logits [tokens, vocabulary], which it may overwrite, and the tokens' place in the batch.
# Returns some sums, the first of them the loss, and that loss's gradient on the logits.
ChunkLoss = Callable[[Tensor, slice], tuple[Tensor, Tensor]]

_CACHED_COLUMNS = 1024


def scored_rows(hidden: Tensor, targets: Tensor) -> Tensor:
    """[rows, length, ...] to [scored tokens, ...]."""
    scored = targets.flatten() != IGNORED
    flat = hidden.flatten(0, 1)
    return flat if scored.all() else flat[scored]


def cross_entropy_with_gradient(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The summed loss, and softmax minus one-hot, which overwrites `logits`."""
    wanted = targets[:, None]
    probs = torch.softmax(logits, -1, out=logits)
    # In float32 that reports at most 87 nats for a token. The gradient is exact whatever the loss.
    loss = -probs.gather(1, wanted).clamp_min(torch.finfo(probs.dtype).tiny).log().sum()
    return loss, probs.scatter_add_(1, wanted, probs.new_full(wanted.shape, -1.0))


def chunked_loss(hidden: Tensor, model: LanguageModel, loss: ChunkLoss, sums: int = 1) -> tuple[Tensor, ...]:
    """The `sums` that `loss` returns, over all of `hidden` [tokens, width]. Only the first has a gradient."""
    head = model.linear_head()
    assert head is not None
    assert not needs_second_order(), "this loss has one derivative only"
    if model.logit_cap is not None:
        loss = functools.partial(_under_cap, loss, model.logit_cap)
    first, rest = _ChunkedLoss.apply(hidden, head.weight, head.bias, loss, sums)
    return first, *rest


def _under_cap(loss: ChunkLoss, cap: float, logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
    squashed = logits.div_(cap).tanh_()
    sums, gradient = loss(squashed * cap, rows)
    return sums, gradient.mul_(squashed.square_().neg_().add_(1))


def _product(chunk: Tensor, matrix: Tensor, out: Tensor) -> Tensor:
    """A CPU clears its output and then adds to it, which is a tenth faster for a part that stays in the cache."""
    size = _CACHED_COLUMNS if chunk.is_cpu and chunk.dtype == torch.float32 else len(matrix)
    for rows, columns in zip(matrix.split(size), out.split(size, 1), strict=True):
        torch.mm(chunk, rows.to(chunk.dtype).T, out=columns)
    return out


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, loss: ChunkLoss, sums: int
    ) -> tuple[Tensor, Tensor]:
        device = hidden.device.type
        exact = torch.promote_types(weight.dtype, torch.float32)
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else exact
        widens = weight.dtype in HALF_TYPES and dtype == exact  # A frozen head, a tile at a time.
        matrix = weight if widens else weight.to(dtype)
        totals = weight.new_zeros(sums, dtype=exact)
        hidden_gradient = torch.empty_like(hidden)
        weight_gradient = torch.zeros_like(weight) if weight.requires_grad else None
        bias_gradient = None if bias is None else torch.zeros_like(bias)
        size = batch_items(hidden.device, chunk_rows(len(weight)), LOGIT_BYTES * len(weight))
        room = matrix.new_empty(min(size, len(hidden)), len(weight), dtype=dtype)  # One for all chunks.
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            chunk = hidden[rows].to(dtype)
            logits = _product(chunk, matrix, room[: len(chunk)]).to(exact)
            chunk_sums, gradient = loss(logits if bias is None else logits.add_(bias), rows)
            totals += chunk_sums
            if bias_gradient is not None:
                bias_gradient += gradient.sum(0)
            gradient = gradient.to(dtype)
            hidden_gradient[rows] = back_through(gradient, matrix) if widens else gradient @ matrix
            if weight_gradient is not None and dtype == weight.dtype:
                weight_gradient.addmm_(gradient.T, chunk)
            elif weight_gradient is not None:
                weight_gradient += gradient.T @ chunk
        ctx.save_for_backward(hidden_gradient, weight_gradient, bias_gradient)
        logged = totals[1:].clone()
        ctx.mark_non_differentiable(logged)
        return totals[0].clone(), logged

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if saved is None else saved.mul_(scale) for saved in ctx.saved_tensors), None, None
