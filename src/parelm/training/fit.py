"""Drives the loop through one stage: resume, then log, validate and save as its steps go by."""

import logging
from dataclasses import dataclass
from typing import Any

from parelm.core.errors import Interrupted, RunError
from parelm.core.trees import all_finite
from parelm.training.checkpoints import Checkpoints
from parelm.training.loop import DIVERGENCE_REMEDY, Trainer
from parelm.training.metrics import MetricsLog
from parelm.training.progress import StageProgress
from parelm.training.signals import deferred_stop
from parelm.training.validation import Validator

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    steps: int
    kept_step: int  # The step that the saved weights are from.
    skipped_steps: int
    tokens: int
    seconds: float
    precision: str


def fit(
    stage: str, trainer: Trainer, validator: Validator, checkpoints: Checkpoints, metrics: MetricsLog
) -> Outcome:
    """Train to the end of the stage, and leave the model finalized."""
    clock = trainer.clock
    if (saved := checkpoints.load_newest()) is not None:
        trainer.load_state_dict(saved["trainer"])
        validator.load_state_dict(saved["validator"])
        log.info("%s: resuming from step %d", stage, clock.step)
        del saved

    def state() -> dict[str, Any]:
        return {"trainer": trainer.state_dict(), "validator": validator.state_dict()}

    with metrics, StageProgress(stage, clock) as progress, deferred_stop() as stop:
        if validator.due_at_start:
            metrics.add_validation(validator.validate())
        for step in () if validator.out_of_patience else trainer.steps():
            metrics.add_step(step)
            progress.add_step(step)
            if validator.due:
                scores = validator.validate()
                metrics.add_validation(scores)
                log.info("%s: step %d/%d, validation loss %.4f", stage, clock.step, clock.total, scores.loss)
            if clock.finished or validator.out_of_patience or stop.is_set() or checkpoints.due(clock):
                checkpoints.save(clock.step, state())
            if stop.is_set():
                raise Interrupted(
                    f"Saved step {clock.step} of {stage}. Run the same command again to resume."
                )
            if validator.out_of_patience:
                log.info(
                    "%s: stopping, as validation has not improved since step %s", stage, validator.best_step
                )
                break

    if clock.step and trainer.skipped_steps == clock.step:
        raise RunError(f"Every step of {stage} was skipped, as none was finite. {DIVERGENCE_REMEDY}")
    kept_step = validator.restore_best()
    trainer.model.eval()
    trainer.methods.finalize()
    if not all_finite(list(trainer.model.parameters())):
        raise RunError(f"{stage} ended with weights that are not finite. {DIVERGENCE_REMEDY}")
    return Outcome(
        clock.step, kept_step, trainer.skipped_steps, trainer.tokens, clock.seconds, trainer.precision.name
    )
