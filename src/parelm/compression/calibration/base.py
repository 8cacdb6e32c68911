"""The sequential pipeline: statistics of each layer's inputs on some text, gathered a block at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import ClassVar

import torch
from pydantic import PositiveInt
from torch import nn

from parelm.compression.base import MethodConfig, MethodSetting
from parelm.compression.calibration.block_checkpoints import BlockCheckpoints, Streams
from parelm.compression.calibration.blockwise import input_of, recorded_calls, run_block_over
from parelm.compression.calibration.hessians import Hessians, Statistics
from parelm.compression.calibration.reconstruction import ResidualReconstruction
from parelm.core.allocator import release_memory
from parelm.core.errors import UserError
from parelm.core.lazy_tensor import loaded
from parelm.core.progress import ProgressBar
from parelm.data.batch import Batch
from parelm.models.base import LanguageModel, evaluation_mode
from parelm.models.blocks import blocks_of
from parelm.models.surgery.backbone import Backbone
from parelm.models.weights import Weight, head_parameter

# For the head's statistics, each token of which costs a pass through the whole model.
_FEWEST_HEAD_TOKENS, _HEAD_SHARE = 2048, 0.25


class CalibratedConfig(MethodConfig):
    acts_at_once: ClassVar[bool] = True
    tokens: PositiveInt = 16_384  # Of training text, in random windows.

    def batches(self, model: nn.Module, setting: MethodSetting, share: float = 1.0) -> list[Batch]:
        if not isinstance(model, LanguageModel) or setting.calibration_batches is None:
            raise UserError(f"{self.kind} needs text to calibrate on, so it runs only as part of a recipe.")
        return list(setting.calibration_batches(math.ceil(share * self.tokens)))

    @torch.no_grad()
    def statistics(
        self,
        model: nn.Module,
        weights: Sequence[Weight],
        setting: MethodSetting,
        refit: bool = False,
        checkpoints: BlockCheckpoints | None = None,
    ) -> Iterator[Statistics]:
        """Each weight with the Hessians of its layers. Change it before you ask for the next.

        With `refit`, a Transformer's weights first make up for the changes to those before them. Those that
        `checkpoints` holds are restored, and left out.
        """
        inputs = self.batches(model, setting)
        assert isinstance(model, LanguageModel)
        blocks = blocks_of(model)
        in_blocks = {parameter for block in blocks for parameter in block.parameters()}
        with evaluation_mode(model):
            backbone = Backbone.if_known(model) if refit else None
            walk = _PlainWalk(model, inputs) if backbone is None else ResidualReconstruction(backbone, inputs)
            done, streams = (0, []) if checkpoints is None else checkpoints.restore()
            if (
                not done
            ):  # First, so that the blocks are calibrated on the embeddings that they will really get.
                outside = [weight for weight in weights if weight.parameter not in in_blocks]
                yield from _outside_blocks(model, inputs, outside)
                if checkpoints is not None:
                    checkpoints.save([])
            first = max(0, done - 1)
            if first == len(blocks):
                return
            walk.start(streams)
            del streams
            with ProgressBar(self.kind, "block", first, len(blocks)) as progress:
                for index in range(first, len(blocks)):
                    release_memory()
                    with loaded(blocks[index].parameters()):
                        yield from walk.through(index, weights)
                    if checkpoints is not None:
                        checkpoints.save(walk.streams)
                    progress.advance_to(index + 1)


def _outside_blocks(
    model: LanguageModel, inputs: list[Batch], weights: Sequence[Weight]
) -> Iterator[Statistics]:
    hessians, head = Hessians(weights), head_parameter(model)
    enough = max(_FEWEST_HEAD_TOKENS / inputs[0].inputs.numel(), _HEAD_SHARE * len(inputs))
    with hessians.watching(model):
        for batch in inputs[: math.ceil(enough)] if weights else ():
            hidden = model.read(batch).hidden
            if head is not None:
                hessians.add(head, hidden)
    return hessians.results()


class _PlainWalk:
    """Each block is calibrated on what the changed blocks before it give."""

    def __init__(self, model: LanguageModel, inputs: list[Batch]) -> None:
        self._model, self._blocks, self._inputs = model, blocks_of(model), inputs

    def start(self, streams: Streams) -> None:
        recorded = [recorded_calls(self._model, self._blocks, batch) for batch in self._inputs]
        self._calls, self._chained = [one.calls for one in recorded], all(one.chained for one in recorded)
        self.streams = streams or [[one.hidden for one in recorded]]

    def through(self, index: int, weights: Sequence[Weight]) -> Iterator[Statistics]:
        block, calls = self._blocks[index], [own[index] for own in self._calls]
        owned, (hiddens,) = set(block.parameters()), self.streams
        hessians = Hessians([weight for weight in weights if weight.parameter in owned])
        if (
            not self._chained
        ):  # Something lies between the blocks, so only the whole model knows what this one reads.
            hiddens = [input_of(block, self._model.read, batch) for batch in self._inputs]
        with hessians.watching(block):
            run_block_over(block, hiddens, calls)
        yield from hessians.results()
        self.streams = [
            run_block_over(block, hiddens, calls)
        ]  # Again, so that the next block sees the changed one.
