"""From a name, a file or a dict, with overrides, to a validated recipe."""

import copy
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from parelm.core.config import parse
from parelm.core.errors import UserError
from parelm.core.yaml_text import parse_yaml
from parelm.data.readers.decoding import read_blocks
from parelm.models.io.lengths import longest_text
from parelm.recipes.builtins import builtin_names, builtin_text
from parelm.recipes.overrides import apply_override
from parelm.recipes.schema import Recipe

RecipeSource = str | Path | Mapping[str, Any]

_SHORT_RUN_STEPS = 100  # In so few, a built-in recipe's scoring would take longer than its training.


def load_recipe(
    source: RecipeSource, overrides: Iterable[tuple[str, Any]] = (), model: str | None = None
) -> Recipe:
    """`model` replaces the first stage's model, and brings its tokenizer."""
    values = _plain_values(source)
    if model is not None:
        apply_override(values, "stages.0.model", lasting_name(model))
        apply_override(values, "data.tokenizer", {"kind": "model"})
    given: dict[str, Any] = {}
    for key, value in overrides:
        apply_override(values, key, value, given)
        given[key] = value
    return _with_encoders_length(parse(Recipe, values, "recipe"))


def _with_encoders_length(recipe: Recipe) -> Recipe:
    """Unless a context is given, a head on a trained encoder reads as much as that can.

    A text costs only its own length, and the context becomes the length at which the saved model cuts.
    """
    first, lengths = recipe.stages[0], []
    if "context" in recipe.data.model_fields_set or first.head is None or not isinstance(first.model, str):
        return recipe
    if first.head.task == "dialogues":  # Its context is shared out between the history and the reply.
        return recipe
    for source in recipe.outside_models():
        with suppress(UserError):  # Opening that model says what is wrong, unless the run no longer needs it.
            lengths.append(longest_text(source, first.head.task, recipe.data.context))
    data = recipe.data.model_copy(update={"context": min(lengths, default=recipe.data.context)})
    data.model_fields_set.remove("context")
    return recipe.model_copy(update={"data": data})


def as_typed(source: RecipeSource) -> Any:
    """A built-in recipe by its name, since a release may change it, and any other by its content."""
    is_builtin = not isinstance(source, Mapping) and not Path(source).expanduser().is_file()
    return str(source) if is_builtin else _plain_values(source)


def with_quick_report(
    source: RecipeSource, overrides: list[tuple[str, Any]], fit_steps: int | None
) -> list[tuple[str, Any]]:
    """A short trial of a built-in recipe is scored on few tokens, unless the overrides say how many."""
    is_trial = fit_steps is not None and fit_steps <= _SHORT_RUN_STEPS and source in builtin_names()
    if is_trial and not any("max_tokens" in key for key, _ in overrides):
        return [("report.quick", True), *overrides]
    return overrides


def lasting_name(model: str) -> str:
    """A folder's whole path, so that a stored recipe finds it from anywhere. A hub name stays as it is."""
    folder = Path(model).expanduser()
    return str(folder.resolve()) if folder.is_dir() else model


def _plain_values(source: RecipeSource) -> dict[str, Any]:
    if isinstance(source, Mapping):
        return copy.deepcopy(dict(source))
    path = Path(source).expanduser()
    values = parse_yaml(read_blocks(path) if path.is_file() else builtin_text(str(source)), str(source))
    if not isinstance(values, dict):
        raise UserError(f"{source} is not a recipe. `parelm recipes lm` prints one to start from.")
    return values
