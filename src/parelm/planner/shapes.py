"""The ever smaller shapes that a model can be pruned to."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from parelm.compression.base import Phase
from parelm.compression.pruning.structured import StructuredConfig, choose_heads
from parelm.compression.stack import phase_reached, sharing_weights
from parelm.core.errors import UserError
from parelm.models.base import LanguageModel
from parelm.models.surgery.backbone import Backbone, BlockShape
from parelm.models.surgery.width import can_rotate

_CHANNELS = 32  # The smallest block of any format.
# Blocks go once FFNs have lost this much: a channel is easier to make up for than a whole block.
_FFN_SHARE_BEFORE_BLOCKS = 0.8
# A rotation unties the head, which costs more than milder pruning of the width would save.
_WIDEST_ROTATION, _NEXT_FACTOR = 2 / 3, 0.99
# The usual width of one head.
_NARROWEST = 64
# The largest that is fine enough. All of llama.cpp's types fit the first.
_WIDTH_STEPS = (256, 64, _CHANNELS)


@dataclass(frozen=True)
class PruningPlan:
    """The shares to remove."""

    layers: float = 0.0
    ffn: float = 0.0
    heads: float = 0.0
    width: float = 0.0

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def method(self) -> dict[str, Any]:
        return {"kind": "structured", **vars(self)}

    def shape_of(self, model: LanguageModel) -> LanguageModel:
        """A model of the shape that it leaves, whose values mean nothing."""
        shaped = sharing_weights(model)
        if self:
            StructuredConfig(**self.method()).rehearse(shaped)
        return shaped


class Shape(NamedTuple):
    width: int
    layers: int
    block: BlockShape

    @classmethod
    def of(cls, backbone: Backbone) -> "Shape":
        return cls(backbone.body.width, len(backbone.blocks), backbone.shape(backbone.blocks[0]))

    def weights(self, backbone: Backbone) -> int:
        """In the blocks."""
        return self.layers * _block_weights(backbone, self.width, self.block)

    def plan(self, backbone: Backbone) -> PruningPlan:
        whole = Shape.of(backbone)
        return PruningPlan(
            _share_removed(self.layers, whole.layers),
            _share_removed(self.block.ffn_width, whole.block.ffn_width),
            _share_removed(self.block.heads, whole.block.heads),
            _share_removed(self.width, whole.width),
        )


def pruning_plans(model: LanguageModel, may_narrow: bool = False) -> list[PruningPlan]:
    """From none to the deepest, with ever fewer weights in the blocks.

    Depth and FFN width fall together. Heads and the width follow if the model `may_narrow`, and can be rotated.
    """
    try:
        backbone = Backbone.for_pruning(model)
    except UserError:
        return [PruningPlan()]
    if phase_reached(model) > Phase.RESTRUCTURE:
        return [PruningPlan()]
    all_layers, all_channels = (
        len(backbone.blocks),
        min(backbone.shape(block).ffn_width for block in backbone.blocks),
    )
    layers, channels, plans = all_layers, all_channels, [PruningPlan()]
    while layers > 1 or channels > _CHANNELS:
        block_is_due = (layers - 1) / all_layers >= channels / all_channels / _FFN_SHARE_BEFORE_BLOCKS
        if layers > 1 and (block_is_due or channels <= _CHANNELS):
            layers -= 1
        else:
            channels = (channels - 1) // _CHANNELS * _CHANNELS
        plans.append(PruningPlan(_share_removed(layers, all_layers), _share_removed(channels, all_channels)))
    narrow = _narrow_plans(backbone) if may_narrow and _can_narrow(backbone) else {}
    if not narrow:
        return plans
    shape, width = backbone.shape(backbone.blocks[0]), backbone.body.width

    def weights(plan: PruningPlan) -> float:
        kept = shape._replace(ffn_width=round((1 - plan.ffn) * shape.ffn_width))
        return (1 - plan.layers) * all_layers * _block_weights(backbone, width, kept)

    return [*(plan for plan in plans if weights(plan) > max(narrow)), *narrow.values()]


def _narrow_plans(backbone: Backbone) -> dict[int, PruningPlan]:
    """By their blocks' weights. All dimensions shrink by one factor, and the FFN takes up the others' rounding."""
    whole = Shape.of(backbone)
    plans, factor = dict[int, PruningPlan](), _WIDEST_ROTATION
    while factor * whole.width >= _NARROWEST:
        width, layers = _rounded_width(factor * whole.width), max(1, round(factor * whole.layers))
        shape = _holding(
            backbone, factor**3 * whole.weights(backbone), width, layers, _heads_at(whole, width)
        )
        if (weights := shape.weights(backbone)) < min(plans, default=math.inf):
            plans[weights] = shape.plan(backbone)
        factor *= _NEXT_FACTOR
    return plans


def _rounded_width(width: float) -> int:
    step = next(step for step in _WIDTH_STEPS if width >= 2.5 * step or step == _CHANNELS)
    return step * round(width / step)


def _heads_at(whole: Shape, width: int) -> int:
    return max(1, round(whole.block.heads * width / whole.width))


def _holding(backbone: Backbone, weights: float, width: int, layers: int, most_heads: int) -> Shape:
    """With as many FFN channels as so many weights in the blocks leave room for."""
    whole = Shape.of(backbone)
    heads, kv_heads = whole.block.heads, whole.block.kv_heads
    if (width, most_heads) != (whole.width, heads):
        heads, kv_heads = map(len, choose_heads(torch.zeros(heads), kv_heads, most_heads, width))
    bare, one_more = (_block_weights(backbone, width, BlockShape(heads, kv_heads, count)) for count in (0, 1))
    channels = int((weights / layers - bare) / (one_more - bare)) // _CHANNELS * _CHANNELS
    return Shape(
        width, layers, BlockShape(heads, kv_heads, min(max(channels, _CHANNELS), whole.block.ffn_width))
    )


def _can_narrow(backbone: Backbone) -> bool:
    return can_rotate(backbone) and backbone.has_free_head_size


def _block_weights(backbone: Backbone, width: int, shape: BlockShape) -> int:
    ffn = backbone.family.ffn
    per_channel = 1 + len(ffn.inputs) + ffn.fused
    return width * (2 * (shape.heads + shape.kv_heads) * backbone.head_size + per_channel * shape.ffn_width)


def _share_removed(kept: int, whole: int) -> float:
    """A short decimal that gives `kept` once the count to remove is rounded down."""
    scale = 10 ** len(str(whole))
    return math.ceil((whole - kept) * scale / whole) / scale
