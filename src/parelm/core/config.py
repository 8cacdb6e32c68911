"""The base of every config, and the value types that recipes share."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    model_validator,
)

from parelm.core.errors import UserError, suggest
from parelm.core.units import parse_bytes


class Config(BaseModel):
    """Immutable settings that refuse unknown keys. State lives in the object that a config builds."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            for key, value in values.items():
                if isinstance(value, int) and abs(value) >= 1 << 63:
                    raise ValueError(f"'{key}' is too large for a 64-bit number. Lower it")
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key '{key}'. {suggest(str(key), cls.model_fields)}")
        return values


def expand_bare_kind(value: Any) -> Any:
    """The bare kind is short for `{kind: ...}`."""
    return {"kind": value} if isinstance(value, str) else value


class KindConfig(Config):
    """A config chosen by its `kind`."""

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_kind(cls, value: Any) -> Any:
        return expand_bare_kind(value)


def _read_percentage(value: Any) -> Any:
    if isinstance(value, str) and value.strip().endswith("%"):
        return float(value.strip()[:-1]) / 100
    return value


def _read_size(value: Any) -> Any:
    return parse_bytes(value) if isinstance(value, str) else value


def _wrap_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str | Mapping) else value


def _read_token_limit(value: Any) -> Any:
    if value in ("auto", "all") or (isinstance(value, int) and value >= 2):
        return value
    raise ValueError("give a number of tokens (at least 2), 'all' or 'auto'")


def _at_most(limit: int) -> AfterValidator:
    def check(size: int) -> int:
        if size > limit:
            raise ValueError(f"{size:,} is more than any machine could work with. Give at most {limit:,}")
        return size

    return AfterValidator(check)


MOST_LAYERS, MOST_WIDTH = 1 << 10, 1 << 20
# Far above any real use. Beyond them, merely building a model or a batch to measure it would take too long.
Count = Annotated[PositiveInt, _at_most(MOST_LAYERS)]  # Of layers, beams, samples or processes.
Size = Annotated[PositiveInt, _at_most(MOST_WIDTH)]  # A width, or the rows of a batch.
Length = Annotated[PositiveInt, _at_most(1 << 24)]  # In tokens.
OneOrMany = BeforeValidator(_wrap_in_list)
Fraction = Annotated[float, BeforeValidator(_read_percentage), Field(ge=0, le=1)]
ProperFraction = Annotated[float, BeforeValidator(_read_percentage), Field(ge=0, lt=1)]
ByteSize = Annotated[int, BeforeValidator(_read_size), Field(gt=0)]
Patterns = Annotated[list[str], OneOrMany]
TokenLimit = Annotated[int | Literal["auto", "all"], BeforeValidator(_read_token_limit)]

C = TypeVar("C", bound=BaseModel)


def parse(config_type: type[C], values: Any, what: str) -> C:
    """Validate `values`, or raise a UserError with a line for each fault."""
    try:
        return config_type.model_validate(values)
    except ValidationError as error:
        raise UserError(describe_faults(error, what)) from None


def describe_faults(error: ValidationError, what: str) -> str:
    lines = [f"Invalid {what}:"]
    for fault in error.errors():
        place = ".".join(str(part) for part in fault["loc"])
        message = fault["msg"].removeprefix("Value error, ")
        if fault["type"] not in ("value_error", "missing"):
            message += f", but got {fault['input']!r}"
        lines.append(f"  {place}: {message}" if place else f"  {message}")
    return "\n".join(lines)
