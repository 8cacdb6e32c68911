"""Turns a model into its stored tensors and back: low-bit codes, bitmaps, and tied tensors once."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from parelm.core.errors import UserError
from parelm.formats.base import Quantized
from parelm.formats.bit_packing import pack_bits, unpack_bits
from parelm.formats.registry import FORMATS
from parelm.models.record import CompressionRecord, record_of
from parelm.models.weights import Weight, weights_of


@dataclass
class Packed:
    """A plain tensor is stored under its name. A packed one has a `layout` entry, and parts `name:part`."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    layout: dict[str, dict[str, Any]] = field(default_factory=dict)


def pack(model: nn.Module) -> Packed:
    packed, record = Packed(), record_of(model)
    for name, weight in weights_of(model).items():
        parts = pack_weight(weight, record)
        if name in record.masks or name in record.quantized:
            number_format = record.quantized[name].format.name if name in record.quantized else "float32"
            packed.layout[name] = {"format": number_format, "sparse": name in record.masks}
            packed.tensors |= {f"{name}:{part}": tensor for part, tensor in parts.items()}
        else:
            packed.tensors[name] = parts["values"]
    packed.tensors |= {name: buffer.cpu().contiguous() for name, buffer in stored_buffers(model).items()}
    return packed


def pack_weight(weight: Weight, record: CompressionRecord) -> dict[str, Tensor]:
    """The stored parts of one parameter: `values`, or `codes` and `scales`; and `mask` if it is pruned."""
    check_record(weight, record)
    values = weight.parameter.detach().cpu()
    quantized, mask = record.quantized.get(weight.name), record.masks.get(weight.name)
    parts = {} if mask is None else {"mask": pack_bits(mask, 1)}
    if quantized is None:
        return parts | {"values": values.contiguous() if mask is None else values[mask.cpu()]}
    scales = quantized.scales.cpu().contiguous()
    unsigned = weight.shaped(quantized.codes.cpu().int() - quantized.format.lowest_code(scales))
    kept = unsigned if mask is None else unsigned[mask.cpu()]
    return parts | {"codes": pack_bits(kept, quantized.format.bits), "scales": scales}


def check_record(weight: Weight, record: CompressionRecord) -> None:
    """Stale codes or masks would silently store other weights than the model has."""
    quantized, mask = record.quantized.get(weight.name), record.masks.get(weight.name)
    values = weight.parameter.detach().cpu()
    if (mask is not None and values[~mask.cpu()].any()) or (
        quantized is not None and not torch.equal(weight.shaped(quantized.values()).cpu(), values)
    ):
        raise UserError(
            f"{weight.name} has changed since it was compressed. Train a compressed model inside "
            "parelm.attach(...), which keeps its zeros and number formats, and call finalize() at the end."
        )


@torch.no_grad()
def unpack(packed: Packed, model: nn.Module) -> None:
    """Fill `model` and its record. Raises KeyError, ValueError or RuntimeError if the two do not fit."""
    record, unused = record_of(model), dict(packed.tensors)
    for name, weight in weights_of(model).items():
        if name in packed.layout:
            parts = {
                key.rpartition(":")[2]: unused.pop(key) for key in list(unused) if key.startswith(f"{name}:")
            }
            _unpack_weight(weight, packed.layout[name]["format"], parts, record)
        else:
            weight.parameter.copy_(_of_shape(unused.pop(name), weight.parameter.shape, name))
    for name, buffer in stored_buffers(model).items():
        buffer.copy_(_of_shape(unused.pop(name), buffer.shape, name))
    if unused:
        raise ValueError(f"the model has no place for {next(iter(unused))}")


def _unpack_weight(weight: Weight, name: str, parts: dict[str, Tensor], record: CompressionRecord) -> None:
    shape = weight.parameter.shape
    kept = torch.ones(shape, dtype=torch.bool)
    if "mask" in parts:
        kept = record.masks[weight.name] = unpack_bits(parts["mask"], 1, math.prod(shape)).bool().view(shape)
    count = int(kept.count_nonzero())
    if name == "float32":
        weight.parameter.zero_().masked_scatter_(kept, _of_shape(parts["values"], (count,), weight.name))
        return
    number_format, scales = FORMATS[name], parts["scales"]
    unsigned = unpack_bits(parts["codes"], number_format.bits, count)
    if count < kept.numel():
        unsigned = torch.zeros(shape, dtype=torch.int32).masked_scatter_(kept, unsigned)
    codes = weight.as_matrix(unsigned.view(shape)) + number_format.lowest_code(scales)
    codes *= weight.as_matrix(kept)
    quantized = Quantized(number_format, codes.to(number_format.code_type), scales)
    record.quantized[weight.name] = quantized
    weight.parameter.copy_(weight.shaped(quantized.values()))


def stored_buffers(model: nn.Module) -> dict[str, Tensor]:
    persistent = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in persistent}


def _of_shape(tensor: Tensor, shape: tuple[int, ...], name: str) -> Tensor:
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)} where {list(shape)} is expected")
    return tensor
