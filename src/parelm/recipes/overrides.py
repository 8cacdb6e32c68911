"""Dotted overrides, applied to a recipe's plain values before it is validated."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from parelm.core.errors import UserError, suggest
from parelm.core.yaml_text import parse_yaml
from parelm.recipes.schema import Recipe, StageConfig

_LENGTHS = ("steps", "epochs", "minutes")
_PARTNERS = {"epochs": "minutes", "minutes": "epochs"}


def parse_assignments(assignments: Iterable[str]) -> list[tuple[str, Any]]:
    pairs = []
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise UserError(f"'{assignment}' is not an override. Write KEY=VALUE, such as optimizer.lr=1e-3.")
        # To YAML a leading * starts an alias, but here it can only be a pattern.
        pairs.append((key.strip(), text if text.startswith("*") else parse_yaml(text, f"The value of {key}")))
    return pairs


def apply_override(
    recipe: dict[str, Any], key: str, value: Any, earlier: Mapping[str, Any] | None = None
) -> None:
    """`key` starts at the top (`data.context`), at a stage (`student.steps`), or in every stage (`steps`).

    A length replaces the stage's others, but `epochs` and `minutes` both hold if the other is an `earlier` override.
    """
    path = key.split(".")
    partner = ".".join([*path[:-1], _PARTNERS.get(path[-1], "")])
    kept = {_PARTNERS[path[-1]]} if path[-1] in _PARTNERS and partner in (earlier or ()) else set()
    replaced = [] if key.startswith("checkpoint.") else [length for length in _LENGTHS if length not in kept]
    stages = recipe.get("stages")
    stages = [stage for stage in stages if isinstance(stage, dict)] if isinstance(stages, list) else []
    names = [str(stage["name"]) for stage in stages if "name" in stage]
    if path[0] in Recipe.model_fields:
        _assign(recipe, path, value, key, replaced)
    elif path[0] in StageConfig.model_fields:
        if path[0] in ("model", "init"):  # Only stages that have a model: the others continue from one.
            stages = [stage for stage in stages if isinstance(stage.get("model"), dict)] or stages[:1]
        for stage in stages:
            _assign(stage, path, value, key, replaced)
    elif path[0] in names:
        _assign(recipe, ["stages", *path], value, key, replaced)
    else:
        known = [*Recipe.model_fields, *StageConfig.model_fields, *names]
        raise UserError(
            f"Cannot set {key}: '{path[0]}' is no recipe key, stage key or stage. {suggest(path[0], known)}"
        )


def _assign(node: Any, path: list[str], value: Any, key: str, replaced: list[str]) -> None:
    head, *rest = path
    slot: Any = head
    if isinstance(node, str):
        raise UserError(
            f"Cannot set {key}: '{node}' is a model that exists, and keeps its settings. Drop the key."
        )
    if isinstance(node, list):
        slot = _index_in(node, head, key)
    elif not isinstance(node, dict):
        raise UserError(f"Cannot set {key}: there is only the value {node!r} where '{head}' would go.")
    if not rest:
        if head in _LENGTHS and value is not None and isinstance(node, dict):
            for length in replaced:
                node.pop(length, None)
        node[slot] = copy.deepcopy(value)
        return
    child = node[slot] if isinstance(node, list) else node.get(head)
    if child is None:
        child = [] if rest[0].isdecimal() else {}
    elif isinstance(child, str) and head != "model":
        child = {"source" if head == "init" else "kind": child}
    # A copy, because YAML's aliases make one value part of several stages.
    node[slot] = copy.copy(child)
    _assign(node[slot], rest, value, key, replaced)


def _index_in(items: list[Any], label: str, key: str) -> int:
    """By number, or by the item's name or kind. The number after the last appends."""
    labels = [
        str(item.get("name", item.get("kind"))) if isinstance(item, dict) else str(item) for item in items
    ]
    if label in labels and not label.isdecimal():
        return labels.index(label)
    if label.isdecimal() and int(label) <= len(items):
        if int(label) == len(items):
            items.append(None)
        return int(label)
    known = [*labels, *map(str, range(len(items) + 1))]
    raise UserError(f"Cannot set {key}: the list has no item '{label}'. {suggest(label, known)}")
