"""The export formats. Write, reload, compare: an export appears under its name only once it has passed."""

import functools
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from parelm.core.errors import UserError, suggest
from parelm.core.files import new_output, scratch_folder, size_on_disk
from parelm.data.task_spec import is_labeled
from parelm.exporters.distance import Distance
from parelm.exporters.gguf.source import SourceGguf, converter_remedy
from parelm.exporters.gguf.writer import check_gguf, lost_window, remarks_on_gguf, write_gguf
from parelm.exporters.hf import compare_huggingface, write_huggingface
from parelm.exporters.hub_encoder import check_hub_encoder, has_hub_layout, write_and_compare_hub_encoder
from parelm.exporters.layout import exported
from parelm.exporters.local_paths import without_local_paths
from parelm.exporters.npz import check_npz, write_and_compare_npz
from parelm.exporters.peft import check_peft, write_and_compare_peft
from parelm.exporters.verify import Agreement, SourceComparison, compare_runtime
from parelm.exporters.verify_codes import compare_codes, compare_codes_by_origin
from parelm.exporters.verify_tokens import MismatchError
from parelm.formats.blocks import BlockFormat
from parelm.layers.activation_quantizer import ActivationQuantizer
from parelm.models.io.folder import Bundle
from parelm.models.record import record_of
from parelm.models.weights import beyond_half, weights_of
from parelm.runtimes.base import Runtime
from parelm.runtimes.llamacpp import INSTALL_HINT, LlamaRuntime, llama_cpp_installed
from parelm.runtimes.llamacpp_pooled import open_gguf
from parelm.runtimes.onnx import OnnxRuntime, onnx_bytes

log = logging.getLogger(__name__)

MODELFILE = "Modelfile"  # Ollama's, beside a GGUF file.

ExportFormat = Literal["gguf", "onnx", "hf", "npz", "peft"]
# Takes a path, and whether floats are float16.
Writer = Callable[[Path, bool], None]

# Shares of the logits' spread. A runtime's own rounding is noise, which some sound models magnify many times. So faults
# are sought with that rounding turned off, and the file as it will run need only keep to a wider limit.
_LAYOUT_TOLERANCE = 0.005
_HALF_TOLERANCE = 0.02  # For weights in float16.
_NOISE_TOLERANCE = 0.15
_MOST_NOISE = 0.5  # For a file whose layout and every code are right. Unrelated logits differ by 1.4.


@dataclass(frozen=True)
class Export:
    path: str
    format: str
    bytes: int
    agreement: Agreement | None  # None if the runtime is not installed, so that the file was not run.
    distance: Distance | None = None  # From the source, if `weights` quantized it on the way.
    modelfile: str | None = None  # Ollama's, beside a GGUF file.
    task: str = "causal"


@dataclass(frozen=True)
class Exporter:
    name_in_run: str
    check: Callable[[Bundle], object]  # Raises UserError with the cause. The remedy is added here.
    write_and_compare: Callable[[Bundle, Path, bool], Agreement | None]


def onnx_writer() -> ModuleType:
    """Imported late, because onnx takes a second that most runs need not spend."""
    from parelm.exporters.onnx import writer

    return writer


def check_export(bundle: Bundle, export_format: str, model_name: str | None = None) -> None:
    """Raise UserError if this model or its tokenizer has no form in the format, and name the formats that do."""
    if export_format not in EXPORTERS:
        raise UserError(f"Unknown format '{export_format}'. {suggest(export_format, EXPORTERS)}")
    if (obstacle := obstacle_to(bundle, export_format)) is not None:
        possible = " or ".join(name for name in EXPORTERS if obstacle_to(bundle, name) is None)
        remedy = f"Export to {possible}." if possible else "Use its model folder."
        converting = converter_remedy(bundle, model_name) if export_format == "gguf" else None
        raise UserError(f"{obstacle} {remedy}" + (f" {converting}" if converting else ""))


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
    has_sound_layout: bool = False,
) -> Export:
    """`has_sound_layout` says that a model of the same shapes and tokenizer has passed in this format."""
    if not has_sound_layout:
        check_export(bundle, export_format)
    bundle.model.eval()
    with new_output(path) as draft:
        write_and_compare = EXPORTERS[export_format].write_and_compare
        if has_sound_layout and export_format == "gguf":
            write_and_compare = functools.partial(_export_gguf, checks_layout=False)
        # An adapter is of no use without the place of its base.
        public = bundle if export_format == "peft" else without_local_paths(bundle)
        agreement = write_and_compare(public, draft, half)
    if agreement is None:
        log.warning(
            "%s is written but not run, because llama-cpp-python is missing. %s", path.name, INSTALL_HINT
        )
    size = onnx_bytes(path) if export_format == "onnx" else size_on_disk(path)
    return Export(str(path), export_format, size, agreement, task=bundle.model.task)


def export_from_source(
    bundle: Bundle, original: Bundle, source: SourceGguf, unmatched_formats: Sequence[str], path: Path
) -> Export:
    """`bundle` is the `original`, quantized."""
    with new_output(path) as draft:
        source.write(bundle.model.eval(), unmatched_formats, draft)
        compare_codes_by_origin(bundle, draft, source)
        agreement = _compare_with_source(bundle, original, source.path, draft)
    return Export(str(path), "gguf", size_on_disk(path), agreement)


def _compare_with_source(bundle: Bundle, original: Bundle, source: Path, path: Path) -> Agreement | None:
    try:
        comparison = SourceComparison(original, LlamaRuntime(source))
    except UserError as error:  # The converter may well be newer than the installed llama.cpp.
        cause = (
            f"the llama.cpp of llama-cpp-python cannot load {source.name}" if llama_cpp_installed() else error
        )
        log.warning("The file is written but not run: %s", cause)
        return None
    try:
        comparison.compare_source(_NOISE_TOLERANCE)
    except MismatchError:
        log.warning(
            "In llama.cpp, %s itself predicts unlike the model, and the report counts that as a loss. Check that it "
            "was converted from these very weights",
            source.name,
        )
    return comparison.compare(bundle, LlamaRuntime(path), _MOST_NOISE)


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
    half, has_codes = half and _fits_half(bundle), bool(record_of(bundle.model).quantized)
    write_gguf(bundle, path, half)
    if has_codes:
        compare_codes(bundle, path)
    if not llama_cpp_installed():
        return None

    longest = lost_window(bundle)

    def compare(file: Path, tolerance: float, exact: bool = True, **options: Any) -> Agreement:
        return compare_runtime(bundle, open_gguf(file, exact), tolerance, longest=longest, **options)

    def write_floats(file: Path, in_half: bool) -> None:
        write_gguf(bundle, file, in_half, False)

    # A pretrained model's first token has huge activations that cancel later, and not exactly in 8 bits.
    as_it_runs = functools.partial(compare, path, exact=False, shortest=2 if has_codes else 1)
    if _quantizes_activations(bundle):
        return as_it_runs(_NOISE_TOLERANCE, shortest=2)
    if not has_codes:
        with suppress(MismatchError):
            return as_it_runs(_LAYOUT_TOLERANCE)
        _settle_floats(path, half, write_floats, compare)
        return as_it_runs(_MOST_NOISE, pooled=True)
    if checks_layout:
        _check_reference(path, half, write_floats, compare)
    with suppress(MismatchError):
        return as_it_runs(_NOISE_TOLERANCE)
    compare_codes(bundle, path, weights=None)
    return as_it_runs(_MOST_NOISE, pooled=True)


def _export_onnx(bundle: Bundle, path: Path, half: bool) -> Agreement:
    write, half = functools.partial(onnx_writer().write_onnx, bundle), half and _fits_half(bundle)

    def compare(file: Path, tolerance: float, **options: Any) -> Agreement:
        return compare_runtime(bundle, OnnxRuntime(file), tolerance, **options)

    def write_with_float_products(file: Path, in_half: bool) -> None:
        write(file, in_half, True, True)
        _multiply_in_floats(file)

    write(path, half, True)
    if _quantizes_activations(bundle):
        return compare(path, _NOISE_TOLERANCE, shortest=2)
    if not record_of(bundle.model).quantized:
        with suppress(MismatchError):
            return compare(path, _LAYOUT_TOLERANCE)
        return _settle_floats(path, half, write, compare)
    # It has the file's own codes, so one check shows both a wrong layout and a wrong code.
    _check_reference(path, half, write_with_float_products, compare)
    has_kernel_by_row = is_labeled(bundle.model.task)
    with suppress(MismatchError):
        return compare(path, _NOISE_TOLERANCE, shortest=2, pooled=not has_kernel_by_row)
    log.warning(
        "This model's activations are too uneven for the fastest kernel, so the file takes a slower one"
    )
    if has_kernel_by_row:
        write(path, half, True, True)
        with suppress(MismatchError):
            return compare(path, _NOISE_TOLERANCE, shortest=2, pooled=True)
    _multiply_in_floats(path)
    return compare(path, _NOISE_TOLERANCE)


def _multiply_in_floats(path: Path) -> None:
    """The file keeps its codes, and ONNX Runtime no longer quantizes the activations that meet them."""
    import onnx

    model = onnx.load(path, "protobuf", load_external_data=False)
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    path.write_bytes(model.SerializeToString())


def _quantizes_activations(bundle: Bundle) -> bool:
    """The least difference can tip an activation to its next code, so such a model never agrees closely."""
    return any(isinstance(module, ActivationQuantizer) for module in bundle.model.modules())


def _fits_half(bundle: Bundle) -> bool:
    """Other layers make up for a huge one with tiny values, which float16 loses too. So it is all or none."""
    quantized = record_of(bundle.model).quantized  # GGUF's formats take only values within float16.
    for weight in weights_of(bundle.model).values():
        is_codes = isinstance(getattr(quantized.get(weight.name), "format", None), BlockFormat)
        if weight.parameter.ndim > 1 and not is_codes and beyond_half(weight):
            log.warning("%s has values beyond float16, so the file's floats are float32", weight.name)
            return False
    return True


def _check_reference(
    path: Path, half: bool, write: Writer, compare: Callable[[Path, float], Agreement]
) -> None:
    """On a temporary file beside `path`, which runs without noise. Float16 is mostly exact enough."""
    with scratch_folder(path.parent) as scratch:
        if half:
            write(scratch / "half", True)
            with suppress(MismatchError):
                compare(scratch / "half", _LAYOUT_TOLERANCE)
                return
            (scratch / "half").unlink()
        write(scratch / "full", False)
        compare(scratch / "full", _LAYOUT_TOLERANCE)


def _settle_floats(
    path: Path, half: bool, write: Writer, compare: Callable[[Path, float], Agreement]
) -> Agreement:
    """For a file of floats that is some way off. If the fault is float16's alone, it may be written again."""
    if half:
        _check_reference(path, False, write, compare)
        with suppress(MismatchError):
            return compare(path, _HALF_TOLERANCE)
        log.warning(
            "This model's weights or activations are too large or small for float16, so the file is float32"
        )
        write(path, False)
    return compare(path, _LAYOUT_TOLERANCE)


EXPORTERS = {
    "gguf": Exporter("model.gguf", check_gguf, _export_gguf),
    "onnx": Exporter("model.onnx", lambda bundle: onnx_writer().check_onnx(bundle), _export_onnx),
    "hf": Exporter("hf", _check_hf, _export_hf),
    "peft": Exporter("peft", check_peft, write_and_compare_peft),
    "npz": Exporter("model.npz", check_npz, lambda bundle, path, _: write_and_compare_npz(bundle, path)),
}
