"""The ever smaller shapes that a model can be cut to."""

import math
from dataclasses import dataclass
from typing import Any

from parelm.compression.base import Phase
from parelm.compression.pruning.structured import StructuredConfig
from parelm.compression.stack import phase_reached, sharing_weights
from parelm.core.errors import UserError
from parelm.models.base import LanguageModel
from parelm.models.surgery.backbone import Backbone

_CHANNELS = 32  # The smallest block of any format.
# Blocks go once FFNs have lost this much: a channel is easier to make up for than a whole block.
_FFN_SHARE_BEFORE_BLOCKS = 0.8


@dataclass(frozen=True)
class PruningPlan:
    """The shares to remove."""

    layers: float = 0.0
    ffn: float = 0.0

    def __bool__(self) -> bool:
        return bool(self.layers or self.ffn)

    def method(self) -> dict[str, Any]:
        return {"kind": "structured", "layers": self.layers, "ffn": self.ffn}

    def shape_of(self, model: LanguageModel) -> LanguageModel:
        """A model of the shape that it leaves, whose values mean nothing."""
        shaped = sharing_weights(model)
        if self:
            StructuredConfig(layers=self.layers, ffn=self.ffn).rehearse(shaped)
        return shaped


def pruning_plans(model: LanguageModel) -> list[PruningPlan]:
    """From none to the deepest. Each removes all that the one before does, and more.

    Depth and FFN width fall together. Heads stay, because llama.cpp cannot load every family with fewer.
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
    return cuts


def _share_removed(kept: int, whole: int) -> float:
    """A short decimal that gives `kept` once the count to remove is rounded down."""
    scale = 10 ** len(str(whole))
    return math.ceil((whole - kept) * scale / whole) / scale
