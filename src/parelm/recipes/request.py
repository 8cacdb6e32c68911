"""What `shrink` or `distill` is asked for."""

import json
import re
import zlib
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, NonNegativeInt, PositiveFloat

from parelm.core.config import Config, ProperFraction, parse
from parelm.core.errors import UserError
from parelm.exporters.gguf.mixtures import MIXTURES
from parelm.models.io.loading import weight_bytes
from parelm.recipes.budget import BudgetConfig, Preference
from parelm.recipes.schema import DataConfig, Recipe
from parelm.teacher.material import Teaching

FileFormat = Literal["gguf", "onnx"]
FIELDS = ("text_field", "label_field", "pair_field")
_EARLIER_MINUTES = 25.0  # What releases before 0.8 stored where no minutes were given.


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
    minutes: PositiveFloat | None = None
    quick: bool = False
    format: FileFormat | None
    seed: NonNegativeInt
    device: str
    max_loss: Annotated[PositiveFloat | None, BeforeValidator(_as_share)] = None
    replay: Annotated[ProperFraction | None, BeforeValidator(_as_share)] = None
    keep: bool = False
    source_gguf: str | None = None
    is_distilling: bool = False  # Whether the command is `distill`.
    teaching: Teaching | None = None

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

    def budget(self, size: int) -> BudgetConfig:
        fields = self.model_dump(include={"minutes", "quick", "specialize", "prefer", "max_loss"})
        fields |= {"size": size, "asked": self.description(), "replay": self.replay or 0.0}
        return parse(BudgetConfig, fields, "budget")

    def change_from(self, stored: Recipe) -> str | None:
        """The first flag that differs from the command which planned that recipe, with both values."""
        if (budget := stored.budget) is None:
            return "it was not made by shrink"
        is_earlier = budget.estimate is not None and not budget.estimate.stages
        had_default = is_earlier and self.minutes is None and budget.minutes == _EARLIER_MINUTES
        flags = {
            "the model": (stored.stages[0].model, self.model),
            "--source-gguf": (stored.source_gguf and stored.source_gguf.file, self.source_gguf),
            "--max-loss": (budget.max_loss, self.max_loss),
            "--size": (budget.asked or budget.size, self.description() or self.amount()),
            "--minutes": (None if had_default else budget.minutes, self.minutes),
            "--quick": (budget.quick, self.quick),
            "--specialize": (budget.specialize, self.specialize),
            "--replay": (budget.replay or None, self.replay or None),
            "--prefer": (budget.prefer, self.prefer),
            "--layout": (stored.data.layout or "text", self.data.layout or stored.data.layout or "text"),
            "--chat-template": (stored.data.chat_template, self.data.chat_template),
            "--chat-template-kwargs": (_switches(stored.data), _switches(self.data)),
            "--tools": (_digest(stored.data.tools), _digest(self.data.tools)),
            "--seed": (stored.seed, self.seed),
            "--format": (", ".join(stored.export), self.format or ", ".join(stored.export)),
        }
        changes = (change_of(flag, old, new) for flag, (old, new) in flags.items() if old != new)
        return next(changes, None)


def _switches(data: DataConfig) -> dict[str, Any] | None:
    """Without the tools, which the planner may leave out by itself."""
    return {name: value for name, value in data.chat_template_kwargs.items() if name != "tools"} or None


def _digest(tools: list[dict[str, Any]] | None) -> str | None:
    """Short enough for a message. The order of the keys counts, since it is that of the arguments."""
    if tools is None:
        return None
    return f"{len(tools)} schemas with the checksum {zlib.crc32(json.dumps(tools).encode()):08x}"


def change_of(flag: str, old: object, new: object) -> str:
    return f"{flag} was {_spelled(old)} and is now {_spelled(new)}"


def _spelled(value: object) -> str:
    if value is None or value is False:
        return "not given"
    return "given" if value is True else str(value)
