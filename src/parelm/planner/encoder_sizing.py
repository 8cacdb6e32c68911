"""Chooses the vocabulary, width and share of the blocks that a budget of bytes leaves an encoder."""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from parelm.compression.base import Phase
from parelm.compression.pruning.structured import StructuredConfig
from parelm.compression.pruning.surgeon import block_parameters, least_parameters
from parelm.compression.quantization.gptq import GptqConfig
from parelm.compression.stack import phase_reached, sharing_weights
from parelm.core.errors import UserError
from parelm.core.units import format_bytes
from parelm.data.sources.splits import Split
from parelm.formats.gguf import Q4_0, Q8_0
from parelm.models.io.folder import Bundle
from parelm.models.surgery.backbone import Backbone
from parelm.models.surgery.vocabulary import trim_to
from parelm.models.weights import weights_of
from parelm.planner.file_size import UnreachableSize, overhead_bytes
from parelm.recipes.budget import BudgetConfig
from parelm.runner.vocabulary import fitted_to_text

log = logging.getLogger(__name__)

_FOUR_BITS, _EIGHT_BITS = (number_format.byte_cost(1, 32) / 32 for number_format in (Q4_0, Q8_0))  # In bytes.
# A cut goes this much deeper than it must, for the most sensitive matrices' sake.
_ROOM_FOR_EIGHT_BITS = 1.15
# Where the embedding leaves room for less than this share of the blocks, one of these shares of the width goes.
_NARROWING_BELOW, _WIDTH_CUTS = 0.05, (0.33, 0.5, 0.66, 0.75)


@dataclass(frozen=True)
class EncoderShape:
    keep: float  # The share of the blocks' matrices.
    size: int  # The most that its file takes.
    trims: bool
    formats: dict[str, Any]  # The keys of `gptq` that choose them.
    fixed: int  # The bytes of all but the blocks' matrices.
    width_cut: float = 0.0
    left_by_width_cut: float = 1.0  # Of the blocks' matrices.


def choose_shape(bundle: Bundle, budget: BudgetConfig, train: Split) -> EncoderShape:
    """Quantization alone if that is enough; then trimming, if allowed; then a cut. It zeroes the model's weights.

    Both formats run on one kernel, so speed comes from spending the room on fewer weights of eight bits.
    """
    shape, trims = _shape_for(bundle, budget, trims=False), False
    can_trim = bundle.tokenizer.definition["model"]["type"] in ("WordPiece", "BPE")
    if budget.specialize and not can_trim:
        raise UserError(
            "This model's tokenizer cannot lose tokens, so --specialize can do nothing. Leave it out."
        )
    if budget.specialize and (isinstance(shape, int) or shape.keep < 1):
        twin = Bundle(sharing_weights(bundle.model), bundle.tokenizer, bundle.context)
        bundle, trims = trim_to(twin, fitted_to_text(bundle.tokenizer, train, "used")), True
        shape = _shape_for(bundle, budget, trims)
    # A small ELECTRA's embedding has a width of its own, so a narrower stream would gain nothing there.
    follows_width = bundle.model.input_table().weight.shape[1] == Backbone(bundle.model).body.width
    # The room goes to more weights in the blocks, so the narrower model is the slower.
    is_cramped = isinstance(shape, int) or (shape.keep < _NARROWING_BELOW and budget.prefer == "quality")
    if follows_width and is_cramped and bundle.model.task != "embeddings" and _can_cut(bundle.model):
        shape = _narrowed(bundle, budget, trims, shape)
    if isinstance(shape, EncoderShape):
        return shape
    hint = (
        ""
        if budget.specialize or not can_trim
        else " --specialize can go lower, by dropping the tokens that the texts do not use."
    )
    if phase_reached(bundle.model) > Phase.RESTRUCTURE:
        hint = " A pruned or quantized model cannot be cut, so to go lower start from its original."
    raise UnreachableSize(
        f"No onnx file of this model fits in {format_bytes(budget.size)}. The smallest reachable size is "
        f"{format_bytes(shape)} ({shape} bytes). Raise --size.{hint}"
    )


def _narrowed(
    bundle: Bundle, budget: BudgetConfig, trims: bool, shape: EncoderShape | int
) -> EncoderShape | int:
    """The widest that leaves the blocks half of the file, or room for all of them. Some models cannot narrow."""
    whole = block_parameters(Backbone(bundle.model))
    for cut in _WIDTH_CUTS:
        if isinstance(shape, EncoderShape) and (
            2 * shape.fixed <= budget.size or shape.keep >= shape.left_by_width_cut
        ):
            break
        with suppress(UserError):
            narrow = replace(bundle, model=sharing_weights(bundle.model))
            StructuredConfig(width=cut).rehearse(narrow.model)
            share, shape = block_parameters(Backbone(narrow.model)) / whole, _shape_for(narrow, budget, trims)
            if isinstance(shape, EncoderShape):
                shape = replace(shape, keep=share * shape.keep, width_cut=cut, left_by_width_cut=share)
    return shape


def _shape_for(bundle: Bundle, budget: BudgetConfig, trims: bool) -> EncoderShape | int:
    """Or else the least size that there is a shape for."""
    model, overhead = bundle.model, overhead_bytes(bundle, "onnx")
    backbone, weights = Backbone(model), weights_of(model)
    in_blocks = {parameter for block in backbone.blocks for parameter in block.parameters()}
    quantized = [weights[name] for name in GptqConfig(choices=[Q4_0.name]).candidates(model)]
    whole = sum(weight.parameter.numel() for weight in quantized if weight.parameter in in_blocks)
    # Every text goes through the small layers after the blocks, which calibration sees few tokens of.
    outside = {
        weight.name: Q4_0 if weight.is_embedding else Q8_0
        for weight in quantized
        if weight.parameter not in in_blocks
    }
    fixed = overhead + sum(form.byte_cost(*weights[name].matrix.shape) for name, form in outside.items())
    room, can_cut = budget.size - fixed, _can_cut(model) and whole == block_parameters(backbone)
    least = least_parameters(backbone) if can_cut else whole
    if room < least * _FOUR_BITS:
        return fixed + math.ceil(least * _FOUR_BITS)
    if budget.prefer == "speed":
        kept = room / _EIGHT_BITS
    else:
        kept = whole if room >= whole * _FOUR_BITS else room / _FOUR_BITS / _ROOM_FOR_EIGHT_BITS
    if budget.prefer == "speed" and kept < whole and not can_cut:
        log.warning("This model cannot be cut, so --prefer speed changes nothing")
    formats = {
        "size": budget.size - overhead,
        "choices": [Q4_0.name, Q8_0.name],
        "per_tensor": {name: form.name for name, form in outside.items()},
    }
    keep = min(1.0, max(kept, least + 0.5) / whole)
    if keep * whole * _EIGHT_BITS <= room + 1 and can_cut:  # Then there is no sensitivity to estimate.
        formats = {"bits": 8, "per_tensor": formats["per_tensor"]}
    return EncoderShape(
        keep, min(budget.size, fixed + math.ceil(keep * whole * _EIGHT_BITS)), trims, formats, fixed
    )


def _can_cut(model: torch.nn.Module) -> bool:
    try:
        Backbone.for_pruning(model)
    except UserError:
        return False
    return phase_reached(model) <= Phase.RESTRUCTURE
