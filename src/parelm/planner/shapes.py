"""The ever smaller shapes that a model can be cut to."""

import math
from dataclasses import dataclass
from typing import Any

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
# A rotation unties the head, which costs more than a milder cut of the width would save.
_WIDEST_ROTATION, _NEXT_FACTOR = 2 / 3, 0.99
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
    layers, channels, cuts = all_layers, all_channels, [PruningPlan()]
    while layers > 1 or channels > _CHANNELS:
        block_is_due = (layers - 1) / all_layers >= channels / all_channels / _FFN_SHARE_BEFORE_BLOCKS
        if layers > 1 and (block_is_due or channels <= _CHANNELS):
            layers -= 1
        else:
            channels = (channels - 1) // _CHANNELS * _CHANNELS
        cuts.append(PruningPlan(_share_removed(layers, all_layers), _share_removed(channels, all_channels)))
    narrows = may_narrow and can_rotate(backbone) and backbone.has_free_head_size
    narrow = _narrow_plans(backbone) if narrows else {}
    if not narrow:
        return cuts
    shape, width = backbone.shape(backbone.blocks[0]), backbone.body.width

    def weights(cut: PruningPlan) -> float:
        kept = shape._replace(ffn_width=round((1 - cut.ffn) * shape.ffn_width))
        return (1 - cut.layers) * all_layers * _block_weights(backbone, width, kept)

    return [*(cut for cut in cuts if weights(cut) > max(narrow)), *narrow.values()]


def _narrow_plans(backbone: Backbone) -> dict[int, PruningPlan]:
    """By their blocks' weights. All dimensions shrink by one factor, and the FFN takes up the others' rounding."""
    whole, all_layers, all_width = (
        backbone.shape(backbone.blocks[0]),
        len(backbone.blocks),
        backbone.body.width,
    )
    plans, factor = dict[int, PruningPlan](), _WIDEST_ROTATION
    while factor * all_width >= _NARROWEST:
        step = next(step for step in _WIDTH_STEPS if factor * all_width >= 2.5 * step or step == _CHANNELS)
        width, layers = step * round(factor * all_width / step), max(1, round(factor * all_layers))
        most = max(1, round(whole.heads * width / all_width))
        heads, kv_heads = map(len, choose_heads(torch.zeros(whole.heads), whole.kv_heads, most, width))
        wanted = factor**3 * all_layers * _block_weights(backbone, all_width, whole) / layers
        bare, one_more = (
            _block_weights(backbone, width, BlockShape(heads, kv_heads, count)) for count in (0, 1)
        )
        channels = int((wanted - bare) / (one_more - bare)) // _CHANNELS * _CHANNELS
        shape = BlockShape(heads, kv_heads, min(max(channels, _CHANNELS), whole.ffn_width))
        if (weights := layers * _block_weights(backbone, width, shape)) < min(plans, default=math.inf):
            plans[weights] = PruningPlan(
                _share_removed(layers, all_layers),
                _share_removed(shape.ffn_width, whole.ffn_width),
                _share_removed(heads, whole.heads),
                _share_removed(width, all_width),
            )
        factor *= _NEXT_FACTOR
    return plans


def _block_weights(backbone: Backbone, width: int, shape: BlockShape) -> int:
    ffn = backbone.family.ffn
    per_channel = 1 + len(ffn.inputs) + ffn.fused
    return width * (2 * (shape.heads + shape.kv_heads) * backbone.head_size + per_channel * shape.ffn_width)


def _share_removed(kept: int, whole: int) -> float:
    """A short decimal that gives `kept` once the count to remove is rounded down."""
    scale = 10 ** len(str(whole))
    return math.ceil((whole - kept) * scale / whole) / scale
