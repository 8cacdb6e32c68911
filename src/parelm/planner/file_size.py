"""How large a model's exported file would be, found from its shapes. It changes no weight."""

import logging
import math
import platform
from typing import NamedTuple

import torch
from torch import nn

from parelm.compression.quantization.gptq import GptqConfig
from parelm.compression.stack import sharing_weights
from parelm.core.errors import UserError
from parelm.core.files import scratch_folder
from parelm.core.units import format_bytes
from parelm.data.task_spec import is_labeled
from parelm.exporters.gguf.mixtures import mixture_size
from parelm.exporters.gguf.source import converter_remedy
from parelm.exporters.gguf.writer import gguf_size, repeated_weights
from parelm.exporters.registry import check_export, obstacle_to, onnx_writer
from parelm.formats.blocks import BlockFormat
from parelm.formats.gguf import GGUF_FORMATS, Q4_0, Q8_0
from parelm.formats.gguf_file import GgufFile
from parelm.models.base import LanguageModel
from parelm.models.io.folder import Bundle
from parelm.models.io.weight_store import read_whole, replace_parameters
from parelm.models.record import record_of
from parelm.models.task_model import body_of
from parelm.models.weights import weights_of
from parelm.recipes.request import FileFormat
from parelm.runtimes.onnx import onnx_bytes

log = logging.getLogger(__name__)

DEFAULT_BITS = 4.55  # A little over the 4.5 that is some models' least, for their most sensitive matrices.
MOST_BITS = 8.5
FOUR_BITS = Q4_0.byte_cost(1, 32) / 32  # In bytes.

# ONNX Runtime has kernels for 4 and 8 bits, so any format between would take the room of the larger.
CHOICES: dict[FileFormat, list[str]] = {"gguf": list(GGUF_FORMATS), "onnx": ["q4_0", "q8_0"]}
# Below these formats' 3.4 bits, pruning may lose less.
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

    @classmethod
    def naming(cls, file_format: str, size: int, least: int, hint: str) -> "UnreachableSize":
        return cls(
            f"No {file_format} file of this model fits in {format_bytes(size)}. The smallest reachable size is "
            f"{format_bytes(least)} ({least} bytes). Raise --size.{hint}"
        )


class Sizes(NamedTuple):
    """Of a model's file, with nothing pruned."""

    least: int
    overhead: int
    weights: int  # Those that are quantized.

    @classmethod
    def of(cls, bundle: Bundle, file_format: FileFormat) -> "Sizes":
        overhead = overhead_bytes(bundle, file_format)
        least, largest = (
            least_tensor_bytes(bundle.model, formats) for formats in (CHOICES[file_format], ["q8_0"])
        )
        return cls(overhead + least, overhead, round(largest * 8 / MOST_BITS))

    def at(self, bits: float) -> int:
        return max(self.least, self.overhead + math.ceil(bits * self.weights / 8))

    def bits(self, size: int) -> float:
        return 8 * (size - self.overhead) / self.weights


def llama_cpp_size(bundle: Bundle, mixture: str, source: GgufFile | None = None) -> int:
    if source is None and (obstacle := obstacle_to(bundle, "gguf")) is not None:
        raise UserError(
            f"{mixture} is the size of a GGUF file. {obstacle} Give --size in bytes, such as 80MB."
        )
    return mixture_size(bundle, mixture, source)


def choose_format(bundle: Bundle, asked: FileFormat | None, model_name: str | None = None) -> FileFormat:
    if asked is not None or (body_of(bundle.model).task != "causal" and is_labeled(bundle.model.task)):
        check_export(bundle, asked or "onnx", model_name)
        return asked or "onnx"
    if (no_gguf := obstacle_to(bundle, "gguf")) is None:
        return "gguf"
    if (no_onnx := obstacle_to(bundle, "onnx")) is None:
        log.info("The file will be ONNX. %s", no_gguf)
        return "onnx"
    converting = converter_remedy(bundle, model_name)
    opening = f"{no_gguf} {converting}\nIf not, it" if converting else f"{no_gguf} {no_onnx} It"
    raise UserError(
        f"{opening} can still be quantized and scored, into a model folder: "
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


def _candidates(
    model: LanguageModel, choices: list[str], targets: list[str] | None
) -> dict[str, dict[BlockFormat, int]]:
    candidates = GptqConfig(choices=choices, targets=targets).candidates(model)
    if not candidates:
        raise UserError(
            "No matrix of this model has inputs that 32 divides, as every integer format needs. "
            "Train one with such widths, or pack this one with the method range_qat."
        )
    return candidates


def least_tensor_bytes(model: LanguageModel, choices: list[str], targets: list[str] | None = None) -> int:
    """Of the matrices that can be quantized, each in its smallest format."""
    return sum(min(costs.values()) for costs in _candidates(model, choices, targets).values())


def overhead_bytes(bundle: Bundle, file_format: FileFormat, targets: list[str] | None = None) -> int:
    """All else in the file: the tokenizer, the graph, and the tensors that stay floats."""
    candidates, weights = _candidates(bundle.model, CHOICES[file_format], targets), weights_of(bundle.model)
    formats = {name: min(costs, key=costs.__getitem__) for name, costs in candidates.items()}
    written = gguf_size(bundle, formats) if file_format == "gguf" else _onnx_size(bundle, formats)
    room = _SLACK[file_format] * len(formats)
    if file_format == "gguf":  # A second copy grows with the format that the first one gets.
        for name in formats.keys() & repeated_weights(bundle):
            shape = weights[name].matrix.shape
            room += Q8_0.byte_cost(*shape) - formats[name].byte_cost(*shape)
    return written - least_tensor_bytes(bundle.model, CHOICES[file_format], targets) + room


@torch.no_grad()
def _onnx_size(bundle: Bundle, formats: dict[str, BlockFormat]) -> int:
    """Of a copy whose quantized matrices are zeros, which take no memory."""
    model = sharing_weights(bundle.model)
    weights, quantized = weights_of(model), record_of(model).quantized
    quantized.clear()
    matrices = [weights[name].parameter for name in formats]
    replace_parameters(model, {old: nn.Parameter(torch.zeros(()).expand(old.shape)) for old in matrices})
    read_whole(model)
    for name, number_format in formats.items():
        rows, columns = weights[name].matrix.shape
        row = number_format.quantize(torch.zeros(1, columns))
        quantized[name] = row.take_rows(torch.zeros(rows).long())
    with scratch_folder() as scratch:
        path = scratch / "model"
        onnx_writer().write_onnx(Bundle(model, bundle.tokenizer, bundle.context), path)
        return onnx_bytes(path)
