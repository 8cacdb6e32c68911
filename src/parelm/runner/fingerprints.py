"""The models and files from outside that a recipe names, and whether they are what its run began with."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from parelm.core.errors import UserError
from parelm.core.files import checksum
from parelm.core.outputs import WEIGHT_SUFFIXES
from parelm.data.tokenizers.base import Tokenizer
from parelm.formats.gguf_file import shards_of
from parelm.models.io.adapter_folder import adapter_in, base_of, lies_beside_weights
from parelm.models.io.fingerprint import TOKENIZER, WHOLE, Fingerprint, changed_files, fingerprint
from parelm.models.weights import weights_fingerprint
from parelm.recipes.schema import Recipe
from parelm.runner.command import Originals
from parelm.runner.preflight import open_outside

# A template, a pruning schedule, a mask, or another tool's tokenizer.
_KEYS_OF_FILES = ("chat_template", "file", "mask", "source", "vocabulary")


def fingerprints_of(recipe: Recipe) -> dict[str, Fingerprint]:
    return {name: fingerprint(source, parts) for name, (source, parts) in _inputs_of(recipe).items()}


def changed_input(recipe: Recipe, known: dict[str, Fingerprint]) -> str | None:
    """Describes the first that has changed. One that is gone is no change, as a finished run does not need it."""
    for name, (source, parts) in _inputs_of(recipe).items():
        with suppress(UserError, OSError):
            if name not in known or not (changed := changed_files(source, known[name], parts)):
                continue
            if Path(source).expanduser().is_file():
                return f"The file '{name}'"
            if _has_lost_its_weights(source, known[name]):
                continue
            others = f" and {len(changed) - 1} more files" if len(changed) > 1 else ""
            return f"{changed[0]}{others} of the model '{name}'"
    return None


def _has_lost_its_weights(source: str, known: Fingerprint) -> bool:
    """As when the folder, or what was large in it, has been deleted to save room."""
    now = fingerprint(source)
    had, has = (any(name.endswith((*WEIGHT_SUFFIXES, ".bin")) for name in one) for one in (known, now))
    return not now or (had and not has)


def changed_weights(
    recipe: Recipe, known: dict[str, str], tokenizer: Tokenizer, originals: Originals
) -> str | None:
    """As `changed_input`, for a run from before 0.8. Its fingerprints are of the weights as they were loaded."""
    files = {stage.init.source: stage.init for stage in recipe.stages if stage.init is not None}
    for name, expected in known.items():
        with suppress(UserError):
            if name in files and (file := files[name].file) is not None:
                found = checksum(file)
            else:
                found = weights_fingerprint(open_outside(recipe, tokenizer, name, originals).model)
            if found != expected:
                return f"The model '{name}'"
    return None


def _inputs_of(recipe: Recipe) -> dict[str, tuple[str, Sequence[str]]]:
    """By the name that the recipe has for it: where it is, and which of its files count."""
    inputs: dict[str, tuple[str, Sequence[str]]] = {}
    if recipe.data.tokenizer.source is not None:
        inputs[recipe.data.tokenizer.source] = recipe.data.tokenizer.source, TOKENIZER
    models = [*recipe.outside_models(), *filter(None, [recipe.data.labeled_by])]
    files = _files_named(recipe.model_dump(mode="json", include={"data", "stages"}))
    inputs |= {name: (name, WHOLE) for name in (*models, *_bases_of(models), *files)}
    if recipe.source_gguf is not None:
        inputs |= {str(shard): (str(shard), WHOLE) for shard in shards_of(Path(recipe.source_gguf.file))}
    for stage in recipe.stages:
        with suppress(UserError):
            if stage.init is not None and (file := stage.init.file) is not None:
                inputs[stage.init.source] = str(file), WHOLE
    return inputs


def _bases_of(models: list[str]) -> Iterator[str]:
    for model in models:
        with suppress(UserError):
            if (adapter := adapter_in(model)) is not None and not lies_beside_weights(adapter):
                with base_of(adapter) as base:
                    yield base


def _files_named(values: Any) -> Iterator[str]:
    entries = values.items() if isinstance(values, dict) else enumerate(values)
    for key, value in entries:
        if isinstance(value, dict | list):
            yield from _files_named(value)
        elif key in _KEYS_OF_FILES and isinstance(value, str) and Path(value).expanduser().is_file():
            yield value
