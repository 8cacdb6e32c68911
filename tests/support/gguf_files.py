"""GGUF files as llama.cpp's own Python library writes and reads them."""

import gguf
import numpy as np
import torch


def write(path, tensors, fields=(), architecture="llama", alignment=None, **options):
    """`fields` are those of a reader. With `split_max_tensors`, the first of several files is returned."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for field in fields:
        if not field.name.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(field.name, field.contents(), field.types[0], field.types[-1])
    for name, tensor in tensors.items():
        if tensor.dtype == torch.bfloat16:
            writer.add_tensor(
                name, tensor.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16
            )
        else:
            writer.add_tensor(name, tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def rewritten(source, path, change=dict, **options):
    """`change` takes the tensors of a float16 file, and returns those to write."""
    reader = gguf.GGUFReader(source)
    tensors = {tensor.name: torch.from_numpy(np.array(tensor.data)) for tensor in reader.tensors}
    return write(path, change(tensors), reader.fields.values(), **options)


def values(path):
    return {
        tensor.name: torch.from_numpy(np.array(gguf.dequantize(tensor.data, tensor.tensor_type)))
        for tensor in gguf.GGUFReader(path).tensors
    }


def types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def metadata(path):
    """Without the keys that count, or say how the file is quantized."""
    left_out = "GGUF.", "general.file_type", "general.quantization_version"
    fields = gguf.GGUFReader(path).fields.items()
    return {key: (field.types, field.contents()) for key, field in fields if not key.startswith(left_out)}
