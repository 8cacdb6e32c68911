"""What `parelm shrink` was asked for. Its recipe keeps that, so that a run can be checked against it."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from parelm.core.config import ByteSize, Config, ProperFraction

Preference = Literal["quality", "speed"]


class StageEstimate(Config):
    """What a stage needs to keep to a deadline."""

    unit_seconds: PositiveFloat
    """The time of a step, or of a calibration's pass through all blocks."""
    later_seconds: float
    """That of the work after the stage that cannot be cut short."""


class Estimate(Config):
    """What the planner expected."""

    size: int
    """The file's bytes."""
    minutes: float
    """The time of the whole command."""
    memory: int
    """The peak memory, in bytes."""
    own_text_tokens: NonNegativeInt = 0
    """The self-generated tokens: to replay, or as the data if none was given."""
    reason: str | None = None
    """Why the plan has its shape."""
    stages: dict[str, StageEstimate] = Field(default_factory=dict)
    """What each needs to keep to a deadline."""


class BudgetConfig(Config):
    size: ByteSize
    """The run fails if an exported file is larger. `hf` and `peft` folders are exempt."""
    minutes: PositiveFloat | None = None
    """The deadline that the plan was made for."""
    quick: bool = False
    """Whether the plan does the least work."""
    specialize: bool = False
    """Whether the plan trains on the data, at the cost of other text."""
    replay: ProperFraction = 0.0
    """The share of a specialist's batches that are self-generated text."""
    prefer: Preference = "quality"
    """What the plan spends its size on."""
    max_loss: PositiveFloat | None = None
    """The share by which perplexity may rise, or a score may fall."""
    asked: str | None = None
    """What was typed as `--size`, if that was no amount."""
    estimate: Estimate | None = None
    """What the planner expected."""
