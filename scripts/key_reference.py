"""Prints docs/reference/keys.md: every key of a recipe, from the schema and the string under each field."""

import ast
import functools
import inspect
import itertools
import json
import re
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from parelm.compression.base import METHODS
from parelm.core.clock import Span
from parelm.core.config import ByteSize, Fraction, Patterns, ProperFraction, TokenLimit
from parelm.core.registry import PartConfig
from parelm.data.readers.options import TEXT_LAYOUTS, LayoutName
from parelm.formats.gguf import FormatName
from parelm.models.base import MODELS
from parelm.models.heads import HeadConfig, head_configs
from parelm.objectives.base import OBJECTIVES
from parelm.recipes.schema import Recipe

Config = type[BaseModel]

INTRODUCTION = """# Recipe keys

Every key of a [recipe](recipes.md), with its [values](recipes.md#values), its default and its meaning.
A key that several kinds share is listed once, under [shared keys](#shared-keys).
Where a default is a mapping, one that you give replaces it whole, and its other keys take their own defaults.
`scripts/key_reference.py` writes this page from the schema.
"""
_NAMES = {int: "integer", float: "number", str: "text", bool: "true, false", type(None): "null", Any: "any"}
_VALUE_TYPES = [
    (Span, "duration"),
    (ByteSize, "size"),
    (Fraction, "fraction"),
    (ProperFraction, "fraction"),
    (Patterns, "text, or a list"),
    (TokenLimit, "integer, `auto`, `all`"),
    (FormatName, "[type](../methods/quantization.md#types)"),
]
_SHARED_TITLES = {
    "AdaptiveConfig": "Adaptive vocabulary",
    "AnnealedConfig": "Teacher's weight",
    "CalibratedConfig": "Calibration",
    "GateTargetsConfig": "Gate targets",
    "GgufTargetsConfig": "GGUF types",
    "HeadConfig": "Any head",
    "LabelsConfig": "Label smoothing",
    "PooledConfig": "Pooling",
    "TargetedConfig": "Targets",
}
KINDS: dict[str, dict[str, Config]] = {
    "Model": MODELS.classes(),
    "Head": head_configs(),
    "Objective": OBJECTIVES.classes(),
    "Method": METHODS.classes(),
}
KIND_TITLES = {
    config: f"{noun} `{config.model_fields['kind'].default}`"
    for noun, kinds in KINDS.items()
    for config in kinds.values()
}


@functools.cache
def _own_meanings(config: type) -> dict[str, str]:
    if not issubclass(config, BaseModel) or config is BaseModel:
        return {}
    return {
        field.target.id: " ".join(after.value.value.split())
        for field, after in itertools.pairwise(ast.parse(inspect.getsource(config)).body[0].body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def _owner(config: Config, key: str) -> Config:
    """The class that says what the key means."""
    for base in config.__mro__:
        if key in _own_meanings(base):
            return base
    raise ValueError(f"{config.__name__}.{key} has no meaning. Write one as a string under the field.")


def _title(config: Config) -> str:
    words = re.sub(
        r"(?<=[a-z])[A-Z]", lambda letter: f" {letter[0].lower()}", config.__name__.removesuffix("Config")
    )
    return KIND_TITLES.get(config) or _SHARED_TITLES.get(config.__name__) or words.replace("gguf", "GGUF")


def _link(config: Config) -> str:
    return f"[{_title(config)}](#{re.sub(r'[^a-z0-9_ ]', '', _title(config).lower()).replace(' ', '-')})"


def _values(annotation: Any, met: list[Config]) -> str:
    """`met` gains the nested settings that are still to be listed."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation == LayoutName:
        layouts = dict.fromkeys((*TEXT_LAYOUTS, *sorted(head().task for head in KINDS["Head"].values())))
        return ", ".join(f"`{name}`" for name in layouts)
    for value_type, name in _VALUE_TYPES:
        if annotation == value_type:
            return name
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        if annotation is HeadConfig or (
            issubclass(annotation, PartConfig) and not annotation.model_fields["kind"].default
        ):
            noun = _title(annotation).split()[-1].lower()
            return f"[{noun}](#{noun}s)" if noun.title() in KINDS else "`module:Class`"
        if annotation not in met and annotation not in KIND_TITLES:
            met.append(annotation)
        return _link(annotation)
    if origin is typing.Literal:
        return ", ".join(f"`{json.dumps(argument).strip(chr(34))}`" for argument in arguments)
    if origin is typing.Annotated:
        return _values(arguments[0], met)
    if origin in (list, tuple, dict):
        return f"{'mapping to' if origin is dict else 'list of'} {_values(arguments[-1], met)}"
    named = dict.fromkeys(_values(argument, met) for argument in arguments if argument is not type(None))
    return ", ".join(named) or _NAMES.get(annotation, "any")


def _default(field: FieldInfo, meaning: str) -> str:
    """One that depends on other keys is in the meaning, where the field's own value would mislead."""
    if "By default" in meaning:
        return ""
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if isinstance(value, BaseModel):
        value = value.model_dump(mode="json", exclude_defaults=True) or getattr(value, "kind", None)
    return "" if value in (None, [], {}) else "`" + json.dumps(value).replace('"', "") + "`"


def _is_shared(owner: Config) -> bool:
    return sum(issubclass(config, owner) for config in KIND_TITLES) > 1


def _section(config: Config, met: list[Config], shared: list[Config]) -> Iterator[str]:
    """`shared` gains the classes whose keys this one takes too."""
    rows, others, annotations = [], [], typing.get_type_hints(config, include_extras=True)
    for key, field in config.model_fields.items():
        if key == "kind" and (config in KIND_TITLES or config in shared):
            continue
        owner = _owner(config, key)
        meaning = _own_meanings(owner)[key]
        if owner is not config and _is_shared(owner):
            others.append(owner)
            if (field.default, field.annotation) == (
                owner.model_fields[key].default,
                owner.model_fields[key].annotation,
            ):
                continue
            meaning = f"As under {_link(owner)}."
        rows.append(
            f"| `{key}` | {_values(annotations[key], met) or 'null'} | {_default(field, meaning)} | {meaning} |"
        )
    shared.extend(
        owner for owner in dict.fromkeys(others) if owner not in shared and owner not in KIND_TITLES
    )
    lead = [_own_meanings(config)["kind"]] if config in KIND_TITLES else []
    if others:
        lead.append(
            f"It {'also ' if rows else ''}takes the keys of {' and '.join(map(_link, dict.fromkeys(others)))}."
        )
    yield from (f"### {_title(config)}", "", *([" ".join(lead), ""] if lead else []))
    if rows:
        yield from ("| Key | Values | Default | Meaning |", "|---|---|---|---|", *rows, "")


def reference() -> str:
    met: list[Config] = [Recipe]
    shared: list[Config] = []
    parts = []
    for noun, kinds in KINDS.items():
        parts += [f"## {noun}s", ""]
        parts += [line for _, config in sorted(kinds.items()) for line in _section(config, met, shared)]
    parts += ["## Shared keys", "", *(line for config in shared for line in _section(config, met, shared))]
    in_order = [Recipe]
    settings = [line for config in in_order for line in _section(config, in_order, shared)]
    settings += [line for config in met if config not in in_order for line in _section(config, met, shared)]
    return "\n".join([INTRODUCTION, "## Settings", "", *settings, *parts]).rstrip()


if __name__ == "__main__":
    print(reference())
