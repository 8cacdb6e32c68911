"""From a job to the recipe that does it, with the estimates that `--dry-run` shows."""

import logging
from typing import Any

import torch

from parelm.core.config import parse
from parelm.core.devices import choose_device, memory_bytes
from parelm.core.units import format_bytes
from parelm.planner.measure import Pace
from parelm.planner.schedule import TUNE, Design, Schedule, deadline_minutes, schedule
from parelm.recipes.budget import BudgetConfig, Estimate
from parelm.recipes.request import FileFormat, Request
from parelm.recipes.schema import Recipe

log = logging.getLogger(__name__)

LATE_SHARE = 0.1  # Of the minutes. A smaller overrun is not worth a warning.
# Python with PyTorch and transformers, before any model.
_PROGRAM_BYTES = 600_000_000
STUDENT_EXAMPLES = 4000  # Of each split, to score. They tell a point's difference from noise.


def planned_recipe(
    request: Request,
    design: Design,
    budget: BudgetConfig,
    file_format: FileFormat,
    minutes: float | None = None,
) -> Recipe:
    """`minutes` replace the request's. With no data, the recipe has none, and says how much is to be generated."""
    job, device = design.job, choose_device(request.device)
    minutes = minutes or deadline_minutes(budget, job.trains)
    pace = Pace.nominal() if minutes is None else Pace.timed(device)
    planned = schedule(job, budget, minutes, pace, memory_bytes(device))
    _warn_of(planned, minutes, device)
    estimate = Estimate(
        size=design.size,
        minutes=round(planned.seconds / 60, 1),
        memory=_memory(design, planned),
        own_text_tokens=planned.generated_tokens,
        reason=design.reason,
        stages=planned.estimates,
    )
    names = ", then ".join(stage["name"] for stage in planned.stages)
    log.info("Plan for %s: %s. %s", format_bytes(budget.size), names, design.reason)
    data = design.data(planned.scored_tokens)
    if request.data.path is None:
        data["hold_out"] = round(planned.scored_tokens / planned.generated_tokens, 3)
    report: dict[str, Any] = {"max_tokens": planned.scored_tokens + 1, "each_stage": False}
    if job.distilling is not None and job.distilling.tuning is not None:
        report |= {"beside": TUNE, "examples": STUDENT_EXAMPLES}
    is_chats = job.data is not None and job.data.is_chats
    values = {
        "seed": request.seed,
        "device": request.device,
        "data": data,
        "stages": planned.stages,
        "activation_checkpointing": "auto" if is_chats or device.type != "cpu" else False,
        "export": [file_format],
        "budget": budget.model_copy(update={"estimate": estimate}),
        "report": report,
    }
    return parse(Recipe, values, "plan")


def _memory(design: Design, planned: Schedule) -> int:
    job = design.job
    # Pruning holds the whole original, and a copy of the layers that it changes.
    pruning = 8 * job.original.parameters if job.trains else 0
    logits = 16 * job.row_tokens * job.original.vocabulary
    return _PROGRAM_BYTES + logits + max(pruning, planned.training_bytes, 2 * design.held_bytes)


def _warn_of(planned: Schedule, minutes: float | None, device: torch.device) -> None:
    if minutes is not None and (overrun := planned.seconds / 60 - minutes) > LATE_SHARE * minutes:
        log.warning("Even the shortest plan takes about %.1f minutes more than were given", overrun)
    if planned.untrained:
        name = planned.untrained[0]
        log.warning("No time is left to train in '%s', so the model will be poorer. Raise --minutes", name)
    if planned.training_bytes > memory_bytes(device):
        needed = format_bytes(planned.training_bytes)
        log.warning("Training may need %s, more than this device has. A smaller --size needs less", needed)
