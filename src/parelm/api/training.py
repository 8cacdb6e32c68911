"""The functions that make a model."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, overload

from pydantic import Field, NonNegativeInt
from torch import nn

from parelm.api.arguments import Data, Model, Switches, template_keys, text_paths
from parelm.compression.attachment import Attachment
from parelm.compression.base import MethodConfig
from parelm.core.clock import Clock
from parelm.core.config import ByteSize, Config, parse
from parelm.core.errors import UserError, warning_afresh
from parelm.core.files import StrPath
from parelm.data.stores.prepared import Prepared
from parelm.planner.adapt import adaptation_recipe
from parelm.planner.shrink import Plan, plan_only, shrink_model
from parelm.recipes.loading import RecipeSource, as_typed, lasting_name, load_recipe, with_quick_report
from parelm.recipes.overrides import parse_assignments
from parelm.recipes.request import Request
from parelm.recipes.schema import Recipe
from parelm.runner.command import Command
from parelm.runner.in_memory import name_of, saving
from parelm.runner.prepare import prepare_shards
from parelm.runner.run import Run, run_recipe
from parelm.training.callbacks import Callback


@warning_afresh
def train(
    recipe: RecipeSource,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    *,
    out: StrPath,
    data: Data | None = None,
    valid: Data | None = None,
    test: Data | None = None,
    text_field: str | None = None,
    model: Model | None = None,
    seed: int | None = None,
    device: str | None = None,
    steps: int | None = None,
    save_every: int | None = None,
    processes: int | None = None,
    callbacks: Sequence[Callback] = (),
    label_field: str | None = None,
    pair_field: str | None = None,
    tokenizer: Any = None,
    encoding: str | None = None,
) -> Run:
    """Run a recipe: a built-in name, a YAML file or a dict. The same call again resumes it.

    `overrides` is `{"optimizer.lr": 1e-3}` or `["optimizer.lr=1e-3"]`. Each of `callbacks` is shown every step.
    The rest are `parelm train`'s flags.
    """
    flags = {
        "data.text_field": text_field,
        "data.label_field": label_field,
        "data.pair_field": pair_field,
        "data.encoding": encoding,
        "seed": seed,
        "device": device,
        "fit_steps": steps,
        "checkpoint.every": save_every,
        "parallel.processes": processes,
    }
    with saving(folder := Path(out).expanduser()) as saved:
        source = saved.model(model, tokenizer)
        loaded = _recipe(recipe, overrides, source, text_paths(saved, data, valid, test), flags)
    typed = {"train": as_typed(recipe), "--model": source and lasting_name(os.fspath(source))}
    return run_recipe(loaded, folder, Command(typed | dict(_pairs(overrides, flags)), callbacks))


@warning_afresh
def adapt(
    model: Model,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    *,
    data: Data,
    out: StrPath,
    valid: Data | None = None,
    test: Data | None = None,
    text_field: str | None = None,
    seed: int | None = None,
    device: str | None = None,
    label_field: str | None = None,
    tokenizer: Any = None,
    encoding: str | None = None,
) -> Run:
    """Fit a copy of a saved model to a few examples. A compressed model keeps its zeros and number formats.

    `overrides` change the recipe that it runs, as for `train`. The same call again resumes it.
    """
    with saving(folder := Path(out).expanduser()) as saved:
        source = lasting_name(os.fspath(saved.model(model, tokenizer)))
        fields = {"text_field": text_field, "label_field": label_field, "encoding": encoding}
        text = {**text_paths(saved, data, valid, test), **fields}
        flags = {"seed": seed, "device": device}
        load = functools.partial(_recipe, overrides=overrides, model=None, paths={}, flags=flags)
        recipe = adaptation_recipe(source, text, folder, load)
    return run_recipe(recipe, folder, Command({"adapt": source, **fields, **dict(_pairs(overrides, flags))}))


@warning_afresh
def prepare(
    recipe: RecipeSource = "lm",
    overrides: Mapping[str, Any] | Sequence[str] = (),
    *,
    data: Data,
    out: StrPath,
    valid: Data | None = None,
    test: Data | None = None,
    text_field: str | None = None,
    model: StrPath | None = None,
    workers: int | None = None,
    shard_size: int | str = "100MB",
    label_field: str | None = None,
    encoding: str | None = None,
) -> Prepared:
    """Tokenize data as `recipe` would, into a folder of shards that `train` and `evaluate` take as data."""
    options = parse(_Preparing, {"workers": workers, "shard_size": shard_size}, "options")
    fields = {"data.text_field": text_field, "data.label_field": label_field, "data.encoding": encoding}
    with saving() as saved:
        loaded = _recipe(recipe, overrides, model, text_paths(saved, data, valid, test), fields)
        return prepare_shards(loaded, Path(out).expanduser(), options.workers, options.shard_size)


class _Preparing(Config):
    workers: Annotated[NonNegativeInt, Field(le=1 << 10)] | None
    shard_size: ByteSize


def _pairs(overrides: Mapping[str, Any] | Sequence[str], flags: Mapping[str, Any]) -> list[tuple[str, Any]]:
    pairs = list(overrides.items()) if isinstance(overrides, Mapping) else parse_assignments(overrides)
    return pairs + [(key, value) for key, value in flags.items() if value is not None]


def _recipe(
    source: RecipeSource,
    overrides: Mapping[str, Any] | Sequence[str],
    model: StrPath | None,
    paths: dict[str, str],
    flags: Mapping[str, Any],
) -> Recipe:
    pairs = _pairs(overrides, {f"data.{key}": path for key, path in paths.items()} | dict(flags))
    pairs = with_quick_report(source, pairs, flags.get("fit_steps"))
    return load_recipe(source, pairs, None if model is None else os.fspath(model))


@overload
def shrink(model: Model, *, dry_run: Literal[True], **options: Any) -> Plan: ...
@overload
def shrink(model: Model, *, dry_run: Literal[False] = False, **options: Any) -> Run: ...
@warning_afresh  # type: ignore[misc]  # The overloads only tell the two results apart.
def shrink(
    model: Model,
    *,
    data: Data | None = None,
    size: int | str | None = None,
    out: StrPath | None = None,
    specialize: bool = False,
    minutes: float | None = None,
    format: str | None = None,
    valid: Data | None = None,
    test: Data | None = None,
    text_field: str | None = None,
    seed: int = 0,
    device: str = "auto",
    label_field: str | None = None,
    layout: str | None = None,
    pair_field: str | None = None,
    prefer: str = "quality",
    max_loss: float | str | None = None,
    keep: bool = False,
    tokenizer: Any = None,
    dry_run: bool = False,
    encoding: str | None = None,
    replay: float | str | None = None,
    quick: bool = False,
    chat_template: StrPath | None = None,
    chat_template_kwargs: Switches | None = None,
    base: StrPath | None = None,
    source_gguf: StrPath | None = None,
) -> Run | Plan:
    """Plan and run the steps that fit a model into a file of `size`: bytes, `"80MB"`, `"30%"` or `"q4_k_m"`.

    The same call again resumes it. The other arguments are `parelm shrink`'s flags.
    """
    folder = Path("runs", name_of(model)) if out is None else Path(out).expanduser()
    with saving(None if dry_run else folder) as saved:
        fields = {
            "text_field": text_field,
            "label_field": label_field,
            "pair_field": pair_field,
            "layout": layout,
            **template_keys(chat_template, chat_template_kwargs),
            "encoding": encoding,
        }
        options = {
            "model": lasting_name(os.fspath(saved.model(saved.on_base(model, base), tokenizer))),
            "data": text_paths(saved, data, valid, test) | fields,
            "prefer": prefer,
            "size": size,
            "max_loss": max_loss,
            "specialize": specialize,
            "replay": replay,
            "minutes": minutes,
            "quick": quick,
            "format": format,
            "seed": seed,
            "device": device,
            "keep": keep,
            "source_gguf": None if source_gguf is None else str(Path(source_gguf).expanduser().absolute()),
        }
        request = parse(Request, options, "options")
        return plan_only(request) if dry_run else shrink_model(request, folder)


@warning_afresh
def attach(
    model: nn.Module,
    methods: Sequence[dict[str, Any] | MethodConfig],
    *,
    steps: int,
    steps_per_epoch: float | None = None,
) -> Attachment:
    """Apply methods, written as in a recipe, to any module during `steps` steps of your own loop.

    Attach before you make the optimizer, because some methods replace layers.
    """
    if steps < 0:
        raise UserError(f"steps is {steps}. Give the number of optimizer steps that you will take.")
    return Attachment(model, methods, Clock(steps, steps_per_epoch or max(1, steps)))
