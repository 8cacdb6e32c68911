"""Statistics of each layer's inputs on some text, gathered block by block so that memory stays near one model's."""

import math
from collections.abc import Iterator, Sequence
from typing import ClassVar

import torch
from pydantic import PositiveInt
from torch import nn

from parelm.compression.base import MethodConfig, MethodSetting
from parelm.compression.calibration.blockwise import input_of, recorded_calls, run_block_over
from parelm.compression.calibration.hessians import Hessians, Statistics
from parelm.compression.calibration.reconstruction import ResidualReconstruction
from parelm.core.errors import UserError
from parelm.data.batch import Batch
from parelm.models.base import LanguageModel, evaluation_mode
from parelm.models.blocks import blocks_of
from parelm.models.surgery.backbone import Backbone
from parelm.models.weights import Weight, head_parameter

_TOKENS_PER_INPUT = 8  # For the head's statistics, each token of which costs a pass through the whole model.


class CalibratedConfig(MethodConfig):
    acts_at_once: ClassVar[bool] = True
    tokens: PositiveInt = 16_384  # Of training text, in random windows.

    def batches(self, model: nn.Module, setting: MethodSetting, share: float = 1.0) -> list[Batch]:
        if not isinstance(model, LanguageModel) or setting.calibration_batches is None:
            raise UserError(f"{self.kind} needs text to calibrate on, so it runs only as part of a recipe.")
        return list(setting.calibration_batches(math.ceil(share * self.tokens)))

    @torch.no_grad()
    def statistics(
        self, model: nn.Module, weights: Sequence[Weight], setting: MethodSetting, refit: bool = False
    ) -> Iterator[Statistics]:
        """Each weight with the Hessians of its layers. Change it before you ask for the next.

        With `refit`, a Transformer's weights first make up for the changes to those before them.
        """
        inputs = self.batches(model, setting)
        assert isinstance(model, LanguageModel)
        blocks = blocks_of(model)
        in_blocks = {parameter for block in blocks for parameter in block.parameters()}
        with evaluation_mode(model):
            backbone = Backbone.if_known(model) if refit else None
            reconstruction = None if backbone is None else ResidualReconstruction(backbone, inputs)
            # First, so that the blocks are calibrated on the embeddings that they will really get.
            yield from _outside_blocks(
                model, inputs, [weight for weight in weights if weight.parameter not in in_blocks]
            )
            if backbone is not None and reconstruction is not None:
                yield from reconstruction.statistics(backbone, weights)
            elif blocks:
                yield from _block_by_block(model, blocks, inputs, weights)


def _outside_blocks(
    model: LanguageModel, inputs: list[Batch], weights: Sequence[Weight]
) -> Iterator[Statistics]:
    hessians, head = Hessians(weights), head_parameter(model)
    enough = math.ceil(max(4096, _TOKENS_PER_INPUT * model.width) / inputs[0].inputs.numel())
    with hessians.watching(model):
        for batch in inputs[:enough] if weights else ():
            hidden = model.read(batch).hidden
            if head is not None:
                hessians.add(head, hidden)
    return hessians.results()


def _block_by_block(
    model: LanguageModel, blocks: Sequence[nn.Module], inputs: list[Batch], weights: Sequence[Weight]
) -> Iterator[Statistics]:
    recorded = [recorded_calls(model, blocks, batch) for batch in inputs]
    hiddens, chained = [one.hidden for one in recorded], all(one.chained for one in recorded)
    for index, block in enumerate(blocks):
        owned, calls = set(block.parameters()), [one.calls[index] for one in recorded]
        hessians = Hessians([weight for weight in weights if weight.parameter in owned])
        if (
            not chained
        ):  # Something lies between the blocks, so only the whole model knows what this one reads.
            hiddens = [input_of(block, model.read, batch) for batch in inputs]
        with hessians.watching(block):
            run_block_over(block, hiddens, calls)
        yield from hessians.results()
        hiddens = run_block_over(block, hiddens, calls)  # Again, so that the next block sees the changed one.
