"""What a repeated command may change in its run, and words for what else it has changed."""

import json
from collections.abc import Iterator
from typing import Any

from parelm.recipes.request import change_of
from parelm.recipes.schema import Recipe

Typed = dict[str, Any]  # What the user gave: the recipe under its command's name, and each flag or override.

# These change neither what is trained nor the data that it is trained on.
_FREE_TO_CHANGE: Any = {
    "device": True,
    "parallel": True,
    "activation_checkpointing": True,
    "compile": True,
    "checkpoint": True,
    "logging": True,
    "callbacks": True,
    "export": True,
    "report": True,
    "budget": {"size"},
    "data": {"path", "valid", "test", "replay", "held_out_tasks", "workers"},
}
_FIELD_FLAGS = {
    key: f"--{key.replace('_', '-')}" for key in ("text_field", "label_field", "pair_field", "encoding")
}
_FLAGS = {
    "adapt": "the model",
    "stages.0.model": "the model",
    "seed": "--seed",
    "fit_steps": "--steps",
    "data.path": "--data",
    "data.valid": "--valid",
    "data.test": "--test",
    **_FIELD_FLAGS,
    **{f"data.{key}": flag for key, flag in _FIELD_FLAGS.items()},
}


def recorded(typed: Typed) -> Typed:
    """As JSON values, without the keys that are free to change."""

    def is_free(key: str) -> bool:
        first, second = (*key.split("."), "")[:2]
        free = _FREE_TO_CHANGE.get(first, ())
        return free is True or second in free

    kept = {key: value for key, value in typed.items() if not is_free(key)}
    return json.loads(json.dumps(kept, default=str))


def states_the_same(stored: Recipe, recipe: Recipe, typed: Typed) -> bool:
    """Before 0.8 a run kept no record of what was typed, so what the recipe states stands for that."""
    stated = recipe.model_dump(mode="json", exclude=_FREE_TO_CHANGE, exclude_unset=True)
    if isinstance(typed.get("train"), str) and "data.context" not in typed:  # It is a built-in recipe's.
        stated.get("data", {}).pop("context", None)
    # These are the defaults that have changed since.
    return _contains(stored.model_dump(mode="json"), stated) and all(
        ".choices" in key or key == "data.context"
        for key, _, _ in _differences(_fixed(stored), _fixed(recipe))
    )


def with_free_keys(stored: Recipe, recipe: Recipe) -> Recipe:
    """The stored recipe, with what is free to change as `recipe` has it."""
    changes = {key: getattr(recipe, key) for key, free in _FREE_TO_CHANGE.items() if free is True}
    for key, free in _FREE_TO_CHANGE.items():
        if free is not True and (old := getattr(stored, key)) and (new := getattr(recipe, key)):
            changes[key] = old.model_copy(update={name: getattr(new, name) for name in free})
    return stored.model_copy(update=changes)


def recipe_changes(old: Recipe, new: Recipe) -> list[str]:
    return _in_words(_fixed(old), _fixed(new))


def typed_changes(old: Typed, new: Typed) -> list[str]:
    """There are none to name if the recipes themselves differ, as a stored one does from the command that made it."""
    if old.get("train") != new.get("train"):
        return []
    keys = dict.fromkeys([*old, *new])
    return _in_words(*({key: typed.get(key) for key in keys} for typed in (old, recorded(new))))


def data_changes(old: Recipe, new: Recipe) -> list[str]:
    places = {"data": {"path", "valid", "test", "replay", "held_out_tasks"}}
    return _in_words(*(recipe.model_dump(mode="json", include=places) for recipe in (old, new)))


def _fixed(recipe: Recipe) -> dict[str, Any]:
    return recipe.model_dump(mode="json", exclude=_FREE_TO_CHANGE)


def _in_words(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    def short(value: Any) -> str | None:
        # Two paths may differ only at their ends, so only whole parts of a recipe are cut.
        return None if value is None else str(value)[: 60 if isinstance(value, dict | list) else None]

    return [
        change_of(_FLAGS.get(key, key), short(before), short(after))
        for key, before, after in _differences(old, new)
    ]


def _differences(old: Any, new: Any, place: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        for key in old:
            yield from _differences(old[key], new[key], f"{place}.{key}".lstrip("."))
    elif old != new:
        yield place, old, new


def _contains(whole: Any, part: Any) -> bool:
    if isinstance(whole, dict) and isinstance(part, dict):
        return all(key in whole and _contains(whole[key], value) for key, value in part.items())
    if isinstance(whole, list) and isinstance(part, list):
        return len(whole) == len(part) and all(map(_contains, whole, part))
    return bool(whole == part)
