"""What `parelm shrink` was asked for. Its recipe keeps that, so that a run can be checked against it."""

from typing import Literal

from pydantic import PositiveFloat

from parelm.core.config import ByteSize, Config

Preference = Literal["quality", "speed"]


class BudgetConfig(Config):
    size: ByteSize  # The run fails if an exported file is larger.
    minutes: PositiveFloat | None = None
    specialize: bool = False
    prefer: Preference = "quality"
