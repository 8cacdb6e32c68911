"""Writes GGUF, a tensor at a time. A quantized one is written from its stored codes, and never quantized again."""

import functools
import math
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from parelm.core.errors import UserError, warn_once
from parelm.core.lazy_tensor import as_stored, row_chunks
from parelm.exporters.gguf.architecture import Decoder
from parelm.exporters.gguf.metadata import architecture_metadata, general_metadata
from parelm.exporters.gguf.rope import rope_of
from parelm.exporters.gguf.tensors import Placement, placements
from parelm.exporters.gguf.vocabulary import add_vocabulary, vocabulary_of
from parelm.exporters.layout import exported
from parelm.formats.base import NumberFormat, Quantized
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
            f"llama.cpp's {usual.name} has no free choice of layers without RoPE, so the file is written for "
            f"its {taken.name}. That is exact here, but needs a recent llama.cpp, which Ollama 0.24 lacks"
        )
    if any(not isinstance(codes.format, BlockFormat) for codes in decoder.layout.quantized.values()):
        remarks.append(
            "GGUF has no range-based formats, so those tensors are written as floats. Use qat to shrink it"
        )
    return remarks


class _Entry(NamedTuple):
    """A tensor of the file, whose data is made only when its turn comes."""

    name: str
    shape: tuple[int, ...]
    type: str
    data: Callable[[], Tensor]

    @property
    def bytes(self) -> int:
        block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.type]]
        return int(math.prod(self.shape) // block * size)


def write_gguf(bundle: Bundle, path: Path, half: bool = True, packed: bool = True) -> None:
    """With `packed`, quantized matrices are written as their codes. With `half`, the others are float16."""
    decoder = Decoder.of(exported(bundle))
    formats = {name: codes.format for name, codes in decoder.layout.quantized.items() if packed}
    entries = _entries(decoder, bundle.model.vocab_size, half, formats)
    with closing(gguf.GGUFWriter(path, decoder.architecture.name)) as writer:
        _write_header(writer, bundle, decoder, entries)
        for entry in entries:
            writer.write_tensor_data(entry.data().contiguous().numpy())


def gguf_size(bundle: Bundle, formats: Mapping[str, NumberFormat]) -> int:
    """The bytes of the file, if the model's matrices were in these formats. It reads none of them."""
    return size_with(bundle, planned_tensors(bundle, formats))


def planned_tensors(bundle: Bundle, formats: Mapping[str, NumberFormat] | None = None) -> list[_Entry]:
    decoder, names = Decoder.of(exported(bundle)), bundle.model.huggingface_layout().names
    renamed = {names[name]: number_format for name, number_format in (formats or {}).items()}
    return _entries(decoder, bundle.model.vocab_size, True, renamed)


def size_with(bundle: Bundle, entries: list[_Entry]) -> int:
    decoder = Decoder.of(exported(bundle))
    with tempfile.TemporaryDirectory(prefix="parelm-") as scratch:
        with closing(gguf.GGUFWriter(Path(scratch) / "header", decoder.architecture.name)) as writer:
            _write_header(writer, bundle, decoder, entries)
        sizes = [(Path(scratch) / "header").stat().st_size, *(entry.bytes for entry in entries)]
    return sum(writer.ggml_pad(size, writer.data_alignment) for size in sizes)


def _entries(
    decoder: Decoder, vocab_size: int, half: bool, formats: Mapping[str, NumberFormat]
) -> list[_Entry]:
    constants = [_floats(*item) for item in (rope_of(decoder).tensors | _sinks(decoder)).items()]
    return constants + [
        _entry(decoder, placement, half, formats.get(placement.source))
        for placement in placements(decoder, vocab_size)
    ]


def _write_header(writer: gguf.GGUFWriter, bundle: Bundle, decoder: Decoder, entries: list[_Entry]) -> None:
    _add_metadata(writer, "general", general_metadata(decoder.config))
    _add_metadata(
        writer, decoder.architecture.name, architecture_metadata(decoder) | rope_of(decoder).metadata
    )
    writer.add_uint32(
        CONTEXT_KEY, min(bundle.context, decoder.context) if decoder.loses_window else bundle.context
    )
    add_vocabulary(writer, bundle.tokenizer, decoder.architecture.needs_merges)
    weights_by_type: Counter[str] = Counter()
    for entry in entries:
        # With any type of array but bytes, the library takes the shape to count weights.
        tensor_type = gguf.GGMLQuantizationType[entry.type]
        writer.add_tensor_info(entry.name, entry.shape, np.dtype(np.float32), entry.bytes, tensor_type)
        weights_by_type[entry.type] += math.prod(entry.shape)
    commonest = weights_by_type.most_common(1)[0][0]
    writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES.get(commonest, f"MOSTLY_{commonest}")])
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


def _floats(name: str, values: Tensor) -> _Entry:
    return _Entry(name, tuple(values.shape), "F32", lambda: values)


def _entry(decoder: Decoder, placement: Placement, half: bool, number_format: NumberFormat | None) -> _Entry:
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
            codes = functools.partial(_packed, weight, decoder, placement, number_format)
            return _Entry(stored.name, shape, number_format.name.upper(), codes)
        warn_once(
            f"{weight.name} is written as floats: llama.cpp orders its columns across {number_format.name}'s blocks"
        )
    floats = functools.partial(_unpacked, weight, placement, torch.float16 if half else torch.float32)
    return _Entry(stored.name, shape, "F16" if half else "F32", floats)


def _keeps_blocks(weight: Weight, placement: Placement, block: int) -> bool:
    if weight.inputs % block or placement.columns is None:
        return weight.inputs % block == 0
    runs = placement.columns.view(-1, block)
    return torch.equal(runs, runs[:, :1] // block * block + torch.arange(block))


def _packed(weight: Weight, decoder: Decoder, placement: Placement, number_format: BlockFormat) -> Tensor:
    quantized, block = decoder.layout.quantized[placement.source], number_format.block
    data = torch.cat(
        [
            torch.from_numpy(
                number_format.gguf_bytes(Quantized(number_format, codes, quantized.scales[rows]))
            )
            for rows, codes in row_chunks(quantized.codes)
        ]
    )
    stack = data.view(*weight.as_stack(weight.parameter).shape[:2], weight.inputs // block, -1)
    return _selected(
        stack, placement.rows, None if placement.columns is None else placement.columns[::block] // block
    )


def _unpacked(weight: Weight, placement: Placement, dtype: torch.dtype) -> Tensor:
    values = torch.empty(weight.parameter.shape, dtype=dtype)
    for rows, chunk in row_chunks(as_stored(weight.parameter.detach())):
        values[rows] = chunk
    return _selected(weight.as_stack(values), placement.rows, placement.columns)


def _selected(stack: Tensor, rows: Tensor | slice, columns: Tensor | None) -> Tensor:
    return stack[:, rows] if columns is None else stack[:, rows][:, :, columns]
