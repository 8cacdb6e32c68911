"""Exports a model outside a run, and quantizes it on the way if asked."""

import copy
import itertools
import os
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch

from parelm.compression.quantization.qat import QatConfig
from parelm.core.errors import UserError, suggest
from parelm.core.lazy_tensor import row_chunks
from parelm.core.outputs import HASH_COMMENT, write_signed
from parelm.exporters.distance import Source
from parelm.exporters.gguf.modelfile import modelfile_of
from parelm.exporters.registry import MODELFILE, Export, check_export, export_bundle
from parelm.formats.base import Quantized
from parelm.models.io.folder import Bundle
from parelm.models.record import record_of
from parelm.models.weights import weights_of
from parelm.runtimes.opening import ModelSource, open_bundle, open_runtime

_QUANTIZED_BITS: dict[str, Literal[4, 8]] = {"q8_0": 8, "q4_0": 4}
_ROUNDED_AT_ONCE = 1 << 16
_WEIGHT_TYPES = ("f16", "f32", *_QUANTIZED_BITS)


def check_destination(path: Path, export_format: str, weights: str) -> None:
    """What can be refused before the model is loaded."""
    if weights not in _WEIGHT_TYPES:
        raise UserError(f"Unknown weight type '{weights}'. {suggest(weights, _WEIGHT_TYPES)}")
    if export_format in ("gguf", "onnx", "npz") and path.suffix.lower() != f".{export_format}":
        raise UserError(f"The file is known by its extension. Write to {path.stem}.{export_format}.")
    if export_format in ("hf", "npz", "peft") and weights in _QUANTIZED_BITS:
        raise UserError(
            f"The {export_format} format holds float32 weights. Leave --weights out, or export to gguf."
        )
    if path.exists() and not (export_format in ("hf", "peft") and path.is_dir() and not any(path.iterdir())):
        raise UserError(f"{path} already exists. Delete it, or export to another name.")


def export_model(
    source: ModelSource, path: Path, export_format: str, weights: str, may_change: bool
) -> Export:
    """Unless it `may_change`, a bundle is copied before it is quantized."""
    bundle = open_bundle(source, to_read=export_format == "gguf" and weights not in _QUANTIZED_BITS)
    check_export(bundle, export_format, None if isinstance(source, Bundle) else os.fspath(source))
    unrounded = None
    if weights in _QUANTIZED_BITS:
        bundle = copy.deepcopy(bundle) if bundle is source and not may_change else bundle
        unrounded = Source(open_runtime(bundle))
        _round_to_nearest(bundle, _QUANTIZED_BITS[weights])
    export = export_bundle(bundle, export_format, path, half=weights != "f32")
    if unrounded is not None:
        export = replace(
            export, distance=unrounded.distance_of(open_runtime(path if export.agreement else bundle))
        )
    if export_format == "gguf" and (modelfile := modelfile_of(bundle, path.name)):
        export = replace(export, modelfile=str(_write_modelfile(modelfile, path)))
    return export


def _write_modelfile(text: str, file: Path) -> Path:
    """Under the first name that is neither the user's nor another GGUF file's."""
    numbered = (f"{file.stem}-{number}.{MODELFILE}" for number in itertools.count(2))
    paths = map(file.with_name, itertools.chain([MODELFILE, f"{file.stem}.{MODELFILE}"], numbered))
    first_line = text.partition("\n")[0].encode()
    return next(
        path
        for path in paths
        if not (path.is_file() and path.read_bytes().partition(b"\n")[0] != first_line)
        and write_signed(path, text, HASH_COMMENT)
    )


@torch.no_grad()
def _round_to_nearest(bundle: Bundle, bits: Literal[4, 8]) -> None:
    record, weights = record_of(bundle.model), weights_of(bundle.model)
    if quantized := list(record.quantized):
        raise UserError(f"The model is already quantized ({quantized[0]}, for one). Leave --weights out.")
    if any(weight.parameter.dtype != torch.float32 for weight in weights.values()):
        raise UserError("Quantizing needs float32 weights. Call model.float() first.")
    for name, number_format in QatConfig(bits=bits).formats(bundle.model).items():
        weight = weights[name]
        # Rows are quantized by themselves, and a few at a time stay in the processor's cache.
        parts = [number_format.quantize(rows) for _, rows in row_chunks(weight.matrix, _ROUNDED_AT_ONCE)]
        record.quantized[name] = codes = Quantized.joined(parts)
        weight.parameter.copy_(weight.shaped(codes.values()))
