"""What `parelm shrink` was asked for. Its recipe keeps that, so that a run can be checked against it."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat

from parelm.core.config import ByteSize, Config, ProperFraction

Preference = Literal["quality", "speed"]


class Estimate(Config):
    """What the planner expected."""

    size: int
    minutes: float
    memory: int
    own_text_tokens: NonNegativeInt = (
        0  # What the model writes to replay, or as the run's data if it was given none.
    )


class BudgetConfig(Config):
    size: ByteSize  # The run fails if an exported file is larger.
    minutes: PositiveFloat | None = None
    specialize: bool = False
    replay: ProperFraction = 0.0  # The share of a specialist's batches that are the original's own text.
    prefer: Preference = "quality"
    # A share. `shrink` fails if the file loses more on the validation data.
    max_loss: PositiveFloat | None = None
    asked: str | None = None  # What stood for the size, if no amount was given.
    estimate: Estimate | None = None
