"""GPTQ (Frantar et al., 2023): calibrated quantization to GGUF's formats, with error feedback."""

import logging
from collections import Counter
from collections.abc import Sequence

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from parelm.compression.base import METHODS, MethodSetting
from parelm.compression.calibration.base import CalibratedConfig
from parelm.compression.calibration.error_feedback import feed_errors_forward, inverse_factor
from parelm.compression.quantization.allocation import Option, allocate
from parelm.compression.quantization.fake_quantize import FakeQuantize
from parelm.compression.quantization.sensitivity import estimate_sensitivities
from parelm.compression.quantization.targets import GgufTargetsConfig, block_limit
from parelm.core.config import ByteSize
from parelm.core.errors import UserError
from parelm.core.patterns import settings_by_name
from parelm.core.units import format_bytes
from parelm.formats.blocks import BlockFormat, reciprocal
from parelm.formats.gguf import GGUF_FORMATS, FormatName
from parelm.models.base import LanguageModel
from parelm.models.hf import HuggingFaceModel
from parelm.models.record import record_of
from parelm.models.weights import Weight, head_parameter, weights_of

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 8192  # Rows are independent, and an embedding matrix has very many.
_SENSITIVITY_SHARE = 0.25  # Of the tokens.
_EMBEDDING_DAMPING = 0.2
_FIXED_FORMAT_KEYS = ("bits", "format", "embedding_bits", "embedding_format")


@METHODS.register
class GptqConfig(GgufTargetsConfig, CalibratedConfig):
    kind: str = "gptq"
    # The bytes that its tensors may take together. Each then gets one of `choices`, by its sensitivity.
    size: ByteSize | None = None
    choices: list[FormatName] = Field(default_factory=lambda: list(GGUF_FORMATS), min_length=1)
    # Whether layers that read one input share a format, so that a runtime can fuse them.
    together: bool = False
    refit: bool = True
    damping: NonNegativeFloat = 0.05
    # A tied embedding is also looked up by row, where error feedback only adds to the error.
    embedding_damping: NonNegativeFloat | None = None

    def candidates(self, model: nn.Module) -> dict[str, dict[BlockFormat, int]]:
        """The formats that each tensor can take, with their bytes. A tensor that none fits stays a float."""
        weights, masks = self.chosen_weights(model), record_of(model).masks
        fixed = settings_by_name([weight.name for weight in weights], self.per_tensor, "gptq.per_tensor")

        def costs(weight: Weight) -> dict[BlockFormat, int]:
            if weight.name in fixed:
                fitting = [GGUF_FORMATS[fixed[weight.name]]]
            else:
                width = block_limit(model, weight)
                fitting = [
                    choice
                    for choice in map(GGUF_FORMATS.__getitem__, self.choices)
                    if width % choice.block == 0 and (choice.keeps_zeros or weight.name not in masks)
                ]
            return {choice: choice.byte_cost(*weight.matrix.shape) for choice in fitting}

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
        """Quantizes at once. Any steps of the stage then train under fake quantization, with these scales."""
        formats, dampings = self.formats(model), dict[str, float]()
        weights = [weight for name, weight in weights_of(model).items() if name in formats]
        _center_head(model, weights)
        if self.size is not None:
            formats, dampings = self._measured(model, weights, setting, self.size)
        masks, scales = record_of(model).masks, {}
        statistics = self.statistics(model, weights, setting, self.refit)
        for done, (weight, hessians) in enumerate(statistics, start=1):
            damping = self.damping
            if weight.is_embedding:
                measured = dampings.get(weight.name, _EMBEDDING_DAMPING)
                damping = measured if self.embedding_damping is None else self.embedding_damping
            scales[weight.name] = _quantize(
                weight, hessians, formats[weight.name], damping, masks.get(weight.name)
            )
            if done % 50 == 0:
                log.info("Quantized %d of %d matrices", done, len(weights))
        return FakeQuantize(model, dict(formats), scales)

    def _measured(
        self, model: nn.Module, weights: list[Weight], setting: MethodSetting, size: int
    ) -> tuple[dict[str, BlockFormat], dict[str, float]]:
        """Each tensor's format, and its damping if it is a tied embedding."""
        batches = self.batches(model, setting, _SENSITIVITY_SHARE)
        assert isinstance(model, LanguageModel)
        log.info("Estimating the sensitivity of %d matrices", len(weights))
        sensitivities, candidates = estimate_sensitivities(model, weights, batches), self.candidates(model)
        options: dict[str, dict[BlockFormat, Option]] = {}
        leaders = {}
        for name, costs in candidates.items():
            first = sensitivities[name].first_reader if self.together else None
            leader = leaders[name] = first if first and candidates[first].keys() == costs.keys() else name
            group = options.setdefault(leader, dict.fromkeys(costs, Option(0, 0.0)))
            for choice, cost in sensitivities[name].costs(costs, self.damping).items():
                group[choice] = Option(group[choice].bytes + costs[choice], group[choice].cost + cost)
        chosen, spent = allocate(options, size), Counter[str]()
        formats = {name: chosen[leader] for name, leader in leaders.items()}
        for name, choice in formats.items():
            spent[choice.name] += candidates[name][choice]
        log.info(
            "Formats: %s", ", ".join(f"{name} {format_bytes(amount)}" for name, amount in spent.most_common())
        )
        return formats, {name: self.damping + found.lookup_damping for name, found in sensitivities.items()}


def _center_head(model: nn.Module, weights: list[Weight]) -> None:
    """A softmax ignores what all its rows share, and in some heads that is most of each value."""
    if (
        not isinstance(model, HuggingFaceModel)
        or model.logit_cap is not None
        or (head := model.linear_head()) is None
    ):
        return
    parameter, masks = head_parameter(model), record_of(model).masks
    uses = sum(other is parameter for _, other in model.named_parameters(remove_duplicate=False))
    for weight in weights:
        if weight.parameter is parameter and uses == 1 and weight.name not in masks:
            weight.parameter.sub_(head.weight.mean(0))


def _quantize(
    weight: Weight,
    hessians: Sequence[Tensor],
    number_format: BlockFormat,
    damping: float,
    mask: Tensor | None,
) -> Tensor:
    """In place. Returns the scales, with a row for each of `Weight.matrix`."""
    scales = []
    for index, (matrix, hessian) in enumerate(
        zip(weight.as_stack(weight.parameter.data), hessians, strict=True)
    ):
        kept = None if mask is None else weight.as_stack(mask)[index]
        values, found = quantize_with_error_feedback(
            matrix if kept is None else matrix * kept, hessian, number_format, damping, kept, weight.name
        )
        matrix.copy_(values)
        scales.append(found)
    return torch.stack(scales).flatten(1, 2) if weight.is_experts else scales[0]


def quantize_with_error_feedback(
    matrix: Tensor,
    hessian: Tensor,
    number_format: BlockFormat,
    damping: float,
    kept: Tensor | None = None,
    name: str = "a matrix",
) -> tuple[Tensor, Tensor]:
    """The quantized values and their scales. Where `kept` is False the value stays 0."""
    # Activation order: the columns with the largest Hessian diagonal go first, while many are left for their errors.
    order = hessian.diagonal().argsort(descending=True, stable=True)
    factor = inverse_factor(hessian[order][:, order], damping, name).to(matrix.device)
    costs = factor.diagonal()[order.argsort()] ** -2  # Of each input's error, after error feedback.
    scales = number_format.search_scales(matrix, costs / costs.mean() + 1e-3)
    parts = [
        _quantize_rows(
            matrix[rows], scales[rows], None if kept is None else kept[rows], number_format, factor, order
        )
        for rows in (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(matrix), _ROWS_AT_ONCE))
    ]
    return torch.cat(parts), scales


def _quantize_rows(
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
    quantized = torch.empty_like(columns)

    def settle(index: int, columns: Tensor) -> Tensor:
        group = groups[index]
        levels = number_format.level(
            number_format.nearest((columns[index] - offsets[group]) * inverses[group])
        )
        quantized[index] = (levels if keeps is None else levels * keeps[index]) * steps[group] + offsets[
            group
        ]
        return quantized[index]

    feed_errors_forward(columns, factor, settle)
    return quantized[order.argsort()].T
