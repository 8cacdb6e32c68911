"""Write, reload, compare. An export appears under its name only once it has passed."""

import functools
import logging
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Literal, get_args

from parelm.core.errors import UserError, suggest
from parelm.core.files import atomic, new_output, size_on_disk
from parelm.data.batch import is_annotation
from parelm.exporters.gguf.writer import check_gguf, write_gguf
from parelm.exporters.hf import compare_huggingface, write_huggingface
from parelm.exporters.layout import exported
from parelm.exporters.npz import check_npz, write_and_compare_npz
from parelm.exporters.verify import Agreement, compare_runtime
from parelm.exporters.verify_tokens import MismatchError
from parelm.layers.activation_quantizer import ActivationQuantizer
from parelm.models.io.folder import Bundle
from parelm.models.record import record_of
from parelm.runtimes.base import Runtime
from parelm.runtimes.llamacpp import INSTALL_HINT, LlamaRuntime, llama_cpp_installed
from parelm.runtimes.onnx import OnnxRuntime

log = logging.getLogger(__name__)

ExportFormat = Literal["gguf", "onnx", "hf", "npz"]
NAMES_IN_RUN: dict[ExportFormat, str] = {
    "gguf": "model.gguf",
    "onnx": "model.onnx",
    "hf": "hf",
    "npz": "model.npz",
}

# The runtimes may keep keys and values in float16, and round activations to 8 bits for an integer product.
_LAYOUT_TOLERANCE = 0.005
_FLOAT_TOLERANCE = 0.02
_QUANTIZED_TOLERANCE = 0.15


@dataclass(frozen=True)
class Export:
    path: str
    format: str
    bytes: int
    agreement: Agreement | None  # None if the runtime is not installed, so that the file was not run.


def onnx_writer() -> ModuleType:
    """Imported late, because onnx takes a second that most runs need not spend."""
    from parelm.exporters.onnx import writer

    return writer


def check_export(bundle: Bundle, export_format: str) -> None:
    """Raise UserError if this model or its tokenizer has no form in the format."""
    if export_format not in get_args(ExportFormat):
        raise UserError(f"Unknown format '{export_format}'. {suggest(export_format, get_args(ExportFormat))}")
    checks: dict[str, Callable[[Bundle], object]] = {
        "gguf": check_gguf,
        "onnx": lambda bundle: onnx_writer().check_onnx(bundle),
        "hf": exported,
        "npz": check_npz,
    }
    checks[export_format](bundle)


def export_bundle(
    bundle: Bundle, export_format: str, path: Path, half: bool = True, replace: bool = False
) -> Export:
    """With `replace`, an earlier export at `path` gives way. The caller then holds a lock on its folder."""
    check_export(bundle, export_format)
    bundle.model.eval()
    agreement = None
    with (atomic if replace else new_output)(path) as draft:
        if export_format == "hf":
            write_huggingface(bundle, draft)
            agreement = compare_huggingface(bundle, draft)
        elif export_format == "npz":
            agreement = write_and_compare_npz(bundle, draft)
        elif export_format == "onnx":
            agreement = _write_and_compare_onnx(bundle, draft, half)
        elif llama_cpp_installed():
            agreement = _write_and_compare(bundle, draft, half, write_gguf, LlamaRuntime)
        else:
            write_gguf(bundle, draft, half)
            log.warning(
                "%s is written but not run, because llama-cpp-python is missing. %s", path, INSTALL_HINT
            )
    return Export(str(path), export_format, size_on_disk(path), agreement)


def _write_and_compare_onnx(bundle: Bundle, path: Path, half: bool) -> Agreement:
    write = onnx_writer().write_onnx
    try:
        return _write_and_compare(bundle, path, half, write, OnnxRuntime)
    except MismatchError:
        if not (is_annotation(bundle.model.task) and record_of(bundle.model).quantized):
            raise
    log.warning(
        "This model's activations are too uneven for the fastest kernel, so the file takes a slower one"
    )
    return _write_and_compare(bundle, path, half, functools.partial(write, exact=True), OnnxRuntime)


def _write_and_compare(
    bundle: Bundle,
    path: Path,
    half: bool,
    write: Callable[[Bundle, Path, bool, bool], None],
    open_file: Callable[[Path], Runtime],
) -> Agreement:
    # The least difference can tip an activation to its next code, so such a model never agrees closely.
    rounds_activations = any(isinstance(module, ActivationQuantizer) for module in bundle.model.modules())
    if not rounds_activations:
        # Rounding noise could hide a wrong layout, so that is checked first, on a float32 twin of the file.
        with tempfile.TemporaryDirectory(
            prefix=".twin-", dir=path.parent, ignore_cleanup_errors=True
        ) as scratch:
            write(bundle, Path(scratch) / "twin", False, False)
            compare_runtime(bundle, open_file(Path(scratch) / "twin"), _LAYOUT_TOLERANCE)
    write(bundle, path, half, True)
    if rounds_activations or record_of(bundle.model).quantized:
        # A pretrained model's first token has huge activations that cancel later, and not exactly in 8 bits.
        return compare_runtime(bundle, open_file(path), _QUANTIZED_TOLERANCE, shortest=2)
    return compare_runtime(bundle, open_file(path), _FLOAT_TOLERANCE)
