"""Measures whether a cut or fewer bits leave a model nearer its original, by doing each on a little text."""

import copy
import logging
from collections.abc import Iterator

import torch
from torch import Tensor

from parelm.compression.base import MethodConfig, MethodSetting
from parelm.compression.pruning.structured import StructuredConfig
from parelm.compression.quantization.gptq import GptqConfig
from parelm.compression.stack import MethodStack
from parelm.core.clock import Clock
from parelm.data.batch import Batch
from parelm.data.tokenizers.base import Tokenizer
from parelm.models.base import LanguageModel
from parelm.models.io.folder import Bundle
from parelm.models.io.weight_store import read_whole
from parelm.planner.file_size import CHOICES
from parelm.planner.sizing import Sizing

log = logging.getLogger(__name__)

TRIAL_TOKENS, _FEWEST_TOKENS = 3072, 96
_WINDOW, _SCORED_SHARE = 256, 1 / 3


def windows_of(ids: list[int], length: int, tokenizer: Tokenizer) -> Tensor:
    """Each opens with the begin token, if there is one."""
    windows = torch.tensor(ids[: len(ids) // length * length]).view(-1, length)
    if tokenizer.bos_id is not None:
        windows[:, 0] = tokenizer.bos_id
    return windows


def more_faithful(original: Bundle, sizings: list[Sizing], budget: int, ids: list[int]) -> Sizing:
    """Each is made from a copy of the original, and scored on other windows. Neither is trained."""
    if len(ids) < _FEWEST_TOKENS:  # Too few to tell, and to train a cut on.
        return sizings[0]
    length = min(_WINDOW, original.context, len(ids) // 3)
    windows = windows_of(ids[:TRIAL_TOKENS], length, original.tokenizer)
    scored, seen = windows.tensor_split([max(1, round(_SCORED_SHARE * len(windows)))])

    def batches(tokens: int) -> Iterator[Batch]:
        some = seen[: max(1, tokens // length)]
        yield Batch(some, some.roll(-1, 1))

    losses = []
    for sizing in sizings:
        model = copy.deepcopy(original.model)
        read_whole(model)
        methods: list[MethodConfig] = [
            GptqConfig(size=budget - sizing.overhead, choices=CHOICES["gguf"], tokens=seen.numel())
        ]
        if sizing.cut:
            methods.insert(0, StructuredConfig(**sizing.cut.method(), tokens=seen.numel()))
        MethodStack(model, methods, MethodSetting(Clock(total=0), None, batches)).finalize()
        losses.append(_divergence(model, original.model, scored))
        log.info(
            "A trial %s gives a KL divergence of %.3f",
            "with a cut" if sizing.cut else "with no cut",
            losses[-1],
        )
    return sizings[losses.index(min(losses))]


@torch.no_grad()
def _divergence(model: LanguageModel, original: LanguageModel, windows: Tensor) -> float:
    total = 0.0
    for window in windows.split(1):
        ours, theirs = (one.eval().log_probs(one(window).hidden) for one in (model, original))
        total += float((theirs.exp() * (theirs - ours)).sum())
    return total / windows.numel()
