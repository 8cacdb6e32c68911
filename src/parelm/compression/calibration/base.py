"""The sequential pipeline: statistics of each layer's inputs on some text, gathered a block at a time."""

import itertools
import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from parelm.compression.base import MethodConfig, MethodSetting
from parelm.compression.calibration.activation_cache import CACHED_ABOVE, ActivationCache, activation_bytes
from parelm.compression.calibration.block_checkpoints import BlockCheckpoints, Streams
from parelm.compression.calibration.blockwise import (
    head_reader,
    input_of,
    loading_in_turn,
    recorded_calls,
    run_block_over,
)
from parelm.compression.calibration.hessians import Hessians, Statistics, has_hessian
from parelm.compression.calibration.reconstruction import ResidualReconstruction
from parelm.core.allocator import SMALL_PROCESS, release_memory
from parelm.core.devices import repeatable_attention
from parelm.core.errors import UserError
from parelm.core.lazy_tensor import loaded
from parelm.core.progress import ProgressBar
from parelm.data.batch import Batch
from parelm.models.base import LanguageModel, evaluation_mode
from parelm.models.blocks import blocks_of
from parelm.models.io.placement import keep_weights
from parelm.models.io.weight_store import reads_on_demand
from parelm.models.surgery.backbone import Backbone
from parelm.models.weights import Weight, count_parameters, head_parameter, weights_of

log = logging.getLogger(__name__)

_MOST_HEAD_TOKENS = 8192  # A head's inputs lie in few directions, which more would show no better.
_FEWEST_TOKENS = 1024  # Under a deadline. With fewer, error feedback does more harm than good.
_HESSIAN_COPIES = 3


class CalibratedConfig(MethodConfig):
    acts_at_once: ClassVar[bool] = True
    tokens: PositiveInt = 16_384
    """The calibration tokens, in random windows or examples of the training data."""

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
        generated: Sequence[Batch] = (),
    ) -> Iterator[Statistics]:
        """Each weight with the Hessians of its layers. Change it before you ask for the next.

        With `refit`, a Transformer's weights first make up for the changes to those before them. Those that
        `checkpoints` holds are restored, and left out. `generated` are more batches, of self-generated text.
        """
        inputs = interleaved(self.batches(model, setting), generated)
        assert isinstance(model, LanguageModel)
        blocks = blocks_of(model)
        in_blocks = {parameter for block in blocks for parameter in block.parameters()}
        with evaluation_mode(model), repeatable_attention(model.device):
            backbone = Backbone.if_known(model) if refit else None
            tokens = sum(batch.inputs.numel() for batch in inputs)
            activations = activation_bytes(tokens, model.width, widest_input(model))
            keep_weights(model, working_bytes := quantizing_bytes(model) + activations)
            is_cached = model.device.type == "cpu" and activations > CACHED_ABOVE
            cache = ActivationCache(setting.checkpoints if is_cached else None)
            walk = (
                _PlainWalk(model, inputs, cache)
                if backbone is None
                else ResidualReconstruction(backbone, inputs, cache)
            )
            # The blocks' own pass ends at the head, which then needs none to itself.
            head = head_parameter(model) if backbone is not None and model.task == "causal" else None
            head_input = None if head is None else head_reader(model, blocks, inputs[0])
            done, streams = (0, []) if checkpoints is None else checkpoints.restore(cache)
            finished = set() if checkpoints is None else checkpoints.finished
            outside = [
                weight
                for weight in weights
                if weight.parameter not in in_blocks and weight.name not in finished
            ]
            if not done:
                yield from _outside_blocks(
                    model, inputs, [one for one in outside if one.parameter is not head]
                )
                if checkpoints is not None:
                    checkpoints.save([])
            keep_weights(model, working_bytes)  # An embedding is now read from its codes.
            walk.start(streams)
            del streams
            yield from self._through_blocks(walk, blocks, max(0, done - 1), weights, setting, checkpoints)
            if head_input and (last := [weight for weight in outside if weight.parameter is head]):
                states = map(head_input, inputs, walk.streams[-1])
                _add_head_inputs(hessians := Hessians(last), head, states)
                del walk, states
                yield from hessians.results()

    def _through_blocks(
        self,
        walk: "_PlainWalk | ResidualReconstruction",
        blocks: Sequence[nn.Module],
        first: int,
        weights: Sequence[Weight],
        setting: MethodSetting,
        checkpoints: BlockCheckpoints | None,
    ) -> Iterator[Statistics]:
        """Where the deadline is at risk, the later blocks get fewer batches."""
        batches = planned = len(walk.streams[0])
        tokens = itertools.accumulate(hidden.shape[:-1].numel() for hidden in walk.streams[0])
        fewest = min(planned, 1 + sum(total < _FEWEST_TOKENS for total in tokens))
        last_seconds = pass_seconds = 0.0
        with ProgressBar(self.kind, "block", first, len(blocks)) as progress:
            for index in range(first, len(blocks)):
                began = time.monotonic()
                walk.keep(batches)
                release_memory(above=SMALL_PROCESS)
                with loaded(blocks[index].parameters()):
                    yield from walk.through(index, weights)
                # Dropped batches cannot be taken up again, so one slow block must not count.
                latest = time.monotonic() - began
                seconds, last_seconds = min(latest, last_seconds), latest
                if checkpoints is not None:
                    checkpoints.save(walk.streams)
                progress.advance_to(index + 1)
                if setting.deadline is not None and seconds and (left := len(blocks) - 1 - index):
                    pass_seconds = max(pass_seconds, seconds * len(blocks))
                    available = setting.deadline.seconds_left(pass_seconds)
                    batches = max(fewest, min(batches, round(batches * available / (left * seconds))))
        if batches < planned:
            log.info(
                "To keep to the deadline, the last blocks were calibrated on %d of %d batches",
                batches,
                planned,
            )


def interleaved(first: Sequence[Batch], second: Sequence[Batch]) -> list[Batch]:
    """Any beginning of the result has both in about their proportion."""
    placed = [
        ((index + 0.5) / len(part), batch) for part in (first, second) for index, batch in enumerate(part)
    ]
    return [batch for _, batch in sorted(placed, key=lambda entry: entry[0])]


def quantizing_bytes(model: nn.Module) -> int:
    """A block, and the Hessian of its widest layer with its factors."""
    is_lazy = reads_on_demand(model)
    held = max(map(count_parameters, blocks_of(model)), default=0) if is_lazy else count_parameters(model)
    return 4 * (held + _HESSIAN_COPIES * widest_input(model) ** 2)


def widest_input(model: nn.Module) -> int:
    weights = weights_of(model).values()
    return max((one.inputs for one in weights if one.is_compressible and has_hessian(one)), default=0)


def _outside_blocks(
    model: LanguageModel, inputs: list[Batch], weights: Sequence[Weight]
) -> Iterator[Statistics]:
    """From passes through the whole model, unless they are only looked up."""
    head = head_parameter(model)
    is_read = any(weight.parameter is head or not weight.is_embedding for weight in weights)
    hessians = Hessians(weights)
    with hessians.watching(model):
        _add_head_inputs(hessians, head, (model.read(batch).hidden for batch in inputs if is_read))
    return hessians.results()


def _add_head_inputs(hessians: Hessians, head: Tensor | None, states: Iterable[Tensor]) -> None:
    tokens = 0
    for hidden in states:
        if head is not None:
            hessians.add(head, hidden)
        if (tokens := tokens + hidden.shape[:-1].numel()) >= _MOST_HEAD_TOKENS:
            break


class _PlainWalk:
    """Each block is calibrated on what the changed blocks before it give."""

    def __init__(self, model: LanguageModel, inputs: list[Batch], cache: ActivationCache) -> None:
        self._model, self._blocks, self._inputs, self._cache = model, blocks_of(model), inputs, cache

    def start(self, streams: Streams) -> None:
        # A finished block may leave keys and values for later ones, which must round as they did when it was loaded.
        with loading_in_turn(self._blocks if streams else ()):
            recorded = [recorded_calls(self._model, self._blocks, batch) for batch in self._inputs]
        self._calls, self._chained = [one.calls for one in recorded], all(one.chained for one in recorded)
        self.streams = streams or [self._cache.keep(one.hidden for one in recorded)]

    def keep(self, batches: int) -> None:
        self._inputs, self._calls = self._inputs[:batches], self._calls[:batches]
        self.streams = [stream[:batches] for stream in self.streams]

    def through(self, index: int, weights: Sequence[Weight]) -> Iterator[Statistics]:
        block, calls = self._blocks[index], [own[index] for own in self._calls]
        owned, (hiddens,) = set(block.parameters()), self.streams
        hessians = Hessians([weight for weight in weights if weight.parameter in owned])
        # With something between the blocks, only the whole model knows what this one reads.
        if not self._chained:
            hiddens = self._cache.keep(input_of(block, self._model.read, batch) for batch in self._inputs)
        with hessians.watching(block):
            for _ in run_block_over(block, hiddens, calls):
                pass
        yield from hessians.results()
        # Again, so that the next block sees the changed one.
        self.streams = [self._cache.keep(run_block_over(block, hiddens, calls))]
