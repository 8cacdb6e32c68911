"""Writes GGUF, a tensor at a time. A quantized one is written from its stored codes, and never quantized again."""

import functools
import tempfile
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from parelm.core.errors import warn_once
from parelm.core.lazy_tensor import as_stored, row_chunks
from parelm.exporters.gguf.architecture import Decoder
from parelm.exporters.gguf.metadata import architecture_metadata, general_metadata
from parelm.exporters.gguf.rope import rope_of
from parelm.exporters.gguf.task_models import add_task_keys, decoder_of, remarks_on_task
from parelm.exporters.gguf.tensors import Placement, placements
from parelm.exporters.gguf.vocabulary import add_vocabulary, vocabulary_of
from parelm.formats.base import NumberFormat, Quantized
from parelm.formats.blocks import BlockFormat, Bytes
from parelm.formats.gguf_file import Entry, file_type
from parelm.models.io.folder import Bundle
from parelm.models.weights import Weight
from parelm.runtimes.llamacpp import CONTEXT_KEY

_NO_SINK = -1e30  # A sink's logit, at which it takes no attention.


def check_gguf(bundle: Bundle) -> None:
    decoder = decoder_of(bundle)
    placements(decoder, bundle.model.vocab_size)
    rope_of(decoder)
    vocabulary_of(bundle.tokenizer)


def repeated_weights(bundle: Bundle) -> list[str]:
    """Those that the file holds twice: a tied embedding, where llama.cpp insists on a head."""
    decoder = decoder_of(bundle)
    tied = f"{decoder.family.head}.weight" not in decoder.layout.weights
    return [f"{decoder.family.embedding}.weight"] if tied and decoder.architecture.needs_head else []


def lost_window(bundle: Bundle) -> int | None:
    """The length of a sliding window that llama.cpp does not apply."""
    decoder = decoder_of(bundle)
    return decoder.window if decoder.loses_window else None


def remarks_on_gguf(bundle: Bundle) -> list[str]:
    """What its user should know of a file that is otherwise sound."""
    decoder = decoder_of(bundle)
    title, usual, taken = decoder.family.title, decoder.gguf.architectures[0], decoder.architecture
    remarks = remarks_on_task(bundle, decoder)
    if decoder.loses_window:
        remarks.append(
            f"llama.cpp has no sliding window for this {title} model, so the file's context is the window's "
            f"{decoder.context} tokens. Past that it would differ from the model"
        )
    if taken.sinks:
        remarks.append(
            f"llama.cpp's {usual.name} has no free choice of layers without RoPE, so the file is written for "
            f"its {taken.name}. That is exact here, but needs a recent llama.cpp, which Ollama 0.24 lacks"
        )
    if any(not isinstance(codes.format, BlockFormat) for codes in decoder.layout.quantized.values()):
        remarks.append(
            "GGUF has no range-based formats, so those tensors are written as floats. Use qat to shrink it"
        )
    return remarks


def write_gguf(bundle: Bundle, path: Path, half: bool = True, packed: bool = True) -> None:
    """With `packed`, quantized matrices are written as their codes. With `half`, the others are float16."""
    decoder = decoder_of(bundle)
    formats = {name: codes.format for name, codes in decoder.layout.quantized.items() if packed}
    entries = _entries(decoder, bundle.model.vocab_size, half, formats)
    with closing(gguf.GGUFWriter(path, decoder.architecture.name)) as writer:
        _write_header(writer, bundle, decoder, entries)
        for entry in entries:
            writer.write_tensor_data(np.ascontiguousarray(entry.data()))


def gguf_size(bundle: Bundle, formats: Mapping[str, NumberFormat]) -> int:
    """The bytes of the file, if the model's matrices were in these formats. It reads none of them."""
    return size_with(bundle, planned_tensors(bundle, formats))


def planned_tensors(bundle: Bundle, formats: Mapping[str, NumberFormat] | None = None) -> list[Entry]:
    decoder = decoder_of(bundle)
    names = {weight.name: name for name, weight in decoder.layout.weights.items()}
    renamed = {names[name]: number_format for name, number_format in (formats or {}).items()}
    return _entries(decoder, bundle.model.vocab_size, True, renamed)


def size_with(bundle: Bundle, entries: list[Entry]) -> int:
    decoder = decoder_of(bundle)
    with tempfile.TemporaryDirectory(prefix="parelm-") as scratch:
        with closing(gguf.GGUFWriter(Path(scratch) / "header", decoder.architecture.name)) as writer:
            _write_header(writer, bundle, decoder, entries)
        sizes = [(Path(scratch) / "header").stat().st_size, *(entry.bytes for entry in entries)]
    return sum(writer.ggml_pad(size, writer.data_alignment) for size in sizes)


def _entries(
    decoder: Decoder, vocab_size: int, half: bool, formats: Mapping[str, NumberFormat]
) -> list[Entry]:
    constants = [_floats(*item) for item in (rope_of(decoder).tensors | _sinks(decoder)).items()]
    return constants + [
        _entry(decoder, placement, half, formats.get(placement.source))
        for placement in placements(decoder, vocab_size)
    ]


def _write_header(writer: gguf.GGUFWriter, bundle: Bundle, decoder: Decoder, entries: list[Entry]) -> None:
    _add_metadata(writer, "general", general_metadata(decoder.config))
    _add_metadata(
        writer, decoder.architecture.name, architecture_metadata(decoder) | rope_of(decoder).metadata
    )
    writer.add_uint32(
        CONTEXT_KEY, min(bundle.context, decoder.context) if decoder.loses_window else bundle.context
    )
    add_vocabulary(writer, bundle.tokenizer, decoder.architecture.needs_merges)
    for entry in entries:
        # With any type of array but bytes, the library takes the shape to count weights.
        tensor_type = gguf.GGMLQuantizationType[entry.type]
        writer.add_tensor_info(entry.name, entry.shape, np.dtype(np.float32), entry.bytes, tensor_type)
    writer.add_file_type(file_type(entries))
    add_task_keys(writer, bundle, decoder)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()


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


def _floats(name: str, values: Tensor) -> Entry:
    return Entry(name, tuple(values.shape), "F32", values.numpy)


def _entry(decoder: Decoder, placement: Placement, half: bool, number_format: NumberFormat | None) -> Entry:
    layout, stored = decoder.layout, placement.stored
    weight = layout.weights.get(placement.source)
    if weight is None or weight.parameter.ndim == 1 or stored.float32:
        values = layout.buffers[placement.source] if weight is None else weight.matrix
        if weight is not None and weight.parameter.ndim == 1:
            values = values[0]
        values = values.cpu()[placement.rows] + placement.offset
        shapes = {"flat": (-1,), "column": (-1, 1), "by_group": (decoder.config.get("mamba_n_groups", 1), -1)}
        values = values.reshape(shapes.get(stored.shape, values.shape))
        return _floats(stored.name, -values.exp() if stored.negative_exp else values)
    layers, rows, columns = weight.as_stack(weight.parameter).shape
    shape = *([layers] if weight.is_experts else []), len(torch.arange(rows)[placement.rows]), columns
    if isinstance(number_format, BlockFormat):
        if _keeps_blocks(weight, placement, number_format.block):
            codes = functools.partial(_packed, weight, decoder, placement, number_format.block)
            return Entry(stored.name, shape, number_format.name.upper(), codes)
        warn_once(
            f"{weight.name} is written as floats: llama.cpp orders its columns across {number_format.name}'s blocks"
        )
    floats = functools.partial(_unpacked, weight, placement, torch.float16 if half else torch.float32)
    return Entry(stored.name, shape, "F16" if half else "F32", floats)


def _keeps_blocks(weight: Weight, placement: Placement, block: int) -> bool:
    if weight.inputs % block or placement.columns is None:
        return weight.inputs % block == 0
    runs = placement.columns.view(-1, block)
    return torch.equal(runs, runs[:, :1] // block * block + torch.arange(block))


def packed_rows(weight: Weight, quantized: Quantized) -> Bytes:
    """[rows, bytes], through all experts."""
    number_format = quantized.format
    assert isinstance(number_format, BlockFormat)
    chunks = (
        Quantized(number_format, codes, quantized.scales[rows]) for rows, codes in row_chunks(quantized.codes)
    )
    data = np.concatenate(list(map(number_format.gguf_bytes, chunks)))
    return data.reshape(weight.parameter.numel() // weight.inputs, -1)


def _packed(weight: Weight, decoder: Decoder, placement: Placement, block: int) -> NDArray[Any]:
    data = torch.from_numpy(packed_rows(weight, decoder.layout.quantized[placement.source]))
    stack = data.view(*weight.as_stack(weight.parameter).shape[:2], weight.inputs // block, -1)
    return _selected(
        stack, placement.rows, None if placement.columns is None else placement.columns[::block] // block
    )


def _unpacked(weight: Weight, placement: Placement, dtype: torch.dtype) -> NDArray[Any]:
    values = torch.empty(weight.parameter.shape, dtype=dtype)
    for rows, chunk in row_chunks(as_stored(weight.parameter.detach())):
        values[rows] = chunk
    return _selected(weight.as_stack(values), placement.rows, placement.columns)


def _selected(stack: Tensor, rows: Tensor | slice, columns: Tensor | None) -> NDArray[Any]:
    return (stack[:, rows] if columns is None else stack[:, rows][:, :, columns]).numpy()
