"""What to change in a `shrink` whose model lost much. Only flags of that command are named."""

import math
from typing import Any

from parelm.planner.file_size import MOST_BITS, Sizes, choose_format
from parelm.planner.max_loss import FIRST_BITS, NATS_PER_BIT
from parelm.planner.source_gguf import source_sizes
from parelm.recipes.request import Request
from parelm.report.summary import result_of
from parelm.report.verdict import PERPLEXITY_LIMITS, SCORE_LIMITS
from parelm.runner.command import Originals

_AIM = 0.5  # The share of a large loss that the next size aims at.
# Of the size at eight bits. A file that large gains nothing from a larger --size.
_NEARLY = 0.98


def shrink_remedy(request: Request, originals: Originals, report: dict[str, Any]) -> str:
    if report.get("baselines") and report["verdict"]["loss"] <= SCORE_LIMITS.large:
        return "The original is no better at this job. `parelm distill` trains a model on your labels."
    file, original = result_of(report), originals.open(request.model)
    if request.source_gguf is None:
        sizes = Sizes.of(original, choose_format(original, request.format))
    else:
        sizes = source_sizes(originals.source_gguf(request.source_gguf, request.model), original)
    has_trained = len(report["stages"]) > 1
    if has_trained:  # Nothing says what less pruning would lose, and so this size needs none.
        size = sizes.at(FIRST_BITS)
    elif file["bytes"] < _NEARLY * sizes.at(MOST_BITS):
        size = sizes.at(
            min(MOST_BITS, max(FIRST_BITS, sizes.bits(file["bytes"]) + _more_bits(report["verdict"])))
        )
    else:
        return "No larger quantized file exists. Keep it in 16 bits, with `parelm export`."
    without = " without --specialize" if request.specialize else ""
    without += " and --replay" if request.replay else ""
    remedy = f"--size {_rounded_up(size)}{without} should do, with a new --out."
    if request.max_loss is None:
        remedy += " In its place, --max-loss 5% finds the smallest file that loses no more than that."
    helps = ["more --minutes"] if has_trained else []
    helps += ["--prefer quality"] if request.prefer == "speed" else []
    if (
        file["task"] == "causal"
        and not (request.specialize or request.source_gguf)
        and request.data.path is not None
    ):
        helps.append("--specialize, if it need only read text like yours")
    return f"{remedy} At this size, try {'; or '.join(helps)}." if helps else remedy


def _more_bits(verdict: dict[str, Any]) -> float:
    loss, aim = verdict["loss"], _AIM * SCORE_LIMITS.large
    if not math.isfinite(loss):
        return MOST_BITS
    if verdict["loss_of"] == "perplexity":
        loss, aim = math.log1p(loss), _AIM * math.log1p(PERPLEXITY_LIMITS.large)
    return math.log(loss / aim) / NATS_PER_BIT


def _rounded_up(size: int) -> str:
    """To three digits, as `--size` takes it."""
    step = 10 ** max(3, len(str(size)) - 3)
    size = math.ceil(size / step) * step
    return f"{size / 1e6:g}MB" if size >= 1e6 else f"{size // 1000}kB"
