"""GPTQ (Frantar et al., 2023): calibrated rounding onto GGUF's grids, with each error made up for."""

import logging
from collections import Counter

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from parelm.compression.base import METHODS, MethodSetting
from parelm.compression.calibration.base import CalibratedConfig
from parelm.compression.calibration.error_feedback import feed_errors_forward, inverse_factor
from parelm.compression.quantization.allocation import Option, allocate
from parelm.compression.quantization.fake_quantize import FakeQuantize
from parelm.compression.quantization.sensitivity import estimate_sensitivities
from parelm.compression.quantization.targets import GgufTargetsConfig
from parelm.core.config import ByteSize
from parelm.core.errors import UserError
from parelm.core.patterns import settings_by_name
from parelm.core.units import format_bytes
from parelm.formats.blocks import BlockFormat, reciprocal
from parelm.formats.gguf import GGUF_FORMATS, FormatName
from parelm.models.base import LanguageModel
from parelm.models.record import record_of
from parelm.models.weights import Weight, weights_of

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 8192  # Rows are independent, and a table has very many.
_SENSITIVITY_SHARE = 0.25  # Of the tokens.
_EMBEDDING_DAMPING = 0.2
_FIXED_FORMAT_KEYS = ("bits", "format", "embedding_bits", "embedding_format")


@METHODS.register
class GptqConfig(GgufTargetsConfig, CalibratedConfig):
    kind: str = "gptq"
    # The bytes that its tensors may take together. Each then gets one of `choices`, by measured damage.
    size: ByteSize | None = None
    choices: list[FormatName] = Field(default_factory=lambda: list(GGUF_FORMATS), min_length=1)
    # Whether layers that read one input share a format, so that a runtime can fuse them.
    together: bool = False
    refit: bool = True
    damping: NonNegativeFloat = 0.05
    # A tied table is also looked up by row, where making up for errors only adds to them.
    embedding_damping: NonNegativeFloat | None = None

    def candidates(self, model: nn.Module) -> dict[str, dict[BlockFormat, int]]:
        """The formats that each tensor can take, with their bytes. A tensor that none fits stays a float."""
        weights, masks = self.chosen_weights(model), record_of(model).masks
        fixed = settings_by_name([weight.name for weight in weights], self.per_tensor, "gptq.per_tensor")

        def costs(weight: Weight) -> dict[BlockFormat, int]:
            names = [fixed[weight.name]] if weight.name in fixed else self.choices
            rows, columns = weight.matrix.shape
            return {
                each: each.byte_cost(rows, columns)
                for each in map(GGUF_FORMATS.__getitem__, names)
                if weight.name in fixed
                or (columns % each.block == 0 and (each.keeps_zeros or weight.name not in masks))
            }

        return {weight.name: found for weight in weights if (found := costs(weight))}

    def formats(self, model: nn.Module) -> dict[str, BlockFormat]:
        """With a `size`, the smallest that each tensor could get."""
        if self.size is None:
            return super().formats(model)
        if any(getattr(self, key) != GptqConfig.model_fields[key].default for key in _FIXED_FORMAT_KEYS):
            raise UserError("gptq.size chooses the formats. Drop bits and format, and fix any by per_tensor.")
        candidates = self.candidates(model)
        if not candidates:
            raise UserError("None of gptq.choices fits the width of any matrix. Use widths that 32 divides.")
        if (least := sum(min(costs.values()) for costs in candidates.values())) > self.size:
            raise UserError(
                f"gptq.size is {self.size:,} bytes, and these tensors take at least {least:,}. "
                "Raise it, or cut the model first with `structured`."
            )
        return self.checked(
            model, {name: min(costs, key=costs.__getitem__) for name, costs in candidates.items()}
        )

    @torch.no_grad()
    def build(self, model: nn.Module, setting: MethodSetting) -> FakeQuantize:
        """Rounds at once. Any steps of the stage then train on the grids that were found."""
        formats, dampings = self.formats(model), dict[str, float]()
        weights = [weight for name, weight in weights_of(model).items() if name in formats]
        if self.size is not None:
            formats, dampings = self._measured(model, weights, setting, self.size)
        masks, scales = record_of(model).masks, {}
        rounding = self.statistics(model, weights, setting, self.refit)
        for done, (weight, hessian) in enumerate(rounding, start=1):
            damping, mask = self.damping, masks.get(weight.name)
            if weight.is_embedding:
                measured = dampings.get(weight.name, _EMBEDDING_DAMPING)
                damping = measured if self.embedding_damping is None else self.embedding_damping
            kept = None if mask is None else weight.as_matrix(mask)
            matrix = weight.matrix if kept is None else weight.matrix * kept
            values, scales[weight.name] = quantize_with_error_feedback(
                matrix, hessian, formats[weight.name], damping, kept, weight.name
            )
            weight.parameter.copy_(weight.shaped(values))
            if done % 50 == 0:
                log.info("Rounded %d of %d matrices", done, len(weights))
        return FakeQuantize(model, dict(formats), scales)

    def _measured(
        self, model: nn.Module, weights: list[Weight], setting: MethodSetting, size: int
    ) -> tuple[dict[str, BlockFormat], dict[str, float]]:
        """Each tensor's format, and its damping if it is a tied table."""
        batches = self.batches(model, setting, _SENSITIVITY_SHARE)
        assert isinstance(model, LanguageModel)
        log.info("Measuring what each of %d matrices can spare", len(weights))
        sensitivities, candidates = estimate_sensitivities(model, weights, batches), self.candidates(model)
        options: dict[str, dict[BlockFormat, Option]] = {}
        leaders = {}
        for name, costs in candidates.items():
            first = sensitivities[name].first_reader if self.together else None
            leader = leaders[name] = first if first and candidates[first].keys() == costs.keys() else name
            group = options.setdefault(leader, dict.fromkeys(costs, Option(0, 0.0)))
            for each, cost in sensitivities[name].costs(costs, self.damping).items():
                group[each] = Option(group[each].bytes + costs[each], group[each].cost + cost)
        chosen, spent = allocate(options, size), Counter[str]()
        formats = {name: chosen[leader] for name, leader in leaders.items()}
        for name, each in formats.items():
            spent[each.name] += candidates[name][each]
        log.info(
            "Formats: %s", ", ".join(f"{name} {format_bytes(amount)}" for name, amount in spent.most_common())
        )
        return formats, {name: self.damping + each.lookup_damping for name, each in sensitivities.items()}


def quantize_with_error_feedback(
    matrix: Tensor,
    hessian: Tensor,
    number_format: BlockFormat,
    damping: float,
    kept: Tensor | None = None,
    name: str = "a matrix",
) -> tuple[Tensor, Tensor]:
    """The rounded values and their scales. Where `kept` is False the value stays 0."""
    # The busiest inputs go first, while there are many left to make up for them.
    order = hessian.diagonal().argsort(descending=True, stable=True)
    factor = inverse_factor(hessian[order][:, order], damping, name).to(matrix.device)
    costs = factor.diagonal()[order.argsort()] ** -2  # Of each input's error, once it has been made up for.
    scales = number_format.search_scales(matrix, costs / costs.mean() + 1e-3)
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

    feed_errors_forward(columns, factor, settle)
    return rounded[order.argsort()].T
