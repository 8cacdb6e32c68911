"""Drives the loop through one stage: resume, then log, validate and save as its steps go by."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from parelm.core.errors import Interrupted, RunError
from parelm.core.lazy_tensor import is_lazy
from parelm.core.trees import all_finite
from parelm.evaluation.task_scores import AnyScores
from parelm.training.callbacks import Callback, Callbacks
from parelm.training.checkpoints import Checkpoints
from parelm.training.distributed.base import Parallel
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
    stage: str,
    trainer: Trainer,
    validator: Validator,
    checkpoints: Checkpoints,
    metrics: MetricsLog,
    functions: Sequence[Callback] = (),
) -> Outcome:
    """Train to the end of the stage, and leave the model finalized."""
    clock, callbacks = trainer.clock, Callbacks(stage, trainer, functions)
    _resume(stage, trainer, validator, checkpoints)

    def validate() -> AnyScores:
        scores = validator.validate()
        metrics.add_validation(scores)
        log.info("%s: step %d/%d, %s", stage, clock.step, clock.total, validator.describe(scores))
        return scores

    with metrics, StageProgress(stage, clock) as progress, deferred_stop() as stop:
        if validator.due_at_start:
            validate()
        steps = [] if validator.out_of_patience else trainer.steps()  # It may have run out before a resume.
        for step in steps:
            metrics.add_step(step)
            progress.add_step(step)
            scores = validate() if validator.due else None
            callbacks.show(step, scores)
            wishes = stop.is_set(), checkpoints.overdue, callbacks.wish_to_end
            stopping, overdue, ending = trainer.parallel.anywhere(clock, *wishes)
            if ending:
                clock.total = clock.step  # It is saved, so a resumed run ends here too.
                metrics.write_pending()
                if scores is None:
                    validate()
            if clock.finished or validator.out_of_patience or stopping or overdue or checkpoints.due(clock):
                state = {"trainer": trainer.state_dict(), "validator": validator.state_dict()}
                checkpoints.save(clock.step, state, trainer.own_state())
            if validator.out_of_patience:
                log.info(
                    "%s: stopping, as the score has not improved since step %s", stage, validator.best_step
                )
            if stopping or validator.out_of_patience:
                break
        if trainer.parallel.group.highest(stop.is_set())[0]:  # Also if it came during the last save.
            raise Interrupted(f"Saved step {clock.step} of {stage}. Run the same command again to resume.")

    if clock.step and trainer.skipped_steps == clock.step:
        raise RunError(f"Every step of {stage} was skipped, as none was finite. {DIVERGENCE_REMEDY}")
    kept_step = validator.restore_best()
    trainer.model.eval()
    trainer.methods.finalize()
    require_finite_weights(stage, trainer.parallel)
    return Outcome(
        clock.step, kept_step, trainer.skipped_steps, trainer.tokens, clock.seconds, trainer.precision.name
    )


def require_finite_weights(stage: str, parallel: Parallel) -> None:
    """Those that are read on demand were checked when they were stored."""
    held = [parameter for parameter in parallel.model.parameters() if not is_lazy(parameter)]
    if parallel.group.highest(not all_finite(held))[0]:
        raise RunError(f"{stage} ended with weights that are not finite. {DIVERGENCE_REMEDY}")


def _resume(stage: str, trainer: Trainer, validator: Validator, checkpoints: Checkpoints) -> None:
    if (saved := checkpoints.load_newest()) is None:
        return
    group = trainer.parallel.group
    own = {name: saved.own[name] for name in trainer.own_state() if name in saved.own}
    trainer.load_state_dict(saved.state["trainer"] | own)
    validator.load_state_dict(saved.state["validator"])
    log.info("%s: resuming from step %d", stage, trainer.clock.step)
    if saved.processes != group.size:
        trainer.regroup()
        log.info("%s: saved by %d process(es), and going on in %d", stage, saved.processes, group.size)
    group.wait()  # Workers that share their weights must all have loaded them before any trains.
