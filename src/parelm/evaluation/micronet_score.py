"""The MicroNet Challenge's measures of size and work, in 32-bit equivalents."""

from dataclasses import dataclass

from torch import nn

from parelm.layers.activation_quantizer import ActivationQuantizer
from parelm.models.native.micronet import MicroNet
from parelm.models.record import record_of
from parelm.models.weights import weights_of

# The challenge's WikiText-103 baseline, against which both are scored.
_BASELINE_SIZE = 159e6
_BASELINE_OPERATIONS = 318e6


@dataclass(frozen=True)
class MicroNetScore:
    size: float  # Words: values at their bits, a bit for each weight of a pruned tensor, and scales.
    operations: float  # A token, with the whole softmax. A product counts by its bits, and a sum in full.
    score: float


def challenge_score(size: float, operations: float) -> float:
    return size / _BASELINE_SIZE + operations / _BASELINE_OPERATIONS


def micronet_score(model: nn.Module) -> MicroNetScore | None:
    """None for other architectures. Norms, biases and softmax are left out of the operations."""
    if not isinstance(model, MicroNet):
        return None
    record = record_of(model)
    quantizers = [module for module in model.modules() if isinstance(module, ActivationQuantizer)]
    activation_bits = max(
        (quantizer.bits if quantizer.calibrated else 32 for quantizer in quantizers), default=32
    )
    size = float(len(quantizers))
    operations = model.attention_products() * (1 + activation_bits / 32)
    for name, weight in weights_of(model).items():
        mask, quantized = record.masks.get(name), record.quantized.get(name)
        kept = weight.parameter.numel() if mask is None else int(mask.count_nonzero())
        bits = 32 if quantized is None else quantized.format.bits / quantized.format.vector
        size += (kept * bits + (0 if mask is None else mask.numel())) / 32
        size += 0 if quantized is None else quantized.scales.nbytes / 4
        if weight.parameter.ndim > 1 and not weight.is_position_embedding:
            operations += kept * (1 + max(bits, activation_bits) / 32)
    return MicroNetScore(size, operations, challenge_score(size, operations))
