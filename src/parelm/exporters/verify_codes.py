"""Checks a GGUF file's quantized tensors without running it, since llama.cpp's own noise could hide a wrong one."""

from pathlib import Path

import gguf
import numpy as np
import torch

from parelm.data.collate import evenly
from parelm.exporters.gguf.task_models import decoder_of
from parelm.exporters.gguf.tensors import placements
from parelm.exporters.gguf.writer import planned_tensors
from parelm.exporters.verify_tokens import MismatchError
from parelm.models.io.folder import Bundle
from parelm.models.record import record_of

SAMPLED_WEIGHTS = 1 << 14  # Of each tensor. A mistake in a writer affects all rows alike.
_TOLERANCE = 1e-3  # Of the largest weight. Both sides multiply the same scales, in some order.


def compare_codes(bundle: Bundle, path: Path, half: bool, weights: int | None = SAMPLED_WEIGHTS) -> None:
    """So many `weights` of each tensor, or else all, as llama.cpp's Python library decodes them."""
    decoder = decoder_of(bundle)
    sources = {placement.stored.name: placement for placement in placements(decoder, bundle.model.vocab_size)}
    formats = {name: codes.format for name, codes in record_of(bundle.model).quantized.items()}
    data = np.memmap(path, np.uint8, "r")
    end = len(data)
    # The library's reader takes seconds over a vocabulary, and the tensors lie in order at the file's end.
    for entry in reversed(planned_tensors(bundle, formats)):
        size = entry.bytes * (2 if entry.type == "F16" and not half else 1)
        end -= gguf.GGUFWriter.ggml_pad(size, gguf.GGUF_DEFAULT_ALIGNMENT)
        if entry.type in ("F16", "F32"):
            continue
        placement = sources[entry.name]
        weight = decoder.layout.weights[placement.source]
        layers = len(weight.parameter) if weight.is_experts else 1
        outputs = weight.parameter.numel() // (layers * weight.inputs)
        rows = torch.arange(outputs)[placement.rows]
        chosen = torch.tensor(evenly(range(layers * len(rows)), weights and max(1, weights // weight.inputs)))
        stored = data[end : end + size].reshape(layers * len(rows), -1)[chosen.tolist()]
        with np.errstate(all="ignore"):  # Wrong bytes may hold any scale.
            found = torch.from_numpy(gguf.dequantize(stored, gguf.GGMLQuantizationType[entry.type]))
        if weight.is_experts:  # Only those that are asked for are read.
            experts, places = (chosen // len(rows)).unique(return_inverse=True)
            wanted = weight.parameter.detach()[experts][places, rows[chosen % len(rows)]].cpu()
        else:
            wanted = weight.matrix[rows[chosen]].cpu()
        wanted = wanted if placement.columns is None else wanted[:, placement.columns]
        if not (found - wanted).abs().max() <= _TOLERANCE * wanted.abs().max():
            raise MismatchError(
                f"In the file, {entry.name} decodes to other values than {weight.name} has. Nothing was exported. "
                "Please report this with the model's config.json."
            )
