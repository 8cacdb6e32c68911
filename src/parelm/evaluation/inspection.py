"""Shapes, sparsity, bits and bytes of each stored tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from parelm.core.errors import UserError
from parelm.core.files import StrPath
from parelm.core.lazy_tensor import as_stored, row_chunks
from parelm.formats.gguf_file import read_gguf
from parelm.models.base import LanguageModel
from parelm.models.io.folder import Bundle
from parelm.models.io.loading import load_lazily
from parelm.models.io.packing import pack_weight
from parelm.models.io.peft_folder import read_tensors
from parelm.models.record import record_of
from parelm.models.weights import weights_of
from parelm.runtimes.opening import ModelSource, exported_file

_COUNTED_AT_ONCE = 1 << 19  # Values, which then stay in the processor's cache.


@dataclass(frozen=True)
class TensorFacts:
    name: str
    shape: list[int]
    parameters: int
    format: str
    zeros: float  # The share of values that are 0, whether pruned or quantized to it.
    sparsity: float | None  # The share that is pruned. A GGUF file does not record it.
    bytes: int
    bits: float  # Stored bits a parameter, with scales and bitmap.


def inspect_tensors(source: ModelSource) -> list[TensorFacts]:
    path = exported_file(source)
    if path is not None and path.suffix.lower() == ".onnx":
        raise UserError(
            "An ONNX file keeps no tensor names. Inspect the model folder that it was exported from."
        )
    if path is not None:
        return _gguf_tensors(path)
    return _model_tensors(
        (source if isinstance(source, Bundle) else load_lazily(source, will_run=False)).model
    )


def inspect_adapter(folder: StrPath) -> list[TensorFacts]:
    """Its own tensors, without loading its base."""
    tensors = read_tensors(str(folder))
    return [
        _facts(name, tensor.shape, _nonzeros(tensor), "float32", 0.0, tensor.nbytes)
        for name, tensor in tensors.items()
    ]


def _facts(
    name: str, shape: Sequence[int], nonzeros: int, kind: str, sparsity: float | None, size: int
) -> TensorFacts:
    count = math.prod(shape)
    zeros, bits = (count - nonzeros) / max(1, count), 8 * size / max(1, count)
    return TensorFacts(name, list(shape), count, kind, zeros, sparsity, size, bits)


def _nonzeros(tensor: Tensor) -> int:
    """NumPy counts integers several times as fast as floats. Shifting out the sign makes −0 a zero too."""
    chunks = (chunk.cpu() for _, chunk in row_chunks(torch.atleast_1d(tensor), _COUNTED_AT_ONCE))
    integers = (chunk.view(torch.int16 if chunk.itemsize == 2 else torch.int32) for chunk in chunks)
    return sum(int(np.count_nonzero(chunk.numpy() << 1)) for chunk in integers)


def _model_tensors(model: LanguageModel) -> list[TensorFacts]:
    record, found = record_of(model), []
    for name, weight in weights_of(model).items():
        stored, mask = as_stored(weight.parameter.detach()), record.masks.get(name)
        kind, size = str(stored.dtype).removeprefix("torch."), stored.numel() * stored.itemsize
        if name in record.quantized:
            kind = record.quantized[name].format.name
        if name in record.quantized or mask is not None:
            size = sum(part.nbytes for part in pack_weight(weight, record).values())
        pruned = 0.0 if mask is None else 1 - int(mask.count_nonzero()) / mask.numel()
        found.append(_facts(name, stored.shape, _nonzeros(stored), kind, pruned, size))
    return found


def _gguf_tensors(path: Path) -> list[TensorFacts]:
    found = []
    for entry in read_gguf(path).entries:
        try:
            nonzeros = _nonzeros(torch.tensor(entry.floats(slice(None))))
        except (NotImplementedError, ValueError):
            raise UserError(
                f"{entry.name} in {path} cannot be decoded as {entry.type}. Download or export the file again."
            ) from None
        found.append(_facts(entry.name, entry.shape, nonzeros, entry.type.lower(), None, entry.bytes))
    return found
