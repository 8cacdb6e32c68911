"""Prints docs/reference/keys.md: every key of a recipe, from the schema."""

import inspect
import json
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from parelm.compression.base import METHODS
from parelm.core.registry import PartConfig
from parelm.data.readers.options import TEXT_LAYOUTS, LayoutName
from parelm.models.base import MODELS
from parelm.models.heads import HeadConfig, head_configs
from parelm.objectives.base import OBJECTIVES
from parelm.recipes.schema import Recipe

INTRODUCTION = """# Recipe keys

Every key, with its values and its default. [Recipes](recipes.md) and the pages that it links to say what each means.
`python scripts/key_reference.py > docs/reference/keys.md` writes this page from the schema.
"""
_NAMES = {int: "integer", float: "number", str: "text", bool: "true, false", type(None): "null", Any: "any"}


def _is_config(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _title(config: type[BaseModel]) -> str:
    return config.__name__.removesuffix("Config")


def _heads() -> list[type[HeadConfig]]:
    """In the order in which they are defined."""
    return sorted(
        head_configs().values(), key=lambda head: (head.__module__, inspect.getsourcelines(head)[1])
    )


def _values(annotation: Any, met: list[type[BaseModel]]) -> str:
    """`met` gains the nested settings that are still to be listed."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is HeadConfig:
        return ", ".join(_values(head, met) for head in _heads())
    if annotation == LayoutName:
        return ", ".join(f"`{name}`" for name in (*TEXT_LAYOUTS, *(head().task for head in _heads())))
    if _is_config(annotation):
        if issubclass(annotation, PartConfig) and not annotation.model_fields["kind"].default:
            return f"a {_title(annotation).lower()}"
        met.extend({annotation} - set(met))
        return f"[{_title(annotation)}](#{_title(annotation).lower()})"
    if origin is typing.Literal:
        return ", ".join(f"`{argument}`" for argument in arguments)
    if origin is typing.Annotated:
        return _values(arguments[0], met)
    if origin in (list, tuple, dict):
        return f"{'mapping to' if origin is dict else 'list of'} {_values(arguments[-1], met)}"
    return ", ".join(dict.fromkeys(_values(argument, met) for argument in arguments)) or _NAMES.get(
        annotation, "any"
    )


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if isinstance(value, BaseModel):
        value = value.model_dump(mode="json", exclude_defaults=True) or getattr(value, "kind", None)
    return "" if value in (None, [], {}) else "`" + json.dumps(value).replace('"', "") + "`"


def _section(title: str, config: type[BaseModel], met: list[type[BaseModel]]) -> Iterator[str]:
    yield from (f"### {title}", "", "| Key | Values | Default |", "|---|---|---|")
    for name, field in config.model_fields.items():
        yield f"| `{name}` | {_values(field.annotation, met)} | {_default(field)} |"
    yield ""


def reference() -> str:
    met: list[type[BaseModel]] = [Recipe]
    parts = []
    for heading, registry in {"Models": MODELS, "Objectives": OBJECTIVES, "Methods": METHODS}.items():
        parts += [f"## {heading}", ""]
        for kind, config in sorted(registry.classes().items()):
            parts += _section(f"`{kind}`", config, met)
    settings = [line for config in met for line in _section(_title(config), config, met)]
    return "\n".join([INTRODUCTION, "## Settings", "", *settings, *parts]).rstrip()


if __name__ == "__main__":
    print(reference())
