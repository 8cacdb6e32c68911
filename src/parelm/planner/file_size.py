"""How large a model's exported file would be, found by writing one."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from parelm.compression.quantization.gptq import GptqConfig
from parelm.compression.stack import sharing_weights
from parelm.core.errors import UserError
from parelm.exporters.gguf.writer import repeated_weights, write_gguf
from parelm.exporters.registry import onnx_writer
from parelm.formats.base import Quantized
from parelm.formats.blocks import BlockFormat
from parelm.formats.gguf import GGUF_FORMATS, Q8_0
from parelm.models.base import LanguageModel
from parelm.models.io.folder import Bundle
from parelm.models.record import record_of
from parelm.models.weights import weights_of

FileFormat = Literal["gguf", "onnx"]

# ONNX Runtime has kernels for 4 and 8 bits, so any format between would take the room of the larger.
CHOICES: dict[FileFormat, list[str]] = {"gguf": list(GGUF_FORMATS), "onnx": ["q4_0", "q8_0"]}
# The most that a tensor can add in another format: its alignment, or the nodes that it no longer shares.
_SLACK: dict[FileFormat, int] = {"gguf": 32, "onnx": 160}


@dataclass(frozen=True)
class TensorBytes:
    """Of the matrices that can be quantized, each in its smallest format."""

    embeddings: int
    layers: int

    @property
    def total(self) -> int:
        return self.embeddings + self.layers


def _smallest_formats(model: LanguageModel, file_format: FileFormat) -> dict[str, BlockFormat]:
    gptq = GptqConfig(size=1 << 62, choices=CHOICES[file_format])
    if not gptq.candidates(model):
        raise UserError(
            "No matrix of this model has inputs that 32 divides, as every integer format needs. "
            "Train one with such widths, or pack this one with the method range_qat."
        )
    return gptq.formats(model)


def least_tensor_bytes(model: LanguageModel, file_format: FileFormat) -> TensorBytes:
    weights, totals = weights_of(model), {True: 0, False: 0}
    for name, number_format in _smallest_formats(model, file_format).items():
        totals[weights[name].is_embedding] += number_format.byte_cost(*weights[name].matrix.shape)
    return TensorBytes(embeddings=totals[True], layers=totals[False])


@torch.no_grad()
def overhead_bytes(bundle: Bundle, file_format: FileFormat) -> int:
    """All else in the file: the tokenizer, the graph, and the tensors that stay floats. It zeroes the weights."""
    model = sharing_weights(bundle.model)
    weights, quantized = weights_of(model), record_of(model).quantized
    quantized.clear()
    formats = _smallest_formats(model, file_format)
    for name, number_format in formats.items():
        weights[name].parameter.zero_()
        rows, columns = weights[name].matrix.shape
        row = number_format.quantize(torch.zeros(1, columns))
        quantized[name] = Quantized(number_format, row.codes, row.scales).take_rows(torch.zeros(rows).long())
    with tempfile.TemporaryDirectory(prefix="parelm-", ignore_cleanup_errors=True) as scratch:
        path = Path(scratch) / "model"
        (write_gguf if file_format == "gguf" else onnx_writer().write_onnx)(
            Bundle(model, bundle.tokenizer, bundle.context), path
        )
        written = path.stat().st_size
    room = _SLACK[file_format] * len(formats)
    if file_format == "gguf":  # A second copy grows with the format that the first one gets.
        for name in formats.keys() & repeated_weights(bundle):
            shape = weights[name].matrix.shape
            room += Q8_0.byte_cost(*shape) - formats[name].byte_cost(*shape)
    return written - least_tensor_bytes(model, file_format).total + room
