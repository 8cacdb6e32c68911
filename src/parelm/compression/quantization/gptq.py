"""GPTQ (Frantar et al., 2023): calibrated quantization to GGUF's formats, with error feedback."""

import functools
import logging
import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt
from torch import Tensor, nn

from parelm.compression.base import METHODS, Method, MethodSetting
from parelm.compression.calibration.base import CalibratedConfig
from parelm.compression.calibration.block_checkpoints import BlockCheckpoints
from parelm.compression.calibration.error_feedback import typical_energy
from parelm.compression.calibration.hessians import Statistics
from parelm.compression.calibration.written_text import as_batches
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

_MOST_SENSITIVITY_TOKENS = 8192
# A run stores its choices, and resumes only with the same. So this list stays as it is when formats are added.
_USUAL_CHOICES = ("q8_0", "q4_0", "q5_0", "q4_1", "q5_1", "iq4_nl", "q3_k", "q6_k", "q4_k", "q5_k")
_EMBEDDING_DAMPING = 0.2
# A Hessian's sampling noise is damped in proportion to each input's own energy, and to the typical energy.
_NOISE_SHARES = 0.5, 1.0
_FIXED_FORMAT_KEYS = ("bits", "format", "embedding_bits", "embedding_format")


class _Measured(NamedTuple):
    """By the tensor's name."""

    formats: dict[str, str]
    dampings: dict[str, float]  # Of embeddings.
    outliers: dict[str, Tensor]


def sensitivity_tokens(tokens: int) -> int:
    return min(math.ceil(tokens / 4), _MOST_SENSITIVITY_TOKENS)


@METHODS.register
class GptqConfig(GgufTargetsConfig, CalibratedConfig):
    kind: str = "gptq"
    # The bytes that its tensors may take together. Each then gets one of `choices`, by its sensitivity.
    size: ByteSize | None = None
    choices: list[FormatName] = Field(default_factory=lambda: list(_USUAL_CHOICES), min_length=1)
    # Whether layers that read one input share a format, so that a runtime can fuse them.
    together: bool = False
    # Of text that a causal model writes itself, beside `tokens`. It keeps the model faithful on other text.
    written_tokens: NonNegativeInt = 0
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
        formats, dampings, outliers = self.formats(model), dict[str, float](), dict[str, Tensor]()
        weights = [weight for name, weight in weights_of(model).items() if name in formats]
        checkpoints = None if setting.checkpoints is None else BlockCheckpoints(setting.checkpoints, model)
        _center_head(model, weights)
        written = self._written(model, setting, checkpoints)
        if self.size is not None:
            choose = functools.partial(self._measured, model, weights, setting, written, self.size)
            names, dampings, outliers = choose() if checkpoints is None else _saved(choose, checkpoints)
            formats = {name: GGUF_FORMATS[names[name]] for name in formats}
        masks, scales = record_of(model).masks, {}
        for statistics in self.statistics(model, weights, setting, self.refit, checkpoints, written):
            weight, damping = statistics.weight, self.damping
            if weight.is_embedding:
                measured = dampings.get(weight.name, _EMBEDDING_DAMPING)
                damping = measured if self.embedding_damping is None else self.embedding_damping
            quantized = _quantize(
                statistics, formats[weight.name], damping, masks.get(weight.name), outliers.get(weight.name)
            )
            if checkpoints is None:
                weight.parameter.copy_(weight.shaped(quantized.values()))
                scales[weight.name] = quantized.scales
            else:
                checkpoints.put(weight, quantized)
            del statistics, quantized  # Before the next Hessian is gathered.
        # With checkpoints no step follows, so no master weights are needed.
        return FakeQuantize(model, dict(formats), scales) if checkpoints is None else Method()

    def rehearse(self, model: nn.Module) -> None:
        super().rehearse(model)
        if self.written_tokens and getattr(model, "task", None) != "causal":
            raise UserError("Only a causal model can write text to calibrate on. Drop gptq.written_tokens.")

    def _written(
        self, model: nn.Module, setting: MethodSetting, checkpoints: BlockCheckpoints | None
    ) -> list[Batch]:
        if not self.written_tokens:
            return []
        if not isinstance(model, LanguageModel) or (written_rows := setting.written_rows) is None:
            raise UserError("gptq.written_tokens needs the model's tokenizer, so it works only in a recipe.")

        def write() -> list[list[int]]:
            return written_rows(self.written_tokens).tolist()

        rows = write() if checkpoints is None else checkpoints.once("written", write)
        return as_batches(torch.tensor(rows, device=model.device))

    def _measured(
        self, model: nn.Module, weights: list[Weight], setting: MethodSetting, written: list[Batch], size: int
    ) -> _Measured:
        share = sensitivity_tokens(total := self.tokens + self.written_tokens) / total
        rows = [row for batch in written for row in batch.rows()]
        batches = [*self.batches(model, setting, share), *rows[: round(share * len(rows))]]
        assert isinstance(model, LanguageModel)
        log.info("Estimating the sensitivity of %d matrices", len(weights))
        candidates, losses, first_readers, dampings, outliers = self.candidates(model), {}, {}, {}, {}
        for sensitivity in estimate_sensitivities(model, weights, batches):
            name = sensitivity.weight.name
            losses[name], first_readers[name] = (
                sensitivity.costs(candidates[name], self.damping),
                sensitivity.first_reader,
            )
            if sensitivity.weight.is_embedding:
                dampings[name] = self.damping + sensitivity.lookup_damping
            if (directions := sensitivity.outlier_directions()) is not None:
                outliers[name] = directions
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
        return _Measured({name: chosen[leader].name for name, leader in leaders.items()}, dampings, outliers)


def _saved(measure: Callable[[], _Measured], checkpoints: BlockCheckpoints) -> _Measured:
    def choices() -> tuple[dict[str, str], dict[str, float]]:
        measured = measure()
        checkpoints.put_outliers(measured.outliers)
        return measured.formats, measured.dampings

    formats, dampings = checkpoints.once("choices", choices)
    return _Measured(formats, dampings, checkpoints.outliers())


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
        read, mean = parameter.read, mean.cpu()
        parameter.read_from(lambda rows: read(rows) - mean)
    elif parameter is not None:
        parameter.sub_(mean)


def _quantize(
    statistics: Statistics,
    number_format: BlockFormat,
    damping: float,
    mask: Tensor | None,
    outliers: Tensor | None,
) -> Quantized:
    """With a row for each of `Weight.matrix`."""
    (weight, hessians, counts, output_hessian), layers = statistics, []
    matrices = list(weight.parameter.detach()) if weight.is_experts else [weight.matrix]
    for index, (matrix, hessian, tokens) in enumerate(zip(matrices, hessians, counts, strict=True)):
        kept = None if mask is None else weight.as_stack(mask)[index]
        # A Hessian's sampling noise is of this size, and error feedback would fit it at the cost of other text.
        noise = (weight.inputs / tokens) ** 0.5
        on_diagonal, on_all = (0.0, 1.0) if weight.is_embedding else _NOISE_SHARES
        ridge = (damping + on_all * noise) * (typical := typical_energy(hessian))
        hessian.diagonal().mul_(1 + on_diagonal * noise)
        if outliers is not None:
            hessian.addmm_(outliers.T.to(hessian), outliers.to(hessian), alpha=typical)
        rounding = Rounding(hessian, number_format, ridge / typical_energy(hessian), weight.name)
        if output_hessian is None:
            layers.append(rounding.quantize(matrix, kept))
        else:
            layers.append(
                rounding.quantize_both_ways(matrix, output_hessian, (len(matrix) / tokens) ** 0.5, kept)
            )
    if not weight.is_experts:
        return layers[0]
    codes, scales = (
        torch.stack([layer.codes for layer in layers]),
        torch.stack([layer.scales for layer in layers]),
    )
    return Quantized(number_format, codes.flatten(1, 2), scales.flatten(1, 2))
