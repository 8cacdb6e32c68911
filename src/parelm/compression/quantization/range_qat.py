"""Range-based quantization-aware training of weights and activations, as in Intel's Distiller."""

import logging
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import nn

from parelm.compression.base import METHODS, MethodSetting, Phase
from parelm.compression.quantization.fake_quantize import FakeQuantize
from parelm.compression.targets import TargetedConfig
from parelm.core.config import Patterns, ProperFraction
from parelm.core.errors import UserError
from parelm.core.patterns import matches, select, settings_by_name
from parelm.formats.base import NumberFormat
from parelm.formats.ranges import RangeFormat, RangeMode
from parelm.layers.activation_quantizer import ActivationQuantizer, QuantizationPoint, quantize_output
from parelm.models.base import LanguageModel
from parelm.models.weights import dense_parts, weights_of

log = logging.getLogger(__name__)

Bits = Annotated[int, Field(ge=2, le=16)]
_CALIBRATION_TOKENS = 4096


@METHODS.register
class RangeQatConfig(TargetedConfig):
    phase: ClassVar[Phase] = Phase.QUANTIZE
    kind: str = "range_qat"
    """Range-based quantization of weights and activations, as in Intel's Distiller. It shrinks only the model
    folder."""
    bits: Bits | None = 8
    """The matrices' bits, or `null` for floating point."""
    per_tensor: dict[str, Bits | None] = Field(default_factory=dict)
    """Patterns with their own bits."""
    bias_bits: Bits | None = None
    """The biases' bits."""
    activation_bits: Bits | None = None
    """The activations'."""
    activations: Patterns | None = None
    """Patterns of the modules whose outputs are quantized. By default MicroNet's published points, or else the
    quantized linear layers."""
    mode: RangeMode = "symmetric"
    """`symmetric` maps the largest magnitude to all codes, `symmetric_restricted` leaves the lowest unused, and
    `asymmetric` covers the minimum to the maximum."""
    per_channel: bool = False
    """Whether each output row has a range of its own, except in embeddings."""
    decay: ProperFraction = 0.999
    """That of the activations' running minimum and maximum."""

    def formats(self, model: nn.Module) -> dict[str, NumberFormat]:
        weights = weights_of(model)
        bits = {weight.name: self.bits for weight in self.chosen_weights(model)}
        owners = {name.rpartition(".")[0] for name in bits if weights[name].parameter.ndim > 1}
        # An adaptive cluster's bias is beside its table.
        owners |= {owner.removesuffix(".table") for owner in owners}
        for name in (f"{owner}.bias".lstrip(".") for owner in sorted(owners)):
            if name in weights and not any(matches(name, pattern) for pattern in self.exclude):
                bits.setdefault(name, self.bias_bits)
        bits |= settings_by_name(list(bits), self.per_tensor, f"{self.kind}.per_tensor")
        return {
            name: RangeFormat(width, self.mode, self.per_channel and not weights[name].is_embedding)
            for name, width in bits.items()
            if width is not None
        }

    def works_sharded(self) -> bool:
        return self.activation_bits is None

    def quantized_outputs(self, model: nn.Module) -> list[nn.Module]:
        if self.activation_bits is None:
            return []
        leaves = {
            name: module
            for name, module in model.named_modules()
            if not isinstance(module, ActivationQuantizer)
            and all(isinstance(child, ActivationQuantizer) for child in module.children())
        }
        if self.activations is not None:
            return [leaves[name] for name in select(leaves, self.activations, f"{self.kind}.activations")]
        if points := [module for module in leaves.values() if isinstance(module, QuantizationPoint)]:
            return list[nn.Module](points)
        chosen = {weight.parameter for weight in self.chosen_weights(model) if not weight.is_embedding}
        return [
            layer
            for layer in leaves.values()
            if dense_parts(layer) and layer.get_parameter("weight") in chosen
        ]

    def rehearse(self, model: nn.Module) -> None:
        if not (self.formats(model) or self.quantized_outputs(model)):
            raise UserError(f"{self.kind} matches no layer of this model. Give it bits or activation_bits.")
        self.add_quantizers(model)

    def add_quantizers(self, model: nn.Module) -> list[ActivationQuantizer]:
        quantizers = []
        for module in self.quantized_outputs(model):
            assert self.activation_bits is not None
            quantizer = ActivationQuantizer(self.activation_bits, self.mode, self.decay)
            quantizers.append(quantizer.to(next(model.parameters()).device))
            quantize_output(module, quantizer)
        return quantizers

    def build(self, model: nn.Module, setting: MethodSetting) -> "RangeQat":
        return RangeQat(self, model, setting)


class RangeQat(FakeQuantize):
    def __init__(self, config: RangeQatConfig, model: nn.Module, setting: MethodSetting) -> None:
        super().__init__(model, config.formats(model))
        self._model = model
        self._setting = setting
        self._quantizers = config.add_quantizers(model)

    @torch.no_grad()
    def finalize(self) -> None:
        """With no training behind it, a quantizer takes its range from a little training text."""
        super().finalize()
        fresh = [quantizer for quantizer in self._quantizers if not quantizer.calibrated]
        if fresh and self._setting.calibration_batches is not None:
            self._model.eval()
            for quantizer in fresh:
                quantizer.train()
            for batch in self._setting.calibration_batches(_CALIBRATION_TOKENS):
                assert isinstance(self._model, LanguageModel)
                self._model.read(batch)
            self._model.eval()
        elif fresh:
            log.warning("Activations stay unrounded until the model has made a forward pass in training mode")
