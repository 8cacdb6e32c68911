"""What `shrink` is asked for."""

from contextlib import suppress

from pydantic import NonNegativeInt, PositiveFloat

from parelm.core.config import Config, parse
from parelm.models.io.loading import weight_bytes
from parelm.planner.file_size import FileFormat
from parelm.recipes.budget import BudgetConfig, Preference
from parelm.recipes.schema import DataConfig


class Request(Config):
    model: str
    data: DataConfig
    size: int | str
    specialize: bool
    prefer: Preference
    minutes: PositiveFloat
    format: FileFormat | None
    seed: NonNegativeInt
    device: str

    def budget(self) -> BudgetConfig:
        size = self.size
        if isinstance(size, str) and size.strip().endswith("%"):
            with suppress(ValueError, OverflowError):
                size = int(float(size.strip()[:-1]) / 100 * weight_bytes(self.model))
        return parse(
            BudgetConfig,
            {"size": size, "minutes": self.minutes, "specialize": self.specialize, "prefer": self.prefer},
            "budget",
        )
