"""Chooses a specialist's width, depth and heads by measurement: each shape is cut and refitted on a little text."""

import copy
import functools
import logging
import time
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from parelm.compression.base import MethodSetting
from parelm.compression.pruning.structured import Ranking, StructuredConfig, rank
from parelm.core.clock import Clock
from parelm.data.batch import Batch
from parelm.data.collate import evenly
from parelm.models.base import LanguageModel
from parelm.models.io.folder import Bundle
from parelm.models.surgery.backbone import Backbone
from parelm.planner.shapes import Shape, fewer_heads, other_depths, other_widths, token_weights
from parelm.planner.sizing import Room, Sizing
from parelm.planner.trials import windows_of

log = logging.getLogger(__name__)

SEARCH_TOKENS, _WINDOW, _FEWEST_WINDOWS = 4608, 128, 3
_SCORED_SHARE, _RANKING_SHARE = 1 / 3, 1 / 2  # Of all windows, and of the others.
# Training makes up for lost blocks sooner than for lost channels, and each block slows decoding. So a loss is
# multiplied by this power of the depth, as far as the model is trained anew.
_DEPTH_POWER = 0.1


def search_shape(
    sizing: Sizing, original: Bundle, ids: list[int], seconds: float, fresh_starts: bool = False
) -> Sizing:
    """Changes one dimension at a time, from the shape of `sizing`, until `seconds` would be overrun.

    The original is left as it is.
    """
    length, whole = min(_WINDOW, original.context), Backbone(original.model)
    # Blocks that an earlier cut has left unlike have no one shape to vary.
    if len(ids) < _FEWEST_WINDOWS * length or len(set(map(whole.shape, whole.blocks))) > 1:
        return sizing
    windows = windows_of(ids, length, original.tokenizer)
    windows = windows[list(evenly(range(len(windows)), SEARCH_TOKENS // length))]
    if fresh_starts:
        windows[::2, 0] = original.tokenizer.start_id
    room, deadline = sizing.room, time.monotonic() + seconds
    assert room is not None
    backbone, best = Backbone(room.bundle.model), Shape.of(Backbone(sizing.bundle.model))
    power = _DEPTH_POWER * sizing.rebuilding
    weights = best.weights(backbone) + token_weights(backbone, best.width)
    trials, first = _Trials(original.model, windows), best

    def cost(shape: Shape) -> float:
        return trials.loss(shape) * float(shape.layers**power)

    for neighbours in (other_widths, other_depths, fewer_heads):
        for shape in filter(None, (_fitted(room, shape) for shape in neighbours(backbone, best, weights))):
            if time.monotonic() + trials.longest > deadline:
                break
            before, best = best, min(best, shape, key=cost)
            if best != before:  # The other direction would lead away from it.
                break
    return sizing if best == first else replace(room.sized(best.plan(backbone)), room=room)


def _fitted(room: Room, shape: Shape | None) -> Shape | None:
    """Equal weights need not be equal bytes, since the widths decide which formats fit."""
    backbone = Backbone(room.bundle.model)
    while shape is not None and not (
        room.fits(plan := shape.plan(backbone)) and room.sized(plan).least <= room.budget
    ):
        shape = shape.with_fewer_channels()
    return shape


class _Trials:
    def __init__(self, model: LanguageModel, windows: Tensor) -> None:
        self._model, self._losses, self.longest = model.eval(), dict[Shape, float](), 0.0
        is_scored = torch.arange(len(windows)) % round(1 / _SCORED_SHARE) == 1
        self._scored, self._seen = (windows[rows].to(model.device) for rows in (is_scored, ~is_scored))

    def _batches(self, tokens: int) -> Iterator[Batch]:
        rows = self._seen[: max(1, tokens // self._seen.shape[1])]
        yield Batch(rows[:, :-1], rows[:, 1:])

    @functools.cached_property
    def _ranking(self) -> Ranking:
        return rank(Backbone(self._model), list(self._batches(round(_RANKING_SHARE * self._seen.numel()))))

    def loss(self, shape: Shape) -> float:
        """In nats a token, on windows that the cut has not seen."""
        if shape not in self._losses:
            ranking, began, model = self._ranking, time.monotonic(), copy.deepcopy(self._model)
            method = StructuredConfig(**shape.plan(Backbone(model)).method(), tokens=self._seen.numel())
            method.cut(model, MethodSetting(Clock(total=0), None, self._batches), ranking)
            with torch.no_grad():
                log_probs = model.target_log_probs(model(self._scored[:, :-1]), self._scored[:, 1:])
            self._losses[shape] = -float(log_probs.mean())
            self.longest = max(self.longest, time.monotonic() - began)
            log.info("Trial: %s give a loss of %.3f", shape, self._losses[shape])
        return self._losses[shape]
