"""GPTQ (Frantar et al., 2023): calibrated quantization to GGUF's formats, with error feedback."""

import functools
import logging
import math
from collections import Counter
from collections.abc import Callable
from typing import Annotated, ClassVar, NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from parelm.compression.base import METHODS, Method, MethodSetting, Needs
from parelm.compression.calibration.activation_cache import activation_bytes
from parelm.compression.calibration.base import CalibratedConfig, quantizing_bytes, widest_input
from parelm.compression.calibration.block_checkpoints import BlockCheckpoints
from parelm.compression.calibration.error_feedback import diagonal_blocks, typical_energy
from parelm.compression.calibration.generated_text import as_batches, generating_bytes
from parelm.compression.calibration.hessians import Statistics
from parelm.compression.quantization.allocation import Option, allocate, total_of
from parelm.compression.quantization.fake_quantize import FakeQuantize
from parelm.compression.quantization.rounding import error_feedback, quantize_both_ways, quantize_rows
from parelm.compression.quantization.sensitivity import estimate_sensitivities, estimating_bytes
from parelm.compression.quantization.targets import GgufTargetsConfig, block_limit
from parelm.core.config import ByteSize
from parelm.core.errors import UserError
from parelm.core.lazy_tensor import LazyTensor, in_memory, row_chunks
from parelm.core.patterns import settings_by_name
from parelm.core.units import format_bytes
from parelm.data.batch import Batch
from parelm.formats.base import Quantized
from parelm.formats.blocks import BlockFormat
from parelm.formats.gguf import GGUF_FORMATS, FormatName
from parelm.layers.products import approximate_products
from parelm.models.base import LanguageModel
from parelm.models.hf import HuggingFaceModel
from parelm.models.record import record_of
from parelm.models.weights import Weight, head_parameter, weights_of

log = logging.getLogger(__name__)

_MOST_SENSITIVITY_TOKENS = 2048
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
    streams_blocks: ClassVar[bool] = True
    kind: str = "gptq"
    """GPTQ (Frantar et al., 2023) to GGUF's types. Any training steps in its stage keep its scales."""
    size: ByteSize | None = None
    """The bytes that its matrices may take together, in place of `bits` and `format`. Each then gets one of
    `choices`, by its sensitivity."""
    divergence: PositiveFloat | None = None
    """With `size`, no more bytes are spent once the estimated KL divergence is down to so many nats a token."""
    choices: list[FormatName] = Field(default_factory=lambda: list(GGUF_FORMATS), min_length=1)
    """The types that `size` may use. By default, all. A matrix that fits none stays in floating point."""
    together: bool = False
    """Whether layers that read one input share a type, so that ONNX Runtime can fuse them."""
    groups: list[Annotated[list[str], Field(min_length=2)]] = Field(default_factory=list)
    """For a source GGUF file: the matrices that it joins in one tensor, which then share a type."""
    stored_rows: dict[str, PositiveInt] = Field(default_factory=dict)
    """For a source GGUF file: a matrix's number of rows there, where that differs from the model's."""
    written_tokens: NonNegativeInt = 0
    """Self-generated tokens, beside `tokens`. They keep the model faithful on other text."""
    refit: bool = True
    """Residual reconstruction and attention weighting, in a listed family."""
    damping: NonNegativeFloat = 0.05
    """It is added to the Hessian's diagonal, relative to its typical value. Fewer tokens add more."""
    embedding_damping: NonNegativeFloat | None = None
    """An embedding's is higher, since it is also looked up by row, where error feedback only adds error. By default
    it is estimated with `size`, and is otherwise 0.2."""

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
            rows = self.stored_rows.get(weight.name, weight.parameter.numel() // weight.inputs)
            return {choice: choice.byte_cost(rows, weight.inputs) for choice in fitting}

        found = {weight.name: costs(weight) for weight in weights}
        if unknown := set(self.stored_rows).union(*self.groups) - found.keys():
            raise UserError(
                f"gptq.groups or stored_rows names {min(unknown)}, which gptq does not quantize. Drop it."
            )
        for group in self.groups:
            shared = [choice for choice in found[group[0]] if all(choice in found[name] for name in group)]
            found |= {name: {choice: found[name][choice] for choice in shared} for name in group}
        return {name: costs for name, costs in found.items() if costs}

    def formats(self, model: nn.Module) -> dict[str, BlockFormat]:
        """With a `size`, the smallest that each tensor could get."""
        if self.size is None and self.divergence is not None:
            raise UserError("gptq.divergence chooses the formats within gptq.size. Give that too.")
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
                "Raise it, or prune the model first with `structured`."
            )
        return self.checked(
            model, {name: min(costs, key=costs.__getitem__) for name, costs in candidates.items()}
        )

    def needs(self, model: nn.Module, device: torch.device) -> Needs:
        assert isinstance(model, LanguageModel)
        if self.size is None:
            weights = weights_of(model)
            result = sum(
                form.byte_cost(*weights[name].matrix.shape) for name, form in self.formats(model).items()
            )
        else:
            result = min(self.size, sum(max(costs.values()) for costs in self.candidates(model).values()))
        activations = activation_bytes(self.tokens + self.written_tokens, model.width, widest_input(model))
        before = generating_bytes(model, self.written_tokens, device)
        if self.size is not None:
            tokens = sensitivity_tokens(self.tokens + self.written_tokens)
            before = max(before, estimating_bytes(model, self.chosen_weights(model), tokens, device))
        return Needs(quantizing_bytes(model), activations, result, before)

    @torch.no_grad()
    @approximate_products()
    def apply(self, model: nn.Module, setting: MethodSetting) -> None:
        formats, dampings, outliers = self.formats(model), dict[str, float](), dict[str, Tensor]()
        weights = [weight for name, weight in weights_of(model).items() if name in formats]
        checkpoints = None if setting.checkpoints is None else BlockCheckpoints(setting.checkpoints, model)
        _center_head(model, weights)
        generated = self._generated(model, setting, checkpoints)
        if self.size is not None:
            choose = functools.partial(self._measured, model, weights, setting, generated, self.size)
            names, dampings, outliers = choose() if checkpoints is None else _saved(choose, checkpoints)
            formats = {name: GGUF_FORMATS[names[name]] for name in formats}
        record = record_of(model)
        for statistics in self.statistics(model, weights, setting, self.refit, checkpoints, generated):
            weight, damping = statistics.weight, self.damping
            if weight.is_embedding:
                measured = dampings.get(weight.name, _EMBEDDING_DAMPING)
                damping = measured if self.embedding_damping is None else self.embedding_damping
            quantized = _quantize(
                statistics,
                formats[weight.name],
                damping,
                record.masks.get(weight.name),
                outliers.get(weight.name),
            )
            if checkpoints is None:
                weight.parameter.copy_(weight.shaped(quantized.values()))
                record.quantized[weight.name] = quantized
            else:
                checkpoints.put(weight, quantized)
            del statistics, quantized  # Before the next Hessian is gathered.

    def build(self, model: nn.Module, setting: MethodSetting) -> Method:
        """Any steps train under fake quantization, with the scales that `apply` found."""
        if not setting.clock.total:
            return Method()
        return FakeQuantize.holding(model, self.formats(model))

    def rehearse(self, model: nn.Module) -> None:
        super().rehearse(model)
        if self.written_tokens and getattr(model, "task", None) != "causal":
            raise UserError(
                "Only a causal model can generate text to calibrate on. Drop gptq.written_tokens."
            )

    def _generated(
        self, model: nn.Module, setting: MethodSetting, checkpoints: BlockCheckpoints | None
    ) -> list[Batch]:
        if not self.written_tokens:
            return []
        if not isinstance(model, LanguageModel) or (generate_rows := setting.generate_rows) is None:
            raise UserError("gptq.written_tokens needs the model's tokenizer, so it works only in a recipe.")

        def generate() -> list[list[int]]:
            return generate_rows(self.written_tokens).tolist()

        rows = generate() if checkpoints is None else checkpoints.once("written", generate)
        return as_batches(torch.tensor(rows, device=model.device))

    def _measured(
        self,
        model: nn.Module,
        weights: list[Weight],
        setting: MethodSetting,
        generated: list[Batch],
        size: int,
    ) -> _Measured:
        share = sensitivity_tokens(total := self.tokens + self.written_tokens) / total
        batches = self.batches(model, setting, share)
        if generated:
            rows = torch.cat([batch.inputs for batch in generated])
            batches += as_batches(rows[: max(1, round(share * len(rows)))])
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
        leaders, joined = {}, {name: group[0] for group in self.groups for name in group}
        for name, costs in candidates.items():
            first = joined.get(name, first_readers[name] if self.together else None)
            leader = leaders[name] = first if first and candidates[first].keys() == costs.keys() else name
            group = options.setdefault(leader, dict.fromkeys(costs, Option(0, 0.0)))
            for choice, loss in losses[name].items():
                group[choice] = Option(group[choice].bytes + costs[choice], group[choice].cost + loss)
        chosen, spent = allocate(options, size, self.divergence or 0.0), Counter[str]()
        for name, leader in leaders.items():
            spent[chosen[leader].name] += candidates[name][chosen[leader]]
        listed = ", ".join(f"{name} {format_bytes(amount)}" for name, amount in spent.most_common())
        log.info("Formats: %s; estimated KL divergence %.3g", listed, total_of(options, chosen).cost)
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
        parameter.subtract_row(mean)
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
        parts = []
        for first, block in diagonal_blocks(hessian):
            columns = slice(first, first + len(block))
            block.diagonal().mul_(1 + on_diagonal * noise)
            if outliers is not None:
                directions = outliers[:, columns].to(block)
                block.addmm_(directions.T, directions, alpha=typical)
            weighting = error_feedback(block, number_format, ridge / typical_energy(block), weight.name)
            if len(block) < len(hessian):
                part = in_memory(matrix)[:, columns]
                parts.append(
                    quantize_rows(part, number_format, weighting, None if kept is None else kept[:, columns])
                )
            elif output_hessian is None:
                parts.append(quantize_rows(matrix, number_format, weighting, kept))
            else:
                rows_noise = (len(matrix) / tokens) ** 0.5
                parts.append(
                    quantize_both_ways(
                        matrix, number_format, weighting, output_hessian, rows_noise, kept, weight.name
                    )
                )
        layers.append(Quantized.joined(parts, dim=1))
    if not weight.is_experts:
        return layers[0]
    codes, scales = (
        torch.stack([layer.codes for layer in layers]),
        torch.stack([layer.scales for layer in layers]),
    )
    return Quantized(number_format, codes.flatten(1, 2), scales.flatten(1, 2))
