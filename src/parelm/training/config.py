"""How one stage trains."""

import math
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from parelm.compression.base import MethodList
from parelm.core.clock import NOMINAL_STEPS, Clock, Span
from parelm.core.config import Config, Fraction, Length, ProperFraction, Size, TokenLimit
from parelm.data.masking import MaskingConfig
from parelm.data.streams import Sampling
from parelm.objectives.base import AnyObjective
from parelm.objectives.cross_entropy import CausalConfig
from parelm.optim.config import OptimizerConfig
from parelm.optim.schedules import ScheduleConfig
from parelm.training.meta.config import MetaConfig


class ValidationConfig(Config):
    every: Span = "20%"
    batch_size: Size | None = None
    context: Length | None = None  # The stage's.
    max_tokens: TokenLimit = "auto"
    patience: PositiveInt | None = None  # Stop after this many validations without a new best.
    keep_best: bool = True
    at_start: bool = False  # If so, the model as it came can be the best, and training can do it no harm.


class TrainingConfig(Config):
    objective: AnyObjective = CausalConfig()
    methods: MethodList = Field(default_factory=list)
    steps: NonNegativeInt | None = None
    epochs: PositiveFloat | None = None
    minutes: PositiveFloat | None = None  # With `epochs` too, the stage ends at whichever comes first.
    batch_size: Size = 8
    accumulation: Size = 1
    sampling: Sampling | None = None  # Contiguous for a model that carries state, and else windows.
    fresh_starts: Fraction = 0.0  # The share of windows that begin as a text does, with its opening token.
    # The share of batches whose windows are a quarter as long, and four times as many.
    short_windows: ProperFraction = 0.0
    train_on: Literal["answers", "all"] = "answers"  # The tokens of a conversation that have a loss.
    # The share of the values that an answer quotes from its input which are swapped for others, on each reading.
    swap_values: Fraction = 0.0
    pack: bool = True  # Whether a batch's chats are read as one sequence, where the model allows it.
    masking: MaskingConfig = MaskingConfig()
    meta: MetaConfig | None = None
    optimizer: OptimizerConfig = OptimizerConfig()
    precondition: NonNegativeInt = 0  # How many leading directions of each linear layer's input to whiten.
    schedule: ScheduleConfig = ScheduleConfig()
    clip: PositiveFloat | None = 1.0
    clip_value: PositiveFloat | None = None
    validation: ValidationConfig = ValidationConfig()

    @model_validator(mode="after")
    def _check_one_length(self) -> Self:
        if (self.steps is None) == (self.epochs is None and self.minutes is None):
            raise ValueError("give the stage's length as steps, or else as epochs, minutes or both")
        return self

    def batches_in_step(self, tasks: int) -> int:
        """`tasks` is how many the data has."""
        return self.accumulation if self.meta is None else self.meta.tasks_in_step(tasks) * self.meta.batches

    def clock(self, batches_per_epoch: float, fit_steps: int | None = None, tasks: int = 0) -> Clock:
        steps_per_epoch = batches_per_epoch / self.batches_in_step(tasks)
        if self.steps is not None:
            total = self.steps
        else:
            total = NOMINAL_STEPS if self.epochs is None else math.ceil(self.epochs * steps_per_epoch)
        if fit_steps is not None and total > 0:
            return Clock(fit_steps, steps_per_epoch, span_scale=fit_steps / total)
        if self.minutes is None:
            return Clock(total, steps_per_epoch)
        most_steps = None if self.epochs is None else total
        return Clock(total, steps_per_epoch, time_limit=60 * self.minutes, most_steps=most_steps)
