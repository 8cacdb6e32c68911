"""Structured pruning that really removes a Transformer's blocks, heads, FFN channels and width."""

import itertools
import logging
import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor, nn

from parelm.compression.base import METHODS, MethodSetting, Phase
from parelm.compression.calibration.base import CalibratedConfig
from parelm.compression.calibration.reconstruction import ResidualReconstruction
from parelm.compression.pruning.importance import block_influence, unit_importance
from parelm.compression.pruning.masks import drop_lowest, drop_lowest_overall, pruned_count
from parelm.compression.pruning.width import cut_width
from parelm.compression.stack import sharing_weights
from parelm.core.config import ProperFraction
from parelm.core.errors import UserError
from parelm.data.batch import Batch
from parelm.layers.products import approximate_products
from parelm.models.base import evaluation_mode
from parelm.models.surgery.backbone import Backbone
from parelm.models.surgery.width import become, build_narrower, can_rotate
from parelm.models.weights import count_parameters, weights_of

log = logging.getLogger(__name__)

_RANKING_SHARE = 0.25  # Of the tokens. Ranking needs fewer than refitting, and a backward pass for each.
_WIDTH_SHARE = 0.5  # Its fits have only as many inputs as the new width.


class Kept(NamedTuple):
    """Indices within one block."""

    heads: Tensor
    kv_heads: Tensor
    channels: Tensor


class Ranking(NamedTuple):
    """The importance of each block's heads and channels, and of the blocks."""

    heads: list[Tensor]
    channels: list[Tensor]
    blocks: Tensor


def rank(
    backbone: Backbone,
    batches: Sequence[Batch],
    units: bool = True,
    blocks: bool = True,
    keep_sinks: bool = True,
) -> Ranking:
    """Units are ranked in the whole model, which is what the refitted one will stand in for."""
    with evaluation_mode(backbone.model):
        heads, channels = unit_importance(backbone, batches) if units else _in_order(backbone)
        return Ranking(
            heads,
            channels,
            block_influence(backbone, batches, keep_sinks) if blocks else torch.zeros(len(heads)),
        )


@METHODS.register
class StructuredConfig(CalibratedConfig):
    phase: ClassVar[Phase] = Phase.RESTRUCTURE
    kind: str = "structured"
    """Removes blocks, heads, FFN channels and hidden dimensions at the start of its stage. Give a share of at least
    one."""
    layers: ProperFraction = 0.0
    """The share of blocks to remove."""
    heads: ProperFraction = 0.0
    """The share of attention heads. Grouped-query attention may lose more."""
    ffn: ProperFraction = 0.0
    """The share of FFN channels."""
    width: ProperFraction = 0.0
    """The share of the hidden size. Heads go with it, as far as they must."""
    uniform: bool = True
    """Whether all blocks keep one shape, as llama.cpp and transformers need."""
    multiple: PositiveInt = 32
    """The FFN's width and the hidden size are rounded down to a multiple of this."""
    refit: bool = True
    """Whether what is left is refitted by least squares, to make up for what is removed."""
    keep_sinks: bool = True
    """Whether the blocks that make or remove an attention sink go last. They change most tokens little, and so
    would go early."""
    keep_first: bool = False
    """Whether the last blocks go, whatever their influence."""

    @model_validator(mode="after")
    def _check_something_goes(self) -> Self:
        if not (self.layers or self.heads or self.ffn or self.width):
            raise ValueError("give the share of layers, heads, ffn channels or width to remove")
        if self.width and not self.uniform:
            raise ValueError("a cut of the width gives every block one shape. Drop uniform: false")
        return self

    def rehearse(self, model: nn.Module) -> None:
        backbone, size = Backbone.for_pruning(model), count_parameters(model)
        self._remove_blocks(backbone, torch.zeros(len(backbone.blocks)))
        _prune_blocks(backbone, self.choose(backbone, *_in_order(backbone), quiet=True))
        # Otherwise the real cut may leave the blocks unlike.
        if self.uniform or not (self.heads or self.ffn):
            backbone.declare_shape()
        if self.kept_width(backbone) < backbone.body.width:
            rotates = self.refit and can_rotate(backbone)
            become(model, build_narrower(backbone, self.kept_width(backbone), rotates))
        if count_parameters(model) == size:
            raise UserError(
                f"{self.kind} would remove nothing, because its shares round down to 0. Raise them."
            )

    @approximate_products()
    def apply(self, model: nn.Module, setting: MethodSetting) -> None:
        backbone, batches = Backbone.for_pruning(model), self.batches(model, setting, _RANKING_SHARE)
        ranks_units, ranks_blocks = bool(self.heads or self.ffn or self.width), bool(self.layers)
        ranking = rank(backbone, batches, ranks_units, ranks_blocks and not self.keep_first, self.keep_sinks)
        with evaluation_mode(model):
            original = Backbone(sharing_weights(model))
            sources = self._remove_blocks(backbone, ranking.blocks.clone())
            heads, channels = (
                [scores[index] for index in sources] for scores in (ranking.heads, ranking.channels)
            )
            _prune_blocks(backbone, self.choose(backbone, heads, channels))
            backbone.declare_shape()
            if self.refit:
                output_projections = {
                    layer.weight for block in backbone.blocks for layer in backbone.output_projections(block)
                }
                weights = [
                    weight for weight in weights_of(model).values() if weight.parameter in output_projections
                ]
                reconstruction = ResidualReconstruction(original, self.batches(model, setting))
                reconstruction.refit(backbone, weights, sources)
            if (width := self.kept_width(backbone)) < backbone.body.width:
                cut_width(backbone, width, self.batches(model, setting, _WIDTH_SHARE), self.refit)

    def kept_width(self, backbone: Backbone) -> int:
        whole = backbone.body.width
        if not self.width:
            return whole
        step = math.lcm(self.multiple, 1 if backbone.has_free_head_size else backbone.head_size)
        return min(whole, max(1, (whole - pruned_count(self.width, whole)) // step) * step)

    def _remove_blocks(self, backbone: Backbone, influence: Tensor) -> list[int]:
        """Returns the indices of those that stay."""
        if self.keep_first:
            influence = -torch.arange(float(len(influence)))
        if backbone.family.first_block_stays:
            influence[0] = torch.inf
        staying = _best(influence, len(influence) - pruned_count(self.layers, len(influence))).tolist()
        backbone.keep_blocks(staying)
        return staying

    def choose(
        self, backbone: Backbone, head_scores: list[Tensor], channel_scores: list[Tensor], quiet: bool = False
    ) -> list[Kept]:
        head_counts, channel_counts = (
            self._counts(head_scores, self.heads),
            self._counts(channel_scores, self.ffn),
        )
        kept, at_minimum = [], []
        for index, block in enumerate(backbone.blocks):
            shape = backbone.shape(block)
            width = shape.ffn_width
            if self.ffn:
                width = min(width, max(1, channel_counts[index] // self.multiple) * self.multiple)
            if head_counts[index] < 1 or channel_counts[index] < width:
                at_minimum.append(index)
            heads, kv_heads = self._heads(backbone, head_scores[index], shape.kv_heads, head_counts[index])
            kept.append(Kept(heads, kv_heads, _best(channel_scores[index], width)))
        if at_minimum and not quiet:
            log.warning(
                "Blocks %s are held at their minimum of one head or %d channels", at_minimum, self.multiple
            )
        return kept

    def _heads(self, backbone: Backbone, scores: Tensor, kv_heads: int, most: int) -> tuple[Tensor, Tensor]:
        width = self.kept_width(backbone)
        divides = width if self.uniform and (self.heads or self.width) else None
        if width == backbone.body.width or backbone.has_free_head_size:
            return choose_heads(scores, kv_heads, max(1, most), divides)
        needed = width // backbone.head_size
        heads = choose_heads(scores, kv_heads, max(1, min(most, needed)), divides)
        if len(heads[0]) != needed:
            raise UserError(
                f"A {backbone.family.title} model of width {width} must have {needed} heads, and this cut leaves "
                f"{len(heads[0])}. Drop {self.kind}.heads, or choose another width."
            )
        return heads

    def _counts(self, scores: list[Tensor], share: float) -> list[int]:
        """How many of each block's units stay."""
        if self.uniform:
            return [len(units) - pruned_count(share, len(units)) for units in scores]
        masks = drop_lowest_overall(
            [units.float() for units in scores], pruned_count(share, sum(map(len, scores)))
        )
        return [int(mask.count_nonzero()) for mask in masks]


def _in_order(backbone: Backbone) -> tuple[list[Tensor], list[Tensor]]:
    """Scores for heads and channels, where it does not matter which of them stay."""
    shapes = [backbone.shape(block) for block in backbone.blocks]
    return [torch.arange(shape.heads) for shape in shapes], [
        torch.arange(shape.ffn_width) for shape in shapes
    ]


def _best(scores: Tensor, count: int) -> Tensor:
    return drop_lowest(scores.float(), len(scores) - count).nonzero()[:, 0]


def choose_heads(scores: Tensor, kv_heads: int, most: int, divides: int | None) -> tuple[Tensor, Tensor]:
    """The most query heads, up to `most`, that fall equally on their key heads. Returns the indices of both.

    The arrangement depends on the counts alone, and keeps as many key heads as it can.
    """
    by_group = scores.view(kv_heads, -1)
    arrangements = [
        (groups * per_group, groups, per_group)
        for groups, per_group in itertools.product(range(1, kv_heads + 1), range(1, by_group.shape[1] + 1))
        if groups * per_group <= most and (divides is None or divides % (groups * per_group) == 0)
    ]
    _, groups, per_group = max(arrangements)
    kept_groups = _best(by_group.topk(per_group).values.sum(1), groups)
    return torch.cat(
        [group * by_group.shape[1] + _best(by_group[group], per_group) for group in kept_groups]
    ), kept_groups


def _prune_blocks(backbone: Backbone, kept: list[Kept]) -> None:
    for block, indices in zip(backbone.blocks, kept, strict=True):
        backbone.prune_block(block, *indices)
