"""How large a model's exported file would be, found from its shapes, or for ONNX by writing one."""

import logging
import platform
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from parelm.compression.quantization.gptq import GptqConfig
from parelm.compression.stack import sharing_weights
from parelm.core.errors import UserError
from parelm.data.batch import is_annotation
from parelm.exporters.gguf.writer import gguf_size, repeated_weights
from parelm.exporters.registry import check_export, obstacle_to, onnx_writer
from parelm.formats.blocks import BlockFormat
from parelm.formats.gguf import GGUF_FORMATS, Q8_0
from parelm.models.base import LanguageModel
from parelm.models.io.folder import Bundle
from parelm.models.record import record_of
from parelm.models.weights import weights_of
from parelm.runtimes.onnx import onnx_bytes

log = logging.getLogger(__name__)

FileFormat = Literal["gguf", "onnx"]

# ONNX Runtime has kernels for 4 and 8 bits, so any format between would take the room of the larger.
CHOICES: dict[FileFormat, list[str]] = {"gguf": list(GGUF_FORMATS), "onnx": ["q4_0", "q8_0"]}
# Below these formats' 3.4 bits, a cut may lose less.
SAFE_CHOICES = CHOICES | {
    "gguf": [
        name
        for name in CHOICES["gguf"]
        if GGUF_FORMATS[name].byte_cost(1, 256) >= GGUF_FORMATS["q3_k"].byte_cost(1, 256)
    ]
}
# The most that a tensor can add in another format: its alignment, or the nodes that it no longer shares.
_SLACK: dict[FileFormat, int] = {"gguf": 32, "onnx": 160}


class UnreachableSize(UserError):
    """No file of the model is that small."""


@dataclass(frozen=True)
class TensorBytes:
    """Of the matrices that can be quantized, each in its smallest format."""

    embeddings: int
    layers: int

    @property
    def total(self) -> int:
        return self.embeddings + self.layers


def choose_format(bundle: Bundle, asked: FileFormat | None) -> FileFormat:
    if asked is not None or is_annotation(bundle.model.task):
        check_export(bundle, asked or "onnx")
        return asked or "onnx"
    if (no_gguf := obstacle_to(bundle, "gguf")) is None:
        return "gguf"
    if (no_onnx := obstacle_to(bundle, "onnx")) is None:
        log.info("The file will be ONNX. %s", no_gguf)
        return "onnx"
    raise UserError(
        f"{no_gguf} {no_onnx} It can still be quantized and scored, into a model folder: "
        "parelm train lm --model MODEL --data DATA --out OUT steps=0 'methods=[{kind: gptq, size: SIZE}]'"
    )


def fast_choices() -> list[str]:
    """The formats that llama.cpp repacks on this processor, and q8_0, which needs no unpacking."""
    fast = ["q4_0", "iq4_nl", "q4_k", "q8_0"]
    if platform.machine().lower() in ("arm64", "aarch64"):
        return [*fast, "q5_k", "q6_k"]
    return [*fast, "q2_k"] if torch.backends.cpu.get_cpu_capability() == "AVX512" else fast


def fast_four_bits_and_up() -> list[str]:
    return [name for name in fast_choices() if name != "q2_k"]


def _smallest_formats(model: LanguageModel, choices: list[str]) -> dict[str, BlockFormat]:
    candidates = GptqConfig(choices=choices).candidates(model)
    if not candidates:
        raise UserError(
            "No matrix of this model has inputs that 32 divides, as every integer format needs. "
            "Train one with such widths, or pack this one with the method range_qat."
        )
    return {name: min(costs, key=costs.__getitem__) for name, costs in candidates.items()}


def least_tensor_bytes(model: LanguageModel, choices: list[str]) -> TensorBytes:
    weights, totals = weights_of(model), {True: 0, False: 0}
    for name, number_format in _smallest_formats(model, choices).items():
        totals[weights[name].is_embedding] += number_format.byte_cost(*weights[name].matrix.shape)
    return TensorBytes(embeddings=totals[True], layers=totals[False])


def overhead_bytes(bundle: Bundle, file_format: FileFormat) -> int:
    """All else in the file: the tokenizer, the graph, and the tensors that stay floats."""
    formats, weights = _smallest_formats(bundle.model, CHOICES[file_format]), weights_of(bundle.model)
    written = gguf_size(bundle, formats) if file_format == "gguf" else _onnx_size(bundle, formats)
    room = _SLACK[file_format] * len(formats)
    if file_format == "gguf":  # A second copy grows with the format that the first one gets.
        for name in formats.keys() & repeated_weights(bundle):
            shape = weights[name].matrix.shape
            room += Q8_0.byte_cost(*shape) - formats[name].byte_cost(*shape)
    return written - least_tensor_bytes(bundle.model, CHOICES[file_format]).total + room


@torch.no_grad()
def _onnx_size(bundle: Bundle, formats: dict[str, BlockFormat]) -> int:
    """It zeroes the weights."""
    model = sharing_weights(bundle.model)
    weights, quantized = weights_of(model), record_of(model).quantized
    quantized.clear()
    for name, number_format in formats.items():
        weights[name].parameter.zero_()
        rows, columns = weights[name].matrix.shape
        row = number_format.quantize(torch.zeros(1, columns))
        quantized[name] = row.take_rows(torch.zeros(rows).long())
    with tempfile.TemporaryDirectory(prefix="parelm-", ignore_cleanup_errors=True) as scratch:
        path = Path(scratch) / "model"
        onnx_writer().write_onnx(Bundle(model, bundle.tokenizer, bundle.context), path)
        return onnx_bytes(path)
