"""What the user docs show is public, and keeps working."""

import inspect
import re
import typing
from pathlib import Path

import typer
from pydantic import BaseModel

import parelm
from parelm.cli.main import app
from parelm.compression.base import METHODS
from parelm.models.base import MODELS
from parelm.models.heads import HeadConfig, head_configs
from parelm.objectives.base import OBJECTIVES
from parelm.recipes.builtins import builtin_names
from parelm.recipes.schema import Recipe


def config_keys(annotation, prefix):
    if annotation is HeadConfig:
        for head in head_configs().values():
            yield from config_keys(head, prefix)
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield f"{prefix}.{name}"
            yield from config_keys(field.annotation, f"{prefix}.{name}")
    for argument in typing.get_args(annotation):
        yield from config_keys(argument, prefix)


def python_names():
    for name in parelm.__all__:
        value = getattr(parelm, name)
        yield f"python {name}"
        if inspect.isfunction(value):
            yield from (f"python {name}({argument})" for argument in inspect.signature(value).parameters)
        else:
            members = {*vars(value), *inspect.get_annotations(value)}
            yield from (
                f"python {name}.{member}" for member in members if not member.startswith(("_", "model_"))
            )


def interface():
    yield from python_names()
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"command {name} {option}" for parameter in command.params for option in parameter.opts)
    yield from (f"builtin {name}" for name in builtin_names())
    yield from config_keys(Recipe, "key recipe")
    for noun, registry in {"model": MODELS, "objective": OBJECTIVES, "method": METHODS}.items():
        for kind, config in registry.classes().items():
            yield from config_keys(config, f"{noun} {kind}")


def words_by_page():
    """Of the code in the user docs."""
    root = Path(__file__).parents[2]
    pages = [root / "README.md", *(root / "docs").glob("*/*.md")]
    code = (re.findall(r"```.*?```|`[^`]+`", page.read_text("utf-8"), re.DOTALL) for page in pages)
    return [set(re.findall(r"\w+", " ".join(spans))) for spans in code]


def is_shown(name, pages):
    """Every flag is, in its help, and so is every key. A Python name must be on one page with its owner."""
    kind, _, rest = name.partition(" ")
    return kind != "python" or any(set(re.findall(r"\w+", rest)) <= page for page in pages)


def test_the_interface_is_as_listed():
    listed, pages = set(Path(__file__).with_name("interface.txt").read_text().splitlines()), words_by_page()
    present = set(interface())
    assert not listed - present, "released names must keep working"
    assert not {name for name in present if is_shown(name, pages)} - listed, "list what the docs now show"
