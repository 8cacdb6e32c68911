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
    """The time between validations."""
    batch_size: Size | None = None
    """It never changes the score."""
    context: Length | None = None
    """By default, the stage's."""
    max_tokens: TokenLimit = "auto"
    """The tokens to score, or `all`. `auto` is at most a tenth of those trained on since the last validation, but
    at least 4,096."""
    patience: PositiveInt | None = None
    """The stage ends after so many validations with no new best."""
    keep_best: bool = True
    """Whether the best model is saved, and not the last. A model qualifies only once every method has reached its
    target. ELECTRA always keeps the last."""
    at_start: bool = False
    """Whether the model as it came can be the best."""


class TrainingConfig(Config):
    objective: AnyObjective = CausalConfig()
    """The loss. By default the plain one for the model or its head, and `causal` for a Hugging Face model without a
    head."""
    methods: MethodList = Field(default_factory=list)
    """They apply in this order."""
    steps: NonNegativeInt | None = None
    """The stage's length. Give this, or else `epochs`, `minutes` or both. With 0, it only applies its methods."""
    epochs: PositiveFloat | None = None
    """Its length in passes over the data."""
    minutes: PositiveFloat | None = None
    """Its length in time, with validation and saving. With `epochs` too, it ends at the first."""
    batch_size: Size = 8
    """The global batch, over all processes."""
    accumulation: Size = 1
    """Batches in a step. The loss is the mean over all their tokens."""
    sampling: Sampling | None = None
    """`windows` reshuffles each epoch, `random` draws with replacement, and `contiguous` gives each row its own
    stretch of text. By default `contiguous` for a model that carries state, and otherwise `windows`."""
    fresh_starts: Fraction = 0.0
    """The share of windows whose first token is replaced by BOS, since a model that never sees BOS fails on prompts
    that start with it. It is always 1 for a Hugging Face model whose tokenizer adds BOS."""
    short_windows: ProperFraction = 0.0
    """The share of batches whose windows are a quarter as long, and four times as many."""
    train_on: Literal["answers", "all"] = "answers"
    """The tokens of a conversation that have a loss. Evaluation always scores the answers."""
    swap_values: Fraction = 0.0
    """The share of the values that an answer quotes from its input which are swapped for others on each reading, so
    that the model learns to copy."""
    pack: bool = True
    """Whether a batch of conversations is one sequence with no padding, where the model allows it. The gradients
    are the same."""
    masking: MaskingConfig = MaskingConfig()
    """For masked language modeling and ELECTRA."""
    meta: MetaConfig | None = None
    """Makes each step an episode of meta-learning."""
    optimizer: OptimizerConfig = OptimizerConfig()
    """For the model's parameters."""
    precondition: NonNegativeInt = 0
    """How many leading directions of each linear layer's input to whiten (Desjardins et al., 2015), which lets a
    pruned model train at a higher rate. Not with FSDP, Hogwild, meta-learning or LoRA."""
    schedule: ScheduleConfig = ScheduleConfig()
    """Of the learning rate."""
    clip: PositiveFloat | None = 1.0
    """The most that the gradient's norm may be, or `null`."""
    clip_value: PositiveFloat | None = None
    """The most that each of its values may be, before that."""
    validation: ValidationConfig = ValidationConfig()
    """When and how the model is validated."""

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
