"""The function that makes a small model for one job."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, overload

from parelm.api.arguments import (
    Data,
    Model,
    Switches,
    Tools,
    template_keys,
    text_paths,
    tools_of,
    warn_of_unused,
)
from parelm.core.config import parse
from parelm.core.errors import UserError, warning_afresh
from parelm.core.files import StrPath
from parelm.planner.distill import distill_model, plan_distillation
from parelm.planner.shrink import Plan
from parelm.recipes.loading import lasting_name
from parelm.recipes.request import Request
from parelm.runner.in_memory import saving
from parelm.runner.run import Run


@overload
def distill(data: Data | None = None, *, dry_run: Literal[True], **options: Any) -> Plan: ...
@overload
def distill(data: Data | None = None, *, dry_run: Literal[False] = False, **options: Any) -> Run: ...
@warning_afresh  # type: ignore[misc]  # The overloads only tell the two results apart.
def distill(
    data: Data | None = None,
    *,
    size: int | str | None = None,
    out: StrPath | None = None,
    minutes: float | None = None,
    model: Model | None = None,
    unlabeled: Data | None = None,
    valid: Data | None = None,
    test: Data | None = None,
    format: str | None = None,
    text_field: str | None = None,
    label_field: str | None = None,
    pair_field: str | None = None,
    encoding: str | None = None,
    tokenizer: Any = None,
    seed: int = 0,
    device: str = "auto",
    keep: bool = False,
    dry_run: bool = False,
    teacher: StrPath | None = None,
    teacher_model: str | None = None,
    task: str | None = None,
    labels: str | Sequence[Any] | None = None,
    tools: Tools | None = None,
    chat_template: StrPath | None = None,
    chat_template_kwargs: Switches | None = None,
) -> Run | Plan:
    """Make the smallest classifier, tagger, extractor or generative model that does a job well.

    The same call again resumes it. The other arguments are `parelm distill`'s flags.
    """
    job = {"teacher_model": teacher_model, "task": task, "labels": labels}
    if teacher is None and data is None:
        raise UserError(
            "There is nothing to learn from. Give examples as --data, or a --teacher and its job."
        )
    if teacher is None:
        warn_of_unused(job, "no teacher")
    schemas = tools_of(tools)
    teaching = None if teacher is None else job | {"teacher": os.fspath(teacher), "tools": schemas}
    folder = (
        Path("runs", _name_of(unlabeled if data is None else data)) if out is None else Path(out).expanduser()
    )
    with saving(None if dry_run else folder) as saved:
        paths = text_paths(saved, data, valid, test)
        if unlabeled is not None:
            paths["unlabeled"] = str(Path(saved.data(unlabeled, "unlabeled")).expanduser().absolute())
        fields = {"text_field": text_field, "label_field": label_field, "pair_field": pair_field}
        options = {
            "model": "" if model is None else lasting_name(os.fspath(saved.model(model, tokenizer))),
            "data": paths
            | fields
            | {"encoding": encoding, "tools": schemas}
            | template_keys(chat_template, chat_template_kwargs),
            "size": size,
            "specialize": True,
            "minutes": minutes,
            "format": format,
            "seed": seed,
            "device": device,
            "keep": keep,
            "is_distilling": True,
            "teaching": teaching,
        }
        request = parse(Request, options, "options")
        return plan_distillation(request, folder) if dry_run else distill_model(request, folder)


def _name_of(data: Data | None) -> str:
    """That of its file or folder, without any wildcard."""
    stem = Path(data).expanduser().resolve().stem if isinstance(data, str | os.PathLike) else ""
    return "".join(character for character in stem if character not in "*?[]") or "student"
