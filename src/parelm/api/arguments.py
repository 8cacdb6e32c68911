"""Turns the models, data and options that a caller gives into those that the package uses."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from torch import nn

from parelm.core.config import parse
from parelm.core.devices import choose_device
from parelm.core.errors import UserError, warn_once
from parelm.core.files import StrPath, shell_line
from parelm.data.chat.schemas import read_tools
from parelm.data.chat.template_text import check_switches
from parelm.data.chat.tools import tools_from
from parelm.data.chat.values import BadRecord
from parelm.data.labeled.dialogues import Episode
from parelm.data.sources.finding import require_data
from parelm.models.io.folder import Bundle
from parelm.models.io.loading import load_bundle
from parelm.runner.episodes import find_episodes
from parelm.runner.held_out_tasks import Adaptation
from parelm.runner.in_memory import Saved, is_path, saving
from parelm.runtimes.caching import CachingConfig
from parelm.runtimes.opening import open_bundle

# A name, a path or a bundle; or a transformers, peft or sentence-transformers model, perhaps paired with its tokenizer.
Model = StrPath | Bundle | nn.Module | tuple[nn.Module, Any]
Data = StrPath | Iterable[Any]  # A path, or strings or records, or a mapping of splits to those.
Cache = int | Mapping[str, Any]  # A neural cache's size, or that with its `theta` and `share`.
Tools = StrPath | Sequence[Mapping[str, Any]]  # Their JSON schemas, or a file of those.
Switches = str | Mapping[str, Any]  # A chat template's own, or those as JSON.


def text_paths(saved: Saved, data: Data | None, valid: Data | None, test: Data | None) -> dict[str, str]:
    paths = {"path": saved.data(data), "valid": saved.data(valid, "valid"), "test": saved.data(test, "test")}
    return {key: str(Path(path).expanduser().absolute()) for key, path in paths.items() if path is not None}


def tools_of(tools: Tools | None) -> list[dict[str, Any]] | None:
    if isinstance(tools, str | os.PathLike):
        if not (path := Path(tools).expanduser()).is_file():
            raise UserError(
                f"There is no file {os.fspath(tools)}. Give --tools a JSON file of the tools' schemas."
            )
        return read_tools(path)
    try:
        return tools_from(list(tools or ()))
    except BadRecord as fault:
        raise UserError(f"`tools` {fault}. Correct it.") from None


def switches_of(switches: Switches | None) -> dict[str, Any]:
    try:
        given = json.loads(switches) if isinstance(switches, str) else switches or {}
        return check_switches(dict(given.items()))
    except (ValueError, AttributeError) as error:
        example = shell_line('{"enable_thinking": false}')
        cause = error if type(error) is ValueError else "it is no JSON object"
        raise UserError(f"--chat-template-kwargs: {cause}. Give one such as {example}.") from None


def template_keys(template: StrPath | None, switches: Switches | None) -> dict[str, Any]:
    name = None if template is None else os.fspath(template)
    if name is not None and (file := Path(name).expanduser()).is_file():
        name = str(file.resolve())
    return {"chat_template": name, "chat_template_kwargs": switches_of(switches)}


def caching_of(cache: Cache | None) -> CachingConfig | None:
    return (
        None
        if cache is None
        else parse(CachingConfig, cache if isinstance(cache, Mapping) else {"size": cache}, "cache")
    )


def opened(model: Model, tokenizer: Any = None) -> StrPath | Bundle:
    """A model of another library's becomes a bundle with weights of its own, on the CPU."""
    if tokenizer is None and (is_path(model) or isinstance(model, Bundle)):
        return cast(StrPath | Bundle, model)
    with saving() as saved:
        return load_bundle(saved.model(model, tokenizer))


def on_device(model: Model, device: str, tokenizer: Any = None) -> Bundle:
    chosen = choose_device(device)
    bundle = open_bundle(opened(model, tokenizer))
    bundle.model.to(chosen)
    return bundle


def episodes_of(
    model: StrPath | Bundle,
    data: Data,
    specification: StrPath | None,
    retrieval: bool,
    device: str,
    encoding: str | None,
) -> tuple[Bundle, list[Episode], Adaptation | None]:
    if specification is None:
        raise UserError("Retrieval answers from each episode's support. Give --episodes.")
    with saving() as saved:
        require_data(path := os.fspath(saved.data(data)))
        episodes = find_episodes(path, Path(specification).expanduser(), encoding)
    bundle, recorded = (
        (model, None) if isinstance(model, Bundle) else (on_device(model, device), Adaptation.of(model))
    )
    bundle.model.eval()
    return bundle, episodes, None if retrieval else recorded or Adaptation()


def warn_of_unused(options: Mapping[str, Any], reason: str) -> None:
    if given := [name for name, value in options.items() if value is not None and value is not False]:
        warn_once(f"These options do nothing with {reason}, and are ignored: {', '.join(given)}")
