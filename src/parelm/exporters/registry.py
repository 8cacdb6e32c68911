"""The export formats. Write, reload, compare: an export appears under its name only once it has passed."""

import functools
import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Literal

from parelm.core.errors import UserError, suggest
from parelm.core.files import atomic, new_output, remove, size_on_disk
from parelm.data.task_spec import is_labeled
from parelm.exporters.gguf.writer import check_gguf, lost_window, remarks_on_gguf, write_gguf
from parelm.exporters.hf import compare_huggingface, write_huggingface
from parelm.exporters.hub_encoder import check_hub_encoder, has_hub_layout, write_and_compare_hub_encoder
from parelm.exporters.layout import exported
from parelm.exporters.npz import check_npz, write_and_compare_npz
from parelm.exporters.peft import check_peft, write_and_compare_peft
from parelm.exporters.verify import Agreement, compare_runtime
from parelm.exporters.verify_tokens import MismatchError
from parelm.formats.blocks import BlockFormat
from parelm.layers.activation_quantizer import ActivationQuantizer
from parelm.models.io.folder import Bundle
from parelm.models.record import record_of
from parelm.models.weights import beyond_half, weights_of
from parelm.runtimes.base import Runtime
from parelm.runtimes.llamacpp import INSTALL_HINT, LlamaRuntime, llama_cpp_installed
from parelm.runtimes.onnx import OnnxRuntime, data_file, onnx_bytes

log = logging.getLogger(__name__)

ExportFormat = Literal["gguf", "onnx", "hf", "npz", "peft"]
# Takes a bundle, a path, whether floats are float16, and whether quantized matrices are written as their codes.
Writer = Callable[[Bundle, Path, bool, bool], None]

# The runtimes may keep keys and values in float16, and quantize activations to 8 bits for an integer product.
_LAYOUT_TOLERANCE = 0.005
_FLOAT_TOLERANCE = 0.02
_QUANTIZED_TOLERANCE = 0.15


@dataclass(frozen=True)
class Export:
    path: str
    format: str
    bytes: int
    agreement: Agreement | None  # None if the runtime is not installed, so that the file was not run.


@dataclass(frozen=True)
class Exporter:
    name_in_run: str
    check: Callable[[Bundle], object]  # Raises UserError with the cause. The remedy is added here.
    write_and_compare: Callable[[Bundle, Path, bool], Agreement | None]


def onnx_writer() -> ModuleType:
    """Imported late, because onnx takes a second that most runs need not spend."""
    from parelm.exporters.onnx import writer

    return writer


def check_export(bundle: Bundle, export_format: str) -> None:
    """Raise UserError if this model or its tokenizer has no form in the format, and name the formats that do."""
    if export_format not in EXPORTERS:
        raise UserError(f"Unknown format '{export_format}'. {suggest(export_format, EXPORTERS)}")
    if (obstacle := obstacle_to(bundle, export_format)) is not None:
        possible = " or ".join(name for name in EXPORTERS if obstacle_to(bundle, name) is None)
        remedy = f"Export to {possible}." if possible else "Use its model folder."
        raise UserError(f"{obstacle} {remedy}")


def obstacle_to(bundle: Bundle, export_format: str) -> str | None:
    try:
        EXPORTERS[export_format].check(bundle)
    except UserError as error:
        return str(error)
    return None


def shows_sound_layout(original: Bundle, reference: Runtime) -> bool:
    """Whether a float16 GGUF file agrees with its model. A quantized model of that shape then needs no such check."""
    with suppress(MismatchError):
        longest = lost_window(original)
        compare_runtime(original, reference, _LAYOUT_TOLERANCE, longest=longest, compares_tokens=False)
        return True
    return False


def export_bundle(
    bundle: Bundle,
    export_format: str,
    path: Path,
    half: bool = True,
    replace: bool = False,
    has_sound_layout: bool = False,
) -> Export:
    """With `replace`, an earlier export at `path` gives way. The caller then holds a lock on its folder."""
    check_export(bundle, export_format)
    bundle.model.eval()
    is_onnx, data = export_format == "onnx", data_file(path.resolve())
    if is_onnx and not replace and data.exists():
        raise UserError(f"{data} already exists. Delete it, or export to another name.")
    with (atomic if replace else new_output)(path) as draft, _replacing(data) if is_onnx else nullcontext():
        write_and_compare = EXPORTERS[export_format].write_and_compare
        if has_sound_layout and export_format == "gguf":
            write_and_compare = functools.partial(_export_gguf, checks_layout=False)
        agreement = write_and_compare(bundle, draft, half)
    if agreement is None:
        log.warning("%s is written but not run, because llama-cpp-python is missing. %s", path, INSTALL_HINT)
    return Export(str(path), export_format, onnx_bytes(path) if is_onnx else size_on_disk(path), agreement)


@contextmanager
def _replacing(data: Path) -> Iterator[None]:
    """A graph names its data file, so that can be no draft. An earlier one is set aside until the new has passed."""
    earlier = data.with_name(f".{data.name}.earlier")
    if data.exists() and not earlier.exists():
        data.replace(earlier)
    try:
        yield
    except BaseException:
        remove(data)
        if earlier.exists():
            earlier.replace(data)
        raise
    remove(earlier)


def _check_hf(bundle: Bundle) -> None:
    (check_hub_encoder if has_hub_layout(bundle) else exported)(bundle)


def _export_hf(bundle: Bundle, folder: Path, _: bool) -> Agreement:
    if has_hub_layout(bundle):
        return write_and_compare_hub_encoder(bundle, folder)
    write_huggingface(bundle, folder)
    return compare_huggingface(bundle, folder)


def _export_gguf(bundle: Bundle, path: Path, half: bool, checks_layout: bool = True) -> Agreement | None:
    for remark in remarks_on_gguf(bundle):
        log.warning("%s", remark)
    if llama_cpp_installed():
        return _write_and_compare(
            bundle, path, half, write_gguf, LlamaRuntime, lost_window(bundle), checks_layout=checks_layout
        )
    write_gguf(bundle, path, half and _fits_half(bundle))
    return None


def _export_onnx(bundle: Bundle, path: Path, half: bool) -> Agreement:
    write = onnx_writer().write_onnx
    try:
        return _write_and_compare(bundle, path, half, write, OnnxRuntime)
    except MismatchError:
        if not (is_labeled(bundle.model.task) and record_of(bundle.model).quantized):
            raise
    log.warning(
        "This model's activations are too uneven for the fastest kernel, so the file takes a slower one"
    )
    # A text at a class boundary magnifies even this kernel's noise. Wrong codes would show at every length.
    exact = functools.partial(write, exact=True)
    return _write_and_compare(bundle, path, half, exact, OnnxRuntime, by_median=True)


def _fits_half(bundle: Bundle) -> bool:
    """Other layers make up for a huge one with tiny values, which float16 loses too. So it is all or none."""
    quantized = record_of(bundle.model).quantized  # GGUF's formats take only values within float16.
    for weight in weights_of(bundle.model).values():
        is_codes = isinstance(getattr(quantized.get(weight.name), "format", None), BlockFormat)
        if weight.parameter.ndim > 1 and not is_codes and beyond_half(weight):
            log.warning("%s has values beyond float16, so the file's floats are float32", weight.name)
            return False
    return True


def _write_and_compare(
    bundle: Bundle,
    path: Path,
    half: bool,
    write: Writer,
    open_file: Callable[[Path], Runtime],
    longest: int | None = None,
    by_median: bool = False,  # Of the lengths, for a quantized file. Its layout is held to the worst.
    checks_layout: bool = True,
) -> Agreement:
    def compare(file: Path, tolerance: float, shortest: int = 1, by_median: bool = False) -> Agreement:
        return compare_runtime(bundle, open_file(file), tolerance, shortest, longest, by_median)

    # The least difference can tip an activation to its next code, so such a model never agrees closely.
    quantizes_activations = any(isinstance(module, ActivationQuantizer) for module in bundle.model.modules())
    half = half and _fits_half(bundle)
    is_quantized = quantizes_activations or bool(record_of(bundle.model).quantized)

    def check_layout() -> None:
        """On a reference export, as quantization noise could hide a wrong layout. Float16 is mostly exact enough."""
        with tempfile.TemporaryDirectory(
            prefix=".reference-", dir=path.parent, ignore_cleanup_errors=True
        ) as scratch:
            reference = Path(scratch) / "reference"
            if is_quantized and half:
                write(bundle, reference, True, False)
                with suppress(MismatchError):
                    compare(reference, _LAYOUT_TOLERANCE)
                    return
                reference.unlink()
            write(bundle, reference, False, False)
            compare(reference, _LAYOUT_TOLERANCE)

    write(bundle, path, half, True)
    if not is_quantized:
        with suppress(MismatchError):
            return compare(path, _LAYOUT_TOLERANCE)
    if checks_layout and not quantizes_activations:
        check_layout()
    if is_quantized:
        # A pretrained model's first token has huge activations that cancel later, and not exactly in 8 bits.
        return compare(path, _QUANTIZED_TOLERANCE, shortest=2, by_median=by_median)
    try:
        return compare(path, _FLOAT_TOLERANCE)
    except MismatchError:
        if not half:
            raise
    log.warning(
        "This model's weights or activations are too large or small for float16, so the file is float32"
    )
    write(bundle, path, False, True)
    return compare(path, _FLOAT_TOLERANCE)


EXPORTERS = {
    "gguf": Exporter("model.gguf", check_gguf, _export_gguf),
    "onnx": Exporter("model.onnx", lambda bundle: onnx_writer().check_onnx(bundle), _export_onnx),
    "hf": Exporter("hf", _check_hf, _export_hf),
    "peft": Exporter("peft", check_peft, write_and_compare_peft),
    "npz": Exporter("model.npz", check_npz, lambda bundle, path, _: write_and_compare_npz(bundle, path)),
}
