"""GPTQ (Frantar et al., 2023): calibrated quantization to GGUF's formats, with error feedback."""

import functools
import logging
from collections import Counter

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from parelm.compression.base import METHODS, Method, MethodSetting
from parelm.compression.calibration.base import CalibratedConfig
from parelm.compression.calibration.block_checkpoints import BlockCheckpoints
from parelm.compression.calibration.hessians import Statistics
from parelm.compression.quantization.allocation import Option, allocate
from parelm.compression.quantization.fake_quantize import FakeQuantize
from parelm.compression.quantization.rounding import Rounding
from parelm.compression.quantization.sensitivity import estimate_sensitivities
from parelm.compression.quantization.targets import GgufTargetsConfig, block_limit
from parelm.core.config import ByteSize
from parelm.core.errors import UserError
from parelm.core.lazy_tensor import LazyTensor, row_chunks
from parelm.core.patterns import settings_by_name
from parelm.core.units import format_bytes
from parelm.data.batch import Batch
from parelm.formats.base import Quantized
from parelm.formats.blocks import BlockFormat
from parelm.formats.gguf import GGUF_FORMATS, FormatName
from parelm.models.base import LanguageModel
from parelm.models.hf import HuggingFaceModel
from parelm.models.record import record_of
from parelm.models.weights import Weight, head_parameter, weights_of

log = logging.getLogger(__name__)

_SENSITIVITY_SHARE, _MOST_SENSITIVITY_TOKENS = 0.25, 8192
# A run stores its choices, and resumes only with the same. So this list stays as it is when formats are added.
_USUAL_CHOICES = ("q8_0", "q4_0", "q5_0", "q4_1", "q5_1", "iq4_nl", "q3_k", "q6_k", "q4_k", "q5_k")
_EMBEDDING_DAMPING = 0.2
_FIXED_FORMAT_KEYS = ("bits", "format", "embedding_bits", "embedding_format")


@METHODS.register
class GptqConfig(GgufTargetsConfig, CalibratedConfig):
    kind: str = "gptq"
    # The bytes that its tensors may take together. Each then gets one of `choices`, by its sensitivity.
    size: ByteSize | None = None
    choices: list[FormatName] = Field(default_factory=lambda: list(_USUAL_CHOICES), min_length=1)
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
    def build(self, model: nn.Module, setting: MethodSetting) -> Method:
        """Quantizes at once. Any steps of the stage then train under fake quantization, with these scales."""
        formats, dampings = self.formats(model), dict[str, float]()
        weights = [weight for name, weight in weights_of(model).items() if name in formats]
        checkpoints = None if setting.checkpoints is None else BlockCheckpoints(setting.checkpoints, model)
        _center_head(model, weights)
        if self.size is not None:
            batches = self.batches(
                model, setting, min(_SENSITIVITY_SHARE, _MOST_SENSITIVITY_TOKENS / self.tokens)
            )
            choose = functools.partial(self._measured, model, weights, batches, self.size)
            names, dampings = choose() if checkpoints is None else checkpoints.choices(choose)
            formats = {name: GGUF_FORMATS[names[name]] for name in formats}
        masks, scales = record_of(model).masks, {}
        for statistics in self.statistics(model, weights, setting, self.refit, checkpoints):
            weight, damping = statistics.weight, self.damping
            if weight.is_embedding:
                measured = dampings.get(weight.name, _EMBEDDING_DAMPING)
                damping = measured if self.embedding_damping is None else self.embedding_damping
            quantized = _quantize(statistics, formats[weight.name], damping, masks.get(weight.name))
            if checkpoints is None:
                weight.parameter.copy_(weight.shaped(quantized.values()))
                scales[weight.name] = quantized.scales
            else:
                checkpoints.put(weight, quantized)
            del statistics, quantized  # Before the next Hessian is gathered.
        # With checkpoints no step follows, so no master weights are needed.
        return FakeQuantize(model, dict(formats), scales) if checkpoints is None else Method()

    def _measured(
        self, model: nn.Module, weights: list[Weight], batches: list[Batch], size: int
    ) -> tuple[dict[str, str], dict[str, float]]:
        """The name of each tensor's format, and the damping of embeddings."""
        assert isinstance(model, LanguageModel)
        log.info("Estimating the sensitivity of %d matrices", len(weights))
        candidates, losses, first_readers, dampings = self.candidates(model), {}, {}, {}
        for sensitivity in estimate_sensitivities(model, weights, batches):
            name = sensitivity.weight.name
            losses[name], first_readers[name] = (
                sensitivity.costs(candidates[name], self.damping),
                sensitivity.first_reader,
            )
            if sensitivity.weight.is_embedding:
                dampings[name] = self.damping + sensitivity.lookup_damping
        options: dict[str, dict[BlockFormat, Option]] = {}
        leaders = {}
        for name, costs in candidates.items():
            first = first_readers[name] if self.together else None
            leader = leaders[name] = first if first and candidates[first].keys() == costs.keys() else name
            group = options.setdefault(leader, dict.fromkeys(costs, Option(0, 0.0)))
            for choice, loss in losses[name].items():
                group[choice] = Option(group[choice].bytes + costs[choice], group[choice].cost + loss)
        chosen, spent = allocate(options, size), Counter[str]()
        for name, leader in leaders.items():
            spent[chosen[leader].name] += candidates[name][chosen[leader]]
        log.info(
            "Formats: %s", ", ".join(f"{name} {format_bytes(amount)}" for name, amount in spent.most_common())
        )
        return {name: chosen[leader].name for name, leader in leaders.items()}, dampings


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
    if uses > 1 or not any(weight.parameter is parameter and weight.name not in masks for weight in weights):
        return
    mean = torch.stack([chunk.sum(0) for _, chunk in row_chunks(head.weight)]).sum(0) / len(head.weight)
    if isinstance(parameter, LazyTensor):
        read = parameter.read
        parameter.read_from(lambda rows: read(rows) - mean)
    elif parameter is not None:
        parameter.sub_(mean)


def _quantize(
    statistics: Statistics, number_format: BlockFormat, damping: float, mask: Tensor | None
) -> Quantized:
    """With a row for each of `Weight.matrix`."""
    (weight, hessians, counts), layers = statistics, []
    matrices = list(weight.parameter.detach()) if weight.is_experts else [weight.matrix]
    for index, (matrix, hessian, tokens) in enumerate(zip(matrices, hessians, counts, strict=True)):
        kept = None if mask is None else weight.as_stack(mask)[index]
        # A Hessian's sampling noise is of this size, and error feedback would fit it at the cost of other text.
        noise = (weight.inputs / tokens) ** 0.5
        layers.append(Rounding(hessian, number_format, damping + noise, weight.name).quantize(matrix, kept))
    if not weight.is_experts:
        return layers[0]
    codes, scales = (
        torch.stack([layer.codes for layer in layers]),
        torch.stack([layer.scales for layer in layers]),
    )
    return Quantized(number_format, codes.flatten(1, 2), scales.flatten(1, 2))
