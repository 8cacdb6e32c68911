"""Shapes, sparsity, bits and bytes of each stored tensor."""

from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from parelm.core.errors import UserError
from parelm.core.files import StrPath
from parelm.models.base import LanguageModel
from parelm.models.io.folder import Bundle
from parelm.models.io.loading import load_lazily
from parelm.models.io.packing import pack_weight
from parelm.models.io.peft_folder import read_tensors
from parelm.models.record import record_of
from parelm.models.weights import weights_of
from parelm.runtimes.opening import ModelSource, exported_file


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
    return _model_tensors((source if isinstance(source, Bundle) else load_lazily(source)).model)


def inspect_adapter(folder: StrPath) -> list[TensorFacts]:
    """Its own tensors, without loading its base."""
    tensors = read_tensors(str(folder))
    return [_facts(name, tensor.numpy(), "float32", 0.0, tensor.nbytes) for name, tensor in tensors.items()]


def _facts(name: str, values: np.ndarray, kind: str, sparsity: float | None, size: int) -> TensorFacts:
    count = max(1, values.size)
    zeros = (values.size - int(np.count_nonzero(values))) / count
    return TensorFacts(name, list(values.shape), values.size, kind, zeros, sparsity, size, 8 * size / count)


def _model_tensors(model: LanguageModel) -> list[TensorFacts]:
    record, found = record_of(model), []
    for name, weight in weights_of(model).items():
        size = sum(part.nbytes for part in pack_weight(weight, record).values())
        kind = record.quantized[name].format.name if name in record.quantized else "float32"
        mask = record.masks.get(name)
        pruned = 0.0 if mask is None else 1 - int(mask.count_nonzero()) / mask.numel()
        found.append(_facts(name, weight.parameter.detach().cpu().numpy(), kind, pruned, size))
    return found


def _gguf_tensors(path: Path) -> list[TensorFacts]:
    try:
        return [
            _facts(
                tensor.name,
                gguf.dequantize(tensor.data, tensor.tensor_type),
                tensor.tensor_type.name.lower(),
                None,
                int(tensor.n_bytes),
            )
            for tensor in gguf.GGUFReader(path).tensors
        ]
    except (ValueError, IndexError, KeyError, OSError, NotImplementedError) as error:
        raise UserError(f"Cannot read {path} as GGUF: {error}. Export it again.") from None
