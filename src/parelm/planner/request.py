"""What `shrink` is asked for."""

import re
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BeforeValidator, NonNegativeInt, PositiveFloat

from parelm.core.config import Config, ProperFraction, parse
from parelm.core.errors import UserError
from parelm.exporters.gguf.mixtures import MIXTURES
from parelm.models.io.loading import weight_bytes
from parelm.planner.file_size import FileFormat
from parelm.recipes.budget import BudgetConfig, Preference
from parelm.recipes.schema import DataConfig


def _as_share(value: Any) -> Any:
    text = str(value).strip().replace(",", ".")
    with suppress(ValueError):
        if value is None or text.endswith("%"):
            return value and float(text[:-1]) / 100
        if float(text) < 1:
            return float(text)
    raise ValueError(f"'{value}' is no share. Write one such as 2% or 0.02")


class Request(Config):
    model: str
    data: DataConfig
    size: int | str | None
    specialize: bool
    prefer: Preference = "quality"
    minutes: PositiveFloat
    format: FileFormat | None
    seed: NonNegativeInt
    device: str
    max_loss: Annotated[PositiveFloat | None, BeforeValidator(_as_share)] = None
    replay: Annotated[ProperFraction | None, BeforeValidator(_as_share)] = None
    keep: bool = False
    asked: str | None = None  # Set with `size`, once that has been worked out.

    @property
    def mixture(self) -> str | None:
        """llama.cpp's name for the size, if it is one."""
        name = str(self.size).strip().lower().replace("-", "_")
        return name if name in MIXTURES else None

    def amount(self) -> int | None:
        """The size, if that was given in bytes or as a share."""
        size = self.size
        if size is None or self.mixture is not None:
            return None
        if isinstance(size, str) and re.match(r"\s*(i?q|b?f)\d", size, re.IGNORECASE):
            raise UserError(
                f"'{size}' is none of llama.cpp's sizes that are known here: {', '.join(MIXTURES)}."
            )
        if isinstance(size, str) and size.strip().endswith("%"):
            with suppress(ValueError, OverflowError):
                size = int(float(size.strip()[:-1]) / 100 * weight_bytes(self.model))
        return parse(BudgetConfig, {"size": size}, "budget").size

    def description(self) -> str | None:
        """Of what stands for the size, by which a run is resumed without working it out again."""
        if self.max_loss is None:
            return "the default" if self.size is None else self.mixture
        return "the least" + ("" if self.size is None else f", up to {self.mixture or self.amount()}")

    def budget(self) -> BudgetConfig:
        fields = self.model_dump(include={"minutes", "specialize", "prefer", "max_loss", "asked"})
        return parse(BudgetConfig, fields | {"size": self.amount(), "replay": self.replay or 0.0}, "budget")
