"""`--max-loss`: the smallest size whose loss stays within a limit, found by short runs at several sizes."""

import logging
import math
from collections.abc import Callable
from typing import Any

from parelm.core.errors import UserError
from parelm.core.units import format_bytes
from parelm.planner.named_sizes import Sizes
from parelm.report.gains import loss_between

log = logging.getLogger(__name__)

TRIALS = 4  # And as many more, while none has kept to the limit.
FIRST_BITS, _MOST_BITS = 5.0, 8.5
# Of the loss's logarithm. A bit more leaves a quarter of the error, in the matrices that get it.
_NATS_PER_BIT = 1.2
_LONGEST_STEP, _SHORTEST_STEP = 1.5, 0.02  # In bits, and as a share of the size.
_CUT_STEP = 0.65  # A share of the size. Below the formats' range, bits say nothing of the loss.
_CONFIDENCE = 1.65  # Standard errors: 95%, on one side.
_RUNTIME_SHARE = 0.05  # Of the limit, for the activations that the runtime quantizes and a trial does not.
_AIM, _NEAR_ENOUGH = 0.92, 0.8  # Shares of the limit.


def loss_bound(report: dict[str, Any]) -> float:
    """The loss of a run's last stage on its validation data, plus a margin for that data's size."""
    loss, error = loss_between(report["originals"][0], report["stages"][-1])
    return loss + _CONFIDENCE * error


def smallest_size(
    trial: Callable[[int], float], sizes: Sizes, limit: float, most: int | None, may_cut: bool
) -> int:
    """`trial` gives a size's `loss_bound`, or infinity if no file is that small."""
    allowed, largest = limit * (1 - _RUNTIME_SHARE), sizes.at(_MOST_BITS)
    bounds: dict[int, float] = {}
    size = min(sizes.at(FIRST_BITS), most or largest)
    while True:
        bounds[size] = trial(size)
        log.info(
            "At %s the loss is up to %.2f%%, and %g%% is allowed",
            format_bytes(size),
            100 * bounds[size],
            100 * limit,
        )
        best = min((tried for tried, bound in bounds.items() if bound <= allowed), default=None)
        if best is not None and (len(bounds) >= TRIALS or bounds[best] > _NEAR_ENOUGH * allowed):
            break
        failed = max((tried for tried in bounds if best is None or tried < best), default=None)
        size = _next_size(sizes, size, bounds[size] / allowed, may_cut)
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
        size = max(bounds)
        raise UserError(
            f"No file can be shown to lose at most {100 * limit:g}%. Even at {format_bytes(size)} the loss is up to "
            f"{bounds[size]:.2%}, with the margin for the validation data's size. Raise --max-loss, or give more data."
        )
    if most is not None and best > most:
        at_most = f"loses up to {bounds[most]:.2%}" if math.isfinite(bounds[most]) else "cannot be reached"
        raise UserError(
            f"--size and --max-loss cannot both hold. A file of {format_bytes(most)} {at_most}, and a loss of at "
            f"most {100 * limit:g}% takes {format_bytes(best)} ({best} bytes). Raise one of them."
        )
    return best


def _next_size(sizes: Sizes, size: int, share: float, may_cut: bool) -> int:
    """`share` is that of the limit which `size` takes."""
    step = math.log(max(share, 1e-9) / _AIM) / _NATS_PER_BIT
    bits = sizes.bits(size) + max(-_LONGEST_STEP, min(_LONGEST_STEP, step))
    if may_cut and size <= sizes.least:
        return round(size * _CUT_STEP ** (1 if step < 0 else -1))
    return sizes.at(bits)
