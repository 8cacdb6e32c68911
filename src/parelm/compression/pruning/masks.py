"""Choosing which weights to keep, and holding the others at zero. In every mask, True keeps."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parelm.compression.base import Method
from parelm.core.sharding import local, rows_for, whole
from parelm.models.record import record_of
from parelm.models.weights import Weight


def pruned_count(sparsity: float, size: int) -> int:
    """⌊sparsity·size⌋, safe from products such as 0.29·100 = 28.999…"""
    return min(size, math.floor(round(sparsity * size, 6)))


def magnitudes(weight: Weight, masks: dict[str, Tensor]) -> Tensor:
    """With −1 for weights that are already pruned, so that they stay the lowest."""
    found = whole(weight.parameter.detach()).abs()
    return torch.where(masks[weight.name].to(found.device), found, -1.0) if weight.name in masks else found


def apply_mask(tensor: Tensor, mask: Tensor) -> None:
    local(tensor).mul_(rows_for(tensor, mask))


def drop_lowest(scores: Tensor, count: int) -> Tensor:
    """A mask without exactly `count` entries. Ties go by position, so every process would agree."""
    flat = scores.flatten()
    if count <= 0:
        return torch.ones_like(scores, dtype=torch.bool)
    threshold = float(np.partition(flat.cpu().numpy(), count - 1)[count - 1])  # Far faster than kthvalue.
    keep = flat > threshold
    tied_to_keep = len(flat) - count - int(keep.count_nonzero())
    if tied_to_keep > 0:
        keep[(flat == threshold).nonzero()[-tied_to_keep:, 0]] = True
    return keep.view_as(scores)


def drop_lowest_overall(scores: Sequence[Tensor], count: int) -> list[Tensor]:
    keep = drop_lowest(torch.cat([tensor.flatten() for tensor in scores]), count)
    parts = keep.split([tensor.numel() for tensor in scores])
    return [part.reshape(tensor.shape).clone() for part, tensor in zip(parts, scores, strict=True)]


class ApplyMasks(Method):
    """Enforces the masks in a model's record, whichever method or earlier stage put them there."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = dict(model.named_parameters())
        self._masks = record_of(model).masks
        self.load_state_dict(dict(self._masks))
        self.after_step()

    def mask_gradients(self) -> None:
        for name, mask in self._masks.items():
            if (gradient := self._parameters[name].grad) is not None:
                apply_mask(gradient, mask)

    @torch.no_grad()
    def after_step(self) -> None:
        for name, mask in self._masks.items():
            apply_mask(self._parameters[name], mask)

    def reimpose(self) -> None:
        self.after_step()

    def finalize(self) -> None:
        self.after_step()

    def state_dict(self) -> dict[str, Any]:
        return dict(self._masks)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._masks.clear()
        self._masks.update({name: mask.to(self._parameters[name].device) for name, mask in state.items()})
