"""A user's functions, which are shown each step and may end the stage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator

from parelm.core.registry import import_path
from parelm.evaluation.task_scores import AnyScores
from parelm.models.base import LanguageModel
from parelm.training.loop import Step, Trainer


@dataclass(frozen=True)
class Progress:
    """One finished step."""

    stage: str
    step: int
    total: int  # An estimate, in a stage that is measured in minutes.
    values: dict[str, float]  # The loss, its terms and the gradient's norm.
    skipped: bool
    validation: AnyScores | None  # If this step was followed by one.
    model: LanguageModel


Callback = Callable[[Progress], bool | None]  # Returning True ends the stage.


def callback_at(path: str) -> Callback:
    if ":" not in path or not callable(found := import_path(path)):
        raise ValueError(f"'{path}' is no function. Write module:function")
    return found


def _checked(path: str) -> str:
    callback_at(path)
    return path


CallbackPath = Annotated[str, AfterValidator(_checked)]


class Callbacks:
    """They run on rank zero alone."""

    def __init__(self, stage: str, trainer: Trainer, functions: Sequence[Callback]) -> None:
        self._stage, self._trainer = stage, trainer
        self._functions = functions if trainer.parallel.group.is_rank_zero else ()
        self.wish_to_end = False

    def show(self, step: Step, scores: AnyScores | None) -> None:
        if self._functions:
            clock, values = self._trainer.clock, {name: float(value) for name, value in step.values.items()}
            progress = Progress(
                self._stage, clock.step, clock.total, values, step.skipped, scores, self._trainer.model
            )
            answers = [function(progress) for function in self._functions]
            self.wish_to_end |= any(answers)
