"""Exports a model outside a run, and quantizes it on the way if asked."""

import copy
from pathlib import Path

from parelm.compression.attachment import Attachment
from parelm.core.clock import Clock
from parelm.core.errors import UserError, suggest
from parelm.exporters.registry import Export, check_export, export_bundle
from parelm.models.io.folder import Bundle
from parelm.models.record import record_of
from parelm.runtimes.opening import ModelSource, open_bundle

_QUANTIZED_BITS = {"q8_0": 8, "q4_0": 4}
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
    check_export(bundle, export_format)
    if weights in _QUANTIZED_BITS:
        bundle = copy.deepcopy(bundle) if bundle is source and not may_change else bundle
        _round_to_nearest(bundle, _QUANTIZED_BITS[weights])
    return export_bundle(bundle, export_format, path, half=weights != "f32")


def _round_to_nearest(bundle: Bundle, bits: int) -> None:
    if quantized := list(record_of(bundle.model).quantized):
        raise UserError(f"The model is already quantized ({quantized[0]}, for one). Leave --weights out.")
    Attachment(bundle.model, [{"kind": "qat", "bits": bits}], Clock(0, 1)).finalize()
