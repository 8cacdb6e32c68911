"""Writes GGUF. A quantized tensor is written from its stored codes, and is never quantized a second time."""

from collections import Counter
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from parelm.core.errors import UserError, warn_once
from parelm.exporters.gguf.architecture import Decoder
from parelm.exporters.gguf.metadata import architecture_metadata, general_metadata
from parelm.exporters.gguf.rope import rope_of
from parelm.exporters.gguf.tensors import Placement, placements
from parelm.exporters.gguf.vocabulary import add_vocabulary, vocabulary_of
from parelm.exporters.layout import exported
from parelm.formats.base import Quantized
from parelm.formats.blocks import BlockFormat
from parelm.models.io.folder import Bundle
from parelm.models.weights import Weight
from parelm.runtimes.llamacpp import CONTEXT_KEY

_FILE_TYPES = {"F32": "ALL_F32", **{f"Q{bits}_K": f"MOSTLY_Q{bits}_K_M" for bits in (3, 4, 5)}}
_NO_SINK = -1e30  # A sink's logit, at which it takes no attention.


def check_gguf(bundle: Bundle) -> None:
    if bundle.model.task != "causal":
        raise UserError("GGUF export is for causal models.")
    decoder = Decoder.of(exported(bundle))
    placements(decoder, bundle.model.vocab_size)
    rope_of(decoder)
    vocabulary_of(bundle.tokenizer)


def repeated_weights(bundle: Bundle) -> list[str]:
    """Those that the file holds twice: a tied embedding, where llama.cpp insists on a head."""
    decoder = Decoder.of(exported(bundle))
    tied = f"{decoder.family.head}.weight" not in decoder.layout.weights
    return [f"{decoder.family.embedding}.weight"] if tied and decoder.architecture.needs_head else []


def lost_window(bundle: Bundle) -> int | None:
    """The length of a sliding window that llama.cpp does not apply."""
    decoder = Decoder.of(exported(bundle))
    return decoder.window if decoder.loses_window else None


def remarks_on_gguf(bundle: Bundle) -> list[str]:
    """What its user should know of a file that is otherwise sound."""
    decoder = Decoder.of(exported(bundle))
    title, usual, taken = decoder.family.title, decoder.gguf.architectures[0], decoder.architecture
    remarks = []
    if decoder.loses_window:
        remarks.append(
            f"llama.cpp has no sliding window for this {title} model, so the file's context is the window's "
            f"{decoder.context} tokens. Past that it would differ from the model"
        )
    if taken.sinks:
        remarks.append(
            f"llama.cpp's {usual.name} has no sliding window or free choice of layers without RoPE, so the file "
            f"is written for its {taken.name}, which is exact here but needs a recent llama.cpp"
        )
    if any(not isinstance(codes.format, BlockFormat) for codes in decoder.layout.quantized.values()):
        remarks.append(
            "GGUF has no range-based formats, so those tensors are written as floats. Use qat to shrink it"
        )
    return remarks


def write_gguf(bundle: Bundle, path: Path, half: bool = True, packed: bool = True) -> None:
    """With `packed`, quantized matrices are written as their codes. With `half`, the others are float16."""
    decoder = Decoder.of(exported(bundle))
    name, rope = decoder.architecture.name, rope_of(decoder)
    writer = gguf.GGUFWriter(path, name)
    _add_metadata(writer, "general", general_metadata(decoder.config))
    _add_metadata(writer, name, architecture_metadata(decoder) | rope.metadata)
    writer.add_uint32(
        CONTEXT_KEY, min(bundle.context, decoder.context) if decoder.loses_window else bundle.context
    )
    add_vocabulary(writer, bundle.tokenizer)
    for tensor_name, values in (rope.tensors | _sinks(decoder)).items():
        writer.add_tensor(tensor_name, values.numpy())
    weights_by_type: Counter[str] = Counter()
    for placement in placements(decoder, bundle.model.vocab_size):
        data, tensor_type = _tensor_data(decoder, placement, half, packed)
        writer.add_tensor(placement.stored.name, data, raw_dtype=gguf.GGMLQuantizationType[tensor_type])
        block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[tensor_type]]
        weights_by_type[tensor_type] += data.nbytes // size * block
    commonest = weights_by_type.most_common(1)[0][0]
    writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES.get(commonest, f"MOSTLY_{commonest}")])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _add_metadata(writer: gguf.GGUFWriter, prefix: str, metadata: dict[str, Any]) -> None:
    add = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in metadata.items():
        add[type(value)](f"{prefix}.{key}", value)


def _sinks(decoder: Decoder) -> dict[str, Tensor]:
    if not decoder.architecture.sinks:
        return {}
    unused = torch.full((decoder.config["num_attention_heads"],), _NO_SINK)
    return {f"blk.{layer}.attn_sinks.weight": unused for layer in decoder.layers}


def _tensor_data(decoder: Decoder, placement: Placement, half: bool, packed: bool) -> tuple[Any, str]:
    layout, stored = decoder.layout, placement.stored
    weight = layout.weights.get(placement.source)
    if weight is None or weight.parameter.ndim == 1 or stored.float32:
        values = layout.buffers[placement.source] if weight is None else weight.matrix
        if weight is not None and weight.parameter.ndim == 1:
            values = values[0]
        values = values.cpu()[placement.rows] + placement.offset
        shapes = {"flat": (-1,), "column": (-1, 1), "by_group": (decoder.config.get("mamba_n_groups", 1), -1)}
        values = values.reshape(shapes.get(stored.shape, values.shape))
        return (-values.exp() if stored.negative_exp else values).contiguous().numpy(), "F32"
    quantized = layout.quantized.get(placement.source) if packed else None
    if quantized is not None and isinstance(quantized.format, BlockFormat):
        if (data := _packed(weight, quantized, quantized.format, placement)) is not None:
            return data, quantized.format.name.upper()
        warn_once(
            f"{weight.name} is written as floats: llama.cpp orders its columns across {quantized.format.name}'s blocks"
        )
    values = _selected(
        weight, weight.as_stack(weight.parameter.detach().cpu()), placement.rows, placement.columns
    )
    return (values.half().numpy(), "F16") if half else (values.numpy(), "F32")


def _packed(weight: Weight, quantized: Quantized, number_format: BlockFormat, placement: Placement) -> Any:
    """None if the placement would break the format's blocks up."""
    block, blocks = number_format.block, None
    if weight.inputs % block:
        return None
    if placement.columns is not None:
        blocks = placement.columns[::block] // block
        if not torch.equal(placement.columns.view(-1, block), blocks[:, None] * block + torch.arange(block)):
            return None
    data = torch.from_numpy(number_format.gguf_bytes(quantized))
    stack = data.view(*weight.as_stack(weight.parameter).shape[:2], weight.inputs // block, -1)
    return _selected(weight, stack, placement.rows, blocks).flatten(-2).numpy()


def _selected(weight: Weight, stack: Tensor, rows: Tensor | slice, columns: Tensor | None) -> Tensor:
    stack = stack[:, rows] if columns is None else stack[:, rows][:, :, columns]
    return (stack if weight.is_experts else stack[0]).contiguous()
