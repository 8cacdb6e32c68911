"""Write, reload, compare. An export appears under its name only once it has passed."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from parelm.core.errors import UserError, suggest
from parelm.core.files import atomic, size_on_disk
from parelm.evaluation.llamacpp import INSTALL_HINT
from parelm.exporters.comparison import Agreement
from parelm.exporters.gguf_file import check_gguf, compare_gguf, write_gguf
from parelm.exporters.huggingface import compare_huggingface, write_huggingface
from parelm.exporters.layout import exported
from parelm.models.folder import Bundle

log = logging.getLogger(__name__)

ExportFormat = Literal["gguf", "hf"]
NAMES_IN_RUN: dict[ExportFormat, str] = {"gguf": "model.gguf", "hf": "hf"}


@dataclass(frozen=True)
class Export:
    path: str
    format: str
    bytes: int
    agreement: Agreement | None  # None if the runtime is not installed, so that the file was not run.


def check_export(bundle: Bundle, export_format: str) -> None:
    """Raise UserError if this model or its tokenizer has no form in the format."""
    if export_format not in get_args(ExportFormat):
        raise UserError(f"Unknown format '{export_format}'. {suggest(export_format, get_args(ExportFormat))}")
    if export_format == "gguf":
        check_gguf(bundle)
    else:
        exported(bundle)


def export_bundle(bundle: Bundle, export_format: str, path: Path, half: bool = True) -> Export:
    check_export(bundle, export_format)
    bundle.model.eval()
    with atomic(path) as draft:
        if export_format == "gguf":
            write_gguf(bundle, draft, half)
            agreement = compare_gguf(bundle, draft)
        else:
            write_huggingface(bundle, draft)
            agreement = compare_huggingface(bundle, draft)
    if agreement is None:
        log.warning("%s was written but not run, because llama-cpp-python is missing. %s", path, INSTALL_HINT)
    return Export(str(path), export_format, size_on_disk(path), agreement)
