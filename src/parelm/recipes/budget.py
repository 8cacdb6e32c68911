"""What `parelm shrink` was asked for. Its recipe keeps that, so that a run can be checked against it."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from parelm.core.config import ByteSize, Config, ProperFraction

Preference = Literal["quality", "speed"]


class StageEstimate(Config):
    """What a stage needs to keep to a deadline."""

    unit_seconds: PositiveFloat  # Of a step, or of a calibration's pass through all blocks.
    later_seconds: float  # Of the work after the stage that cannot be cut short.


class Estimate(Config):
    """What the planner expected."""

    size: int
    minutes: float
    memory: int
    own_text_tokens: NonNegativeInt = (
        0  # Of self-generated text: to replay, or as the data if none was given.
    )
    reason: str | None = None  # Why the plan has its shape.
    stages: dict[str, StageEstimate] = Field(default_factory=dict)


class BudgetConfig(Config):
    size: ByteSize  # The run fails if an exported file is larger.
    minutes: PositiveFloat | None = None
    quick: bool = False
    specialize: bool = False
    replay: ProperFraction = 0.0  # The share of a specialist's batches that are the original's own text.
    prefer: Preference = "quality"
    # A share. `shrink` fails if the file loses more on the validation data.
    max_loss: PositiveFloat | None = None
    asked: str | None = None  # What stood for the size, if no amount was given.
    estimate: Estimate | None = None
