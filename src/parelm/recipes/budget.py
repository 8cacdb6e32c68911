"""What `parelm shrink` was asked for. Its recipe keeps that, so that a run can be checked against it."""

from pydantic import PositiveFloat

from parelm.core.config import ByteSize, Config


class BudgetConfig(Config):
    size: ByteSize  # The run fails if an exported file is larger.
    minutes: PositiveFloat | None = None
    specialize: bool = False
