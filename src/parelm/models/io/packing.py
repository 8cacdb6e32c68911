"""Turns a model into its stored tensors and back: low-bit codes, bitmaps, and tied tensors once."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from parelm.core.errors import UserError
from parelm.core.lazy_tensor import ALL_ROWS, CPU, DeviceReader, LazyTensor, Rows, Source, in_memory, is_lazy
from parelm.formats.base import NumberFormat, Quantized
from parelm.formats.bit_packing import pack_bits, unpack_bits
from parelm.formats.registry import FORMATS
from parelm.models.io.weight_store import lazy_parameter, replace_parameters, stored_parameter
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
    quantized, mask = record.quantized.get(weight.name), record.masks.get(weight.name)
    if quantized is not None:
        return pack_quantized(weight, quantized, mask)
    values = in_memory(weight.parameter.detach()).cpu()
    if mask is None:
        return {"values": values.contiguous()}
    return {"mask": pack_bits(mask, 1), "values": values[mask.cpu()]}


def pack_quantized(weight: Weight, quantized: Quantized, mask: Tensor | None) -> dict[str, Tensor]:
    if isinstance(quantized.codes, LazyTensor) and isinstance(quantized.codes.read, _StoredCodes):
        return quantized.codes.read.parts | {"scales": quantized.scales}
    number_format, scales = quantized.format, quantized.scales.cpu().contiguous()
    # Less the lowest code, a byte may overflow. Its bits, which are all that is packed, are right even so.
    lowest = number_format.lowest_code(scales)
    unsigned = (
        quantized.codes.cpu() - lowest if number_format.bits <= 8 else quantized.codes.cpu().int() - lowest
    )
    unsigned = weight.shaped(unsigned) if number_format.vector == 1 else unsigned
    codes = pack_bits(unsigned if mask is None else unsigned[mask.cpu()], number_format.bits)
    return {"codes": codes, "scales": scales} | ({} if mask is None else {"mask": pack_bits(mask, 1)})


def check_record(weight: Weight, record: CompressionRecord) -> None:
    """Stale codes or masks would silently store other weights than the model has."""
    if is_lazy(weight.parameter):  # It cannot have changed.
        return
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
def unpack(packed: Packed, model: nn.Module, lazily: bool = False) -> None:
    """Fill `model` and its record. Raises KeyError, ValueError or RuntimeError if the two do not fit.

    `lazily`, its parameters are replaced by ones that read from the packed tensors.
    """
    record, unused, lazy = record_of(model), dict(packed.tensors), dict[Tensor, nn.Parameter]()
    for name, weight in weights_of(model).items():
        if name in packed.layout:
            parts = {
                key.rpartition(":")[2]: unused.pop(key) for key in list(unused) if key.startswith(f"{name}:")
            }
            values = _unpack_weight(weight, packed.layout[name]["format"], parts, record, lazily)
        else:
            values = _of_shape(unused.pop(name), weight.parameter.shape, name)
        if not lazily:
            weight.parameter.copy_(values)
        else:
            lazy[weight.parameter] = values if isinstance(values, nn.Parameter) else stored_parameter(values)
    if lazily:
        replace_parameters(model, lazy)
    for name, buffer in stored_buffers(model).items():
        buffer.copy_(_of_shape(unused.pop(name), buffer.shape, name))
    if unused:
        raise ValueError(f"the model has no place for {next(iter(unused))}")


def _unpack_weight(
    weight: Weight, name: str, parts: dict[str, Tensor], record: CompressionRecord, lazily: bool
) -> Tensor:
    shape = weight.parameter.shape
    if "mask" in parts:
        record.masks[weight.name] = _mask(parts, shape)
    if name == "float32":
        kept = _mask(parts, shape)
        values = _of_shape(parts["values"], (int(kept.count_nonzero()),), weight.name)
        return torch.zeros(shape, dtype=values.dtype).masked_scatter_(kept, values)
    quantized = record.quantized[weight.name] = unpack_quantized(weight, FORMATS[name], parts, lazily)
    return (
        lazy_parameter(shape, Dequantizing(weight, quantized))
        if lazily
        else weight.shaped(quantized.values())
    )


def _mask(parts: dict[str, Tensor], shape: torch.Size) -> Tensor:
    return unpack_bits(parts["mask"], 1, math.prod(shape)).bool().view(shape)


def unpack_quantized(
    weight: Weight, number_format: NumberFormat, parts: dict[str, Tensor], lazily: bool
) -> Quantized:
    stored = _StoredCodes(_shape_only(weight), number_format, parts)
    if not lazily:
        return Quantized(number_format, stored(slice(0, stored.rows)), parts["scales"])
    like = torch.empty(stored.rows, stored.columns, dtype=number_format.code_type, device="meta")
    return Quantized(number_format, LazyTensor(like, stored), parts["scales"])


def _shape_only(weight: Weight) -> Weight:
    return replace(weight, parameter=nn.Parameter(torch.empty(weight.parameter.shape, device="meta")))


class _StoredCodes(DeviceReader):
    """Reads rows of `Quantized.codes` from a weight's packed parts."""

    def __init__(self, weight: Weight, number_format: NumberFormat, parts: dict[str, Tensor]) -> None:
        self._weight, self._format, self.parts = weight, number_format, parts
        self.rows, self.columns = len(weight.matrix), weight.matrix.shape[1] // number_format.vector
        is_in_order = "mask" not in parts and not (weight.transposed and number_format.vector == 1)
        self._has_whole_rows = is_in_order and self.columns * number_format.bits % 8 == 0
        self._check()
        row_bytes = self.columns * number_format.bits // 8
        by_rows = {"codes": parts["codes"].view(self.rows, row_bytes)} if self._has_whole_rows else {}
        self.stored = {key: Source(part) for key, part in (parts | by_rows).items()}
        self.sources = list(self.stored.values())

    def _check(self) -> None:
        """Now, since a damaged file would otherwise fail in the middle of some later work."""
        size = math.ceil(self.rows * self.columns * self._format.bits / 8)
        if "mask" not in self.parts and len(self.parts["codes"]) != size:
            raise ValueError(
                f"{self._weight.name} has {len(self.parts['codes'])} bytes of codes, and not {size}"
            )
        if self._format.block > 1:
            blocks = self.rows, self.columns * self._format.vector // self._format.block
            _of_shape(self.parts["scales"], (*blocks, *self.parts["scales"].shape[2:]), self._weight.name)

    def __call__(self, rows: Rows, device: torch.device = CPU) -> Tensor:
        number_format, scales = self._format, self.parts["scales"]
        if not self._has_whole_rows or number_format.block == 1:
            return self._all(device)[rows]
        packed = self.stored["codes"].rows(rows, device)
        unsigned = unpack_bits(packed.flatten(), number_format.bits, len(packed) * self.columns)
        # A byte may overflow as it becomes signed, and again with the lowest code, which comes out right.
        codes = unsigned.to(number_format.code_type).add_(number_format.lowest_code(scales))
        return codes.view(len(packed), self.columns)

    def _all(self, device: torch.device) -> Tensor:
        weight, number_format = self._weight, self._format
        parts = {key: source.rows(ALL_ROWS, device) for key, source in self.stored.items()}
        shape = weight.parameter.shape
        kept = _mask(parts, shape) if "mask" in parts else None
        count = self.rows * self.columns if kept is None else int(kept.count_nonzero())
        unsigned = unpack_bits(parts["codes"].flatten(), number_format.bits, count).int()
        if kept is not None:
            unsigned = unsigned.new_zeros(shape).masked_scatter_(kept, unsigned)
        codes = weight.as_matrix(unsigned.view(shape)) + number_format.lowest_code(parts["scales"])
        return (codes if kept is None else codes * weight.as_matrix(kept)).to(number_format.code_type)


class Dequantizing(DeviceReader):
    """Reads rows of a parameter from its codes."""

    def __init__(self, weight: Weight, quantized: Quantized) -> None:
        assert isinstance(quantized.codes, LazyTensor) and isinstance(quantized.codes.read, _StoredCodes)
        self._weight, self._format, self._codes = _shape_only(weight), quantized.format, quantized.codes.read
        self.sources = self._codes.sources

    def __call__(self, rows: Rows, device: torch.device = CPU) -> Tensor:
        weight = self._weight
        if weight.transposed or weight.parameter.ndim == 1 or self._format.block == 1:
            return weight.shaped(self._values(ALL_ROWS, device))[rows].contiguous()
        values = self._values(rows, device)
        return values.view(len(values), *weight.parameter.shape[1:])

    def _values(self, rows: Rows, device: torch.device) -> Tensor:
        scales = self._codes.stored["scales"].rows(rows, device)
        return Quantized(self._format, self._codes(rows, device), scales).values()


def stored_buffers(model: nn.Module) -> dict[str, Tensor]:
    persistent = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in persistent}


def _of_shape(tensor: Tensor, shape: tuple[int, ...], name: str) -> Tensor:
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)} where {list(shape)} is expected")
    return tensor
