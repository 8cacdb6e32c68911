"""Writes GGUF. A quantized tensor is written from its stored codes, and is never rounded a second time."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from parelm.core.errors import UserError
from parelm.exporters.gguf.metadata import Architecture, architecture_of
from parelm.exporters.gguf.vocabulary import add_vocabulary, vocabulary_of
from parelm.exporters.layout import exported
from parelm.formats.base import Quantized
from parelm.formats.blocks import BlockFormat
from parelm.models.io.folder import Bundle
from parelm.models.weights import Weight
from parelm.runtimes.llamacpp import CONTEXT_KEY

log = logging.getLogger(__name__)

_FILE_TYPES = {"F32": "ALL_F32", **{f"Q{bits}_K": f"MOSTLY_Q{bits}_K_M" for bits in (3, 4, 5)}}


def check_gguf(bundle: Bundle) -> None:
    if bundle.model.task != "causal":
        raise UserError("GGUF export is for causal models. Export to onnx.")
    architecture_of(exported(bundle).config)
    vocabulary_of(bundle.tokenizer)


def write_gguf(bundle: Bundle, path: Path, half: bool = True, packed: bool = True) -> None:
    """With `packed`, quantized matrices are written as their codes. With `half`, the others are float16."""
    layout = exported(bundle)
    architecture = architecture_of(layout.config)
    if packed and any(not isinstance(each.format, BlockFormat) for each in layout.quantized.values()):
        log.warning(
            "GGUF has no range-based formats, so those tensors are written as floats. Use qat to shrink it"
        )
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture.family])
    architecture.describe(writer)
    writer.add_uint32(CONTEXT_KEY, bundle.context)
    add_vocabulary(writer, bundle.tokenizer)
    names = gguf.get_tensor_name_map(architecture.family, architecture.layers)
    parameters_by_type: Counter[str] = Counter()
    for source_name, weight in layout.weights.items():
        name = names.get_name(source_name, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise UserError(f"llama.cpp has no place for {source_name}. Export to hf.")
        rows = _row_order(name, weight, architecture, bundle.model.vocab_size)
        data, tensor_type = _tensor_data(
            weight, layout.quantized.get(source_name) if packed else None, rows, half
        )
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[tensor_type])
        parameters_by_type[tensor_type] += weight.parameter.numel()
    commonest = parameters_by_type.most_common(1)[0][0]
    writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES.get(commonest, f"MOSTLY_{commonest}")])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _row_order(name: str, weight: Weight, architecture: Architecture, vocab_size: int) -> Tensor | slice:
    if weight.is_embedding and not weight.is_position_embedding:
        return slice(vocab_size)  # Padding rows must never be sampled.
    if architecture.family == gguf.MODEL_ARCH.LLAMA and name.split(".")[-2] in ("attn_q", "attn_k"):
        # Its rotary pairs are neighbors; in transformers they are half a head apart.
        return torch.arange(len(weight.parameter)).view(-1, 2, architecture.head_size // 2).mT.flatten()
    return slice(None)


def _tensor_data(
    weight: Weight, quantized: Quantized | None, rows: Tensor | slice, half: bool
) -> tuple[Any, str]:
    if weight.parameter.ndim == 1:
        return weight.parameter.detach().cpu()[rows].contiguous().numpy(), "F32"
    if quantized is not None and isinstance(quantized.format, BlockFormat):
        return quantized.format.gguf_bytes(quantized.take_rows(rows)), quantized.format.name.upper()
    matrix = weight.matrix.cpu()[rows].contiguous()
    if half and not weight.is_position_embedding:
        return matrix.half().numpy(), "F16"
    return matrix.numpy(), "F32"
