"""The units that magnitude pruning ranks and removes: single weights, N of every M, or blocks."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import Tensor

from parelm.core.config import Fraction
from parelm.core.errors import UserError
from parelm.models.weights import Weight


class SparsityPattern:
    """Single weights. Scores come from magnitudes in which a weight that is already pruned has −1."""

    def check(self, weight: Weight) -> None:
        pass

    def scores(self, weight: Weight, magnitudes: Tensor) -> Tensor:
        return magnitudes

    def mask(self, weight: Weight, units: Tensor) -> Tensor:
        """From a mask of the units to one of the parameter."""
        return units


def _require_tiles(weight: Weight, rows: int, columns: int) -> None:
    outputs, inputs = weight.matrix.shape
    if outputs % rows or inputs % columns:
        raise UserError(
            f"{weight.name} has {outputs} outputs and {inputs} inputs, which tiles of {rows} by {columns} do not "
            "fit. Choose another pattern, or list it under exclude."
        )


@dataclass(frozen=True)
class KeepInGroups(SparsityPattern):
    """The largest `keep` of every `group` neighboring inputs are safe, and the rest go gradually."""

    keep: int
    group: int

    @property
    def sparsity(self) -> float:
        return 1 - self.keep / self.group

    def check(self, weight: Weight) -> None:
        _require_tiles(weight, 1, self.group)

    def scores(self, weight: Weight, magnitudes: Tensor) -> Tensor:
        groups = weight.oriented(magnitudes).reshape(-1, self.group)
        return groups.scatter(1, groups.argsort(dim=1, stable=True)[:, -self.keep :], torch.inf)

    def mask(self, weight: Weight, units: Tensor) -> Tensor:
        return weight.shaped(units.view(weight.matrix.shape)).contiguous()


@dataclass(frozen=True)
class Blocks(SparsityPattern):
    rows: int
    columns: int

    def check(self, weight: Weight) -> None:
        _require_tiles(weight, self.rows, self.columns)

    def scores(self, weight: Weight, magnitudes: Tensor) -> Tensor:
        tiles = weight.oriented(magnitudes).reshape(
            len(weight.matrix) // self.rows, self.rows, -1, self.columns
        )
        return torch.where(tiles.amax((1, 3)) < 0, -1.0, tiles.clamp_min(0).mean((1, 3)))

    def mask(self, weight: Weight, units: Tensor) -> Tensor:
        return weight.shaped(
            units.repeat_interleave(self.rows, 0).repeat_interleave(self.columns, 1)
        ).contiguous()


def read_pattern(text: Any) -> SparsityPattern:
    if text is None:
        return SparsityPattern()
    match = re.fullmatch(r"([1-9]\d*)([:x])([1-9]\d*)", str(text))
    if match and match[2] == "x":
        return Blocks(int(match[1]), int(match[3]))
    if match and int(match[1]) < int(match[3]):
        return KeepInGroups(int(match[1]), int(match[3]))
    raise ValueError(f"{text!r} is no pattern. Write 2:4 to keep two of every four inputs, or 4x8 for blocks")


def with_patterns_sparsity(values: Any) -> Any:
    """A method's plain values, with the sparsity that an N:M pattern among them implies."""
    if not (
        isinstance(values, Mapping)
        and isinstance(pattern := read_pattern(values.get("pattern")), KeepInGroups)
    ):
        return values
    given = values.get("sparsity", pattern.sparsity)
    if (
        values.get("per_tensor")
        or abs(TypeAdapter(Fraction).validate_python(given) - pattern.sparsity) > 1e-9
    ):
        raise ValueError(f"the pattern {values['pattern']} fixes the sparsity, so leave that out")
    return {**values, "sparsity": pattern.sparsity}
