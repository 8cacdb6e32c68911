"""One-shot pruning that weighs each weight by its inputs: SparseGPT (Frantar and Alistarh) or Wanda (Sun et al.)."""

from typing import Any, Literal, Self

import torch
from pydantic import NonNegativeFloat, model_validator
from torch import Tensor, nn

from parelm.compression.base import METHODS, MethodSetting
from parelm.compression.calibration.base import CalibratedConfig
from parelm.compression.calibration.error_feedback import SPAN, feed_errors_forward, inverse_factor
from parelm.compression.pruning.masks import drop_lowest, pruned_count
from parelm.compression.pruning.patterns import KeepInGroups, read_pattern, with_patterns_sparsity
from parelm.compression.targets import PruningConfig
from parelm.core.config import ProperFraction
from parelm.layers.products import approximate_products
from parelm.models.record import record_of


@METHODS.register
class CalibratedPruningConfig(PruningConfig, CalibratedConfig):
    kind: str = "calibrated_pruning"
    """One-shot unstructured pruning with calibration data, a block at a time."""
    sparsity: ProperFraction
    """The share of weights to zero, unless `pattern` gives it."""
    algorithm: Literal["sparsegpt", "wanda"] = "sparsegpt"
    """SparseGPT (Frantar and Alistarh, 2023) also updates the weights that remain. Wanda (Sun et al., 2024) only
    ranks them."""
    pattern: str | None = None
    """N:M sparsity, such as `2:4`."""
    damping: NonNegativeFloat = 0.02
    """It is added to the Hessian's diagonal, relative to its size."""

    @model_validator(mode="before")
    @classmethod
    def _take_sparsity_from_pattern(cls, values: Any) -> Any:
        return with_patterns_sparsity(values)

    @model_validator(mode="after")
    def _check_pattern(self) -> Self:
        if self.pattern is not None and (self.groups is None or SPAN % self.groups.group):
            raise ValueError(
                "calibrated pruning takes only patterns N:M, where M is a power of two up to 128"
            )
        return self

    @property
    def groups(self) -> KeepInGroups | None:
        pattern = read_pattern(self.pattern)
        return pattern if isinstance(pattern, KeepInGroups) else None

    def rehearse(self, model: nn.Module) -> None:
        for weight in self.chosen_weights(model):
            read_pattern(self.pattern).check(weight)
        super().rehearse(model)

    @torch.no_grad()
    @approximate_products()
    def apply(self, model: nn.Module, setting: MethodSetting) -> None:
        """The masks are then held like any others."""
        masks = record_of(model).masks
        prune = self._sparsegpt if self.algorithm == "sparsegpt" else self._wanda
        for weight, hessians, *_ in self.statistics(model, self.chosen_weights(model), setting):
            mask = torch.ones_like(weight.parameter, dtype=torch.bool)
            mask &= masks.get(weight.name, mask).to(mask.device)
            layers = zip(weight.as_stack(weight.parameter.data), weight.as_stack(mask), hessians, strict=True)
            for matrix, alive, hessian in layers:
                values, kept = prune(matrix, alive, hessian, weight.name)
                matrix.copy_(values * kept)
                alive.copy_(kept)
            masks[weight.name] = mask

    def _wanda(self, matrix: Tensor, alive: Tensor, hessian: Tensor, name: str) -> tuple[Tensor, Tensor]:
        """|weight| · ‖input‖, ranked within each output."""
        scores = torch.where(alive, matrix.abs() * hessian.diagonal().sqrt(), -1.0)
        width = matrix.shape[1] if self.groups is None else self.groups.group
        return matrix, _drop_in_runs(scores, width, self.sparsity) & alive

    def _sparsegpt(self, matrix: Tensor, alive: Tensor, hessian: Tensor, name: str) -> tuple[Tensor, Tensor]:
        """Each run of inputs is ranked when its turn comes, after error feedback from the earlier ones."""
        factor = inverse_factor(hessian, self.damping, name).to(matrix.device)
        columns, kept = matrix.T.clone(memory_format=torch.contiguous_format), alive.T.clone()
        run = SPAN if self.groups is None else self.groups.group

        def settle(index: int, columns: Tensor) -> Tensor:
            if index % run == 0:
                here = slice(index, index + run)
                scores = torch.where(
                    kept[here], (columns[here] / factor.diagonal()[here, None]).square(), -1.0
                )
                if self.groups is not None:
                    kept[here] &= _drop_in_runs(scores.T, run, self.sparsity).T
                else:
                    due = [pruned_count(self.sparsity, kept[:stop].numel()) for stop in (index, index + run)]
                    kept[here] &= drop_lowest(scores, due[1] - due[0])
            return columns[index] * kept[index]

        feed_errors_forward(columns, factor, settle)
        return columns.T, kept.T


def _drop_in_runs(scores: Tensor, width: int, sparsity: float) -> Tensor:
    """A mask without the lowest share of every `width` neighbors in a row."""
    ranks = scores.reshape(-1, width).argsort(dim=1, stable=True).argsort(dim=1)
    return (ranks >= pruned_count(sparsity, width)).view(scores.shape)
