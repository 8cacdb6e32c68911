"""`--max-loss`: the smallest size whose loss stays within a limit.

A plan that only quantizes aims at a KL divergence, which the sensitivities predict, and its file is then checked.
A plan that may prune finds its size by short runs at several sizes.
"""

import logging
import math
from collections.abc import Callable

from parelm.compression.quantization.gptq import GptqConfig
from parelm.core.errors import UserError
from parelm.core.units import format_bytes
from parelm.planner.file_size import MOST_BITS, Sizes
from parelm.recipes.schema import Recipe
from parelm.report.gains import loss_between
from parelm.report.measuring import Check
from parelm.report.summary import Row

log = logging.getLogger(__name__)

_CONFIDENCE = 1.65  # Standard errors: 95%, on one side.
# On new text, the logarithm of the perplexity rises by up to so many times the KL divergence on the validation data.
_NEW_TEXT_MARGIN = 1.5
_ESTIMATE_MARGIN = 1.2  # By which the sensitivities may fall short of that divergence.
_LONGEST_KEPT_AIM = 0.8  # A further try aims at this share of the last one's divergence, or at less.
_AIM = 0.9  # The share of the limit that a further try aims at.
# Of the loss's logarithm. A bit more leaves a quarter of the error, in the matrices that get it.
NATS_PER_BIT = 1.2

TRIALS = 4  # And as many more, while none has kept to the limit.
FIRST_BITS = 5.0
_LONGEST_STEP = 1.5  # Bits.
_SHORTEST_STEP = 0.02  # A share of the size.
_PRUNING_STEP = 0.65  # A share of the size. Below the formats' range, bits say nothing of the loss.
_RUNTIME_SHARE = 0.05  # Of the limit, for the activations that the runtime quantizes and a trial does not.
_NEAR_ENOUGH = 0.8  # A share of the limit.


class TooMuchLoss(Exception):
    def __init__(self, bound: float, file: Row) -> None:
        self.bound, self.bytes, self.parameters = bound, file["bytes"], file["parameters"]


def first_aim(limit: float) -> float:
    """The estimated KL divergence at which a file should keep to the limit."""
    return float(f"{math.log1p(limit) / _NEW_TEXT_MARGIN / _ESTIMATE_MARGIN:.3g}")


def aim_of(recipe: Recipe) -> float | None:
    methods = recipe.stages[-1].methods
    return methods[0].divergence if methods and isinstance(methods[0], GptqConfig) else None


def trial_bound(original: Row, result: Row) -> float:
    """The loss on the validation data, plus a margin for that data's size."""
    loss, error = loss_between(original, result)
    return loss + _CONFIDENCE * error


def checker(limit: float) -> Check:
    """A lucky rounding may suit one text, so the divergence must keep to the limit too, which no luck lowers."""

    def check(original: Row, file: Row) -> None:
        expected = math.expm1(min(700, _NEW_TEXT_MARGIN * file.get("divergence", {}).get("nats", 0.0)))
        bound = max(trial_bound(original, file), expected)
        _log_bound(file["bytes"], bound, limit)
        if bound > limit:
            raise TooMuchLoss(bound, file)

    return check


def with_more_bits(recipe: Recipe, excess: TooMuchLoss, has_size: bool) -> Recipe:
    """The recipe to try next. If the file took all the bytes that it could, there is none."""
    budget, stage, aim = recipe.budget, recipe.stages[-1], aim_of(recipe)
    assert (
        budget is not None and budget.estimate is not None and budget.max_loss is not None and aim is not None
    )
    limit = budget.max_loss
    is_full = excess.bytes > (1 - _SHORTEST_STEP) * budget.estimate.size or aim < first_aim(limit) / 100
    if is_full and has_size and budget.estimate.size == budget.size:
        bits = math.log(excess.bound / limit / _AIM) / NATS_PER_BIT
        raise _conflict(
            budget.size, excess.bound, limit, excess.bytes + math.ceil(bits * excess.parameters / 8)
        )
    if is_full:
        raise _unreachable(excess.bytes, excess.bound, limit)
    aim *= min(_LONGEST_KEPT_AIM, _AIM * limit / excess.bound)
    method = stage.methods[0].model_copy(update={"divergence": float(f"{aim:.3g}")})
    return recipe.model_copy(update={"stages": [stage.model_copy(update={"methods": [method]})]})


def _log_bound(size: int, bound: float, limit: float) -> None:
    log.info(
        "At %s the loss is up to %.2f%%, and %g%% is allowed", format_bytes(size), 100 * bound, 100 * limit
    )


def _unreachable(size: int, bound: float, limit: float) -> UserError:
    return UserError(
        f"No file can be shown to lose at most {100 * limit:g}%. Even at {format_bytes(size)} the loss is up to "
        f"{bound:.2%}, with the margin for the validation data's size. Raise --max-loss, or give more data."
    )


def _conflict(most: int, bound: float, limit: float, needed: int) -> UserError:
    at_most = f"loses up to {bound:.2%}" if math.isfinite(bound) else "cannot be reached"
    return UserError(
        f"--size and --max-loss cannot both hold. A file of {format_bytes(most)} {at_most}, and a loss of at "
        f"most {100 * limit:g}% takes {format_bytes(needed)} ({needed} bytes) or so. Raise one of them."
    )


def smallest_size(trial: Callable[[int], float], sizes: Sizes, limit: float, most: int | None) -> int:
    """`trial` gives a size's `trial_bound`, or infinity if no file is that small."""
    allowed, largest = limit * (1 - _RUNTIME_SHARE), sizes.at(MOST_BITS)
    bounds: dict[int, float] = {}
    size = min(sizes.at(FIRST_BITS), most or largest)
    while True:
        bounds[size] = trial(size)
        _log_bound(size, bounds[size], limit)
        best = min((tried for tried, bound in bounds.items() if bound <= allowed), default=None)
        if best is not None and (len(bounds) >= TRIALS or bounds[best] > _NEAR_ENOUGH * allowed):
            break
        failed = max((tried for tried in bounds if best is None or tried < best), default=None)
        size = _next_size(sizes, size, bounds[size] / allowed)
        if best is None and failed is not None:
            ceiling = most if most is not None and failed < most else largest
            size = min(max(size, math.ceil(failed * (1 + _SHORTEST_STEP))), ceiling)
            size = ceiling if len(bounds) >= 2 * TRIALS - 1 else size
        elif best is not None and failed is not None and not failed < size < best:
            size = round(math.sqrt(failed * best))
        if size in bounds or (best is not None and size > best * (1 - _SHORTEST_STEP / 2)):
            break
    if best is not None and most is not None and most < best and most not in bounds:
        bounds[most] = trial(most)
        best = most if bounds[most] <= allowed else best
    if best is None:
        raise _unreachable(max(bounds), bounds[max(bounds)], limit)
    if most is not None and best > most:
        raise _conflict(most, bounds[most], limit, best)
    return best


def _next_size(sizes: Sizes, size: int, share: float) -> int:
    """`share` is that of the limit which `size` takes."""
    step = math.log(max(share, 1e-9) / _AIM) / NATS_PER_BIT
    bits = sizes.bits(size) + max(-_LONGEST_STEP, min(_LONGEST_STEP, step))
    if size <= sizes.least:
        return round(size * _PRUNING_STEP ** (1 if step < 0 else -1))
    return sizes.at(bits)
