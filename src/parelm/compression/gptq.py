"""GPTQ (Frantar et al., 2023): calibrated rounding onto GGUF's grids, with each error made up for."""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from parelm.compression.base import METHODS, MethodSetting
from parelm.compression.calibration import CalibratedConfig
from parelm.compression.compensation import compensate, inverse_factor
from parelm.compression.gguf_targets import GgufTargetsConfig
from parelm.compression.grid import HoldGrid
from parelm.layers.block_grid import BlockFormat, reciprocal
from parelm.models.record import record_of

_ROWS_AT_ONCE = 8192  # Rows are independent, and a table has very many.


@METHODS.register
class GptqConfig(GgufTargetsConfig, CalibratedConfig):
    kind: str = "gptq"
    damping: NonNegativeFloat = 0.02
    # A tied table is also looked up by row, where making up for errors only adds to them.
    embedding_damping: NonNegativeFloat = 0.2

    @torch.no_grad()
    def build(self, model: nn.Module, setting: MethodSetting) -> HoldGrid:
        """Rounds at once. Any steps of the stage then train on the grids that were found."""
        formats, masks, scales = self.formats(model), record_of(model).masks, {}
        for weight, moments in self.statistics(model, self.chosen_weights(model), setting):
            number_format, mask = formats[weight.name], masks.get(weight.name)
            damping = self.embedding_damping if weight.is_table else self.damping
            kept = None if mask is None else weight.oriented(mask).reshape(weight.matrix.shape)
            values, scales[weight.name] = round_with_compensation(
                weight.matrix, moments, number_format, damping, kept, weight.name
            )
            weight.parameter.copy_(weight.shaped(values))
        return HoldGrid(model, dict(formats), scales)


def round_with_compensation(
    matrix: Tensor,
    moments: Tensor,
    number_format: BlockFormat,
    damping: float,
    kept: Tensor | None = None,
    name: str = "a matrix",
) -> tuple[Tensor, Tensor]:
    """The rounded values and their scales. Where `kept` is False the value stays 0."""
    energy = moments.diagonal()
    scales = number_format.search_scales(matrix, energy / energy.mean().clamp_min(1e-30) + max(damping, 1e-3))
    # The busiest inputs go first, while there are many left to make up for them.
    order = energy.argsort(descending=True, stable=True)
    factor = inverse_factor(moments[order][:, order], damping, name).to(matrix.device)
    parts = [
        _round_rows(
            matrix[rows], scales[rows], None if kept is None else kept[rows], number_format, factor, order
        )
        for rows in (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(matrix), _ROWS_AT_ONCE))
    ]
    return torch.cat(parts), scales


def _round_rows(
    matrix: Tensor,
    scales: Tensor,
    kept: Tensor | None,
    number_format: BlockFormat,
    factor: Tensor,
    order: Tensor,
) -> Tensor:
    step, offset = number_format.grid(scales)
    steps, inverses = step.T.contiguous(), reciprocal(step).T.contiguous()
    offsets = torch.zeros_like(steps) if offset is None else offset.T.contiguous()
    groups, columns = (order // number_format.group).tolist(), matrix.T[order].contiguous()
    keeps = None if kept is None else kept.T[order]
    rounded = torch.empty_like(columns)

    def settle(index: int, columns: Tensor) -> Tensor:
        group = groups[index]
        levels = number_format.level(
            number_format.nearest((columns[index] - offsets[group]) * inverses[group])
        )
        rounded[index] = (levels if keeps is None else levels * keeps[index]) * steps[group] + offsets[group]
        return rounded[index]

    compensate(columns, factor, settle)
    return rounded[order.argsort()].T
