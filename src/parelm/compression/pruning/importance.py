"""How much a Transformer needs each of its blocks, heads and FFN channels, measured on some text."""

import functools
import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from parelm.core.devices import batch_items
from parelm.data.batch import Batch
from parelm.data.chat.packing import CPU_PASS_TOKENS, in_passes
from parelm.models.base import LOGIT_BYTES
from parelm.models.blocks import BLOCK_BYTES, hidden_of, inputs_of
from parelm.models.surgery.backbone import Backbone

_SINK_GROWTH = 3  # Of the first token's norm in one block, relative to that of the others.


def drawn_from(log_probs: Tensor, generator: torch.Generator) -> Tensor:
    """[tokens, 1]: a token from each of a model's own predictions, so that a measure owes nothing to labels."""
    totals = log_probs.detach().exp().cumsum(-1)
    marks = torch.rand(len(totals), 1, generator=generator).to(totals) * totals[:, -1:]
    return torch.searchsorted(totals, marks).clamp_max(totals.shape[1] - 1)


@torch.no_grad()
def block_influence(backbone: Backbone, batches: Sequence[Batch], keep_sinks: bool = True) -> Tensor:
    """How far each block turns the hidden state: 1 − cos (Men et al., 2024).

    That mean over tokens overlooks the few blocks that make or remove an attention sink's massive activation
    (Sun et al., 2024). With `keep_sinks` they rank first.
    """
    totals = torch.zeros(len(backbone.blocks))

    def measure(index: int, _: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        after = hidden_of(output)
        totals[index] += (1 - functional.cosine_similarity(arguments[0], after, dim=-1)).mean().cpu()
        if keep_sinks and after.shape[1] > 1:
            growth = (after.norm(dim=-1).clamp_min(1e-12) / arguments[0].norm(dim=-1).clamp_min(1e-12)).log()
            excess = float((growth[:, 0].median() - growth[:, 1:].median()).abs())
            totals[index] += excess if excess > math.log(_SINK_GROWTH) else 0.0

    with ExitStack() as hooks:
        for index, block in enumerate(backbone.blocks):
            hooks.enter_context(block.register_forward_hook(functools.partial(measure, index)))
        for batch in batches:
            backbone.model.read(batch)
    return totals


def unit_importance(backbone: Backbone, batches: Sequence[Batch]) -> tuple[list[Tensor], list[Tensor]]:
    """For each block's heads, then its channels: the squared change in the loss, to first order, without each.

    The squares are summed over tokens, which estimates the Fisher information of a switch on the unit.
    """
    layers = [layer for block in backbone.blocks for layer in backbone.output_projections(block)]
    totals: list[Any] = [0.0] * len(layers)
    model, generator = backbone.model, torch.Generator().manual_seed(0)
    token_bytes = BLOCK_BYTES * len(backbone.blocks) * model.width + LOGIT_BYTES * model.vocab_size
    tokens = batch_items(model.device, on_cpu=0, item_bytes=token_bytes)

    def passes(batch: Batch) -> Iterable[Batch]:
        """Rows do not read each other, so short chats can share a pass, and on a GPU any rows can."""
        return in_passes(batch, max(CPU_PASS_TOKENS, tokens)) if batch.packable else batch.parts(tokens)

    for rows in (part for batch in batches for part in passes(batch)):
        with inputs_of(layers) as inputs, torch.enable_grad():
            log_probs = model.predictions(model.read(rows), rows)
            gradients = torch.autograd.grad(
                log_probs.gather(1, drawn_from(log_probs, generator)).sum(), inputs
            )
        for index, (x, gradient) in enumerate(zip(inputs, gradients, strict=True)):
            size = 1 if index % 2 else backbone.head_size
            by_unit = (x.detach() * gradient).flatten(0, -2).unflatten(1, (-1, size)).sum(2)
            totals[index] += by_unit.square().sum(0)
    totals = [total.cpu() for total in totals]
    return totals[0::2], totals[1::2]
