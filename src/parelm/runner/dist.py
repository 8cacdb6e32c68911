"""`dist/`: the folder of a run that is shipped, in the hub's layout, with a model card."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from parelm.core.files import atomic, link, remove
from parelm.data.labeled.encoding import LabeledEncoder
from parelm.data.task_spec import is_labeled
from parelm.exporters.gguf.modelfile import modelfile
from parelm.exporters.hf import write_settings
from parelm.exporters.hub_encoder import write_description
from parelm.exporters.layout import exported
from parelm.exporters.registry import obstacle_to, onnx_writer
from parelm.models.io.folder import Bundle
from parelm.models.io.origin import ORIGIN, Origin
from parelm.models.task_model import body_of
from parelm.report.model_card import model_card
from parelm.runtimes.onnx import data_file

DIST = "dist"


def _for_onnx(bundle: Bundle, file: Path, report: dict[str, Any], dist: Path) -> bool:
    """Only an encoder whose graph and tokenizer other programs can run as they ran the original's."""
    if (task := report["stages"][-1]["task"]) == "causal":
        return _for_causal_onnx(bundle, file, report, dist)
    if not is_labeled(task):
        return False
    if not (
        onnx_writer().is_traced(bundle)
        and LabeledEncoder(bundle.tokenizer, bundle.context).reads_as_transformers
    ):
        return False
    with atomic(dist) as draft:
        (draft / "onnx").mkdir(parents=True)
        link(file, draft / "onnx/model.onnx")
        write_description(bundle, draft)
        _write_card(bundle, report, draft)
    return True


def _for_causal_onnx(bundle: Bundle, file: Path, report: dict[str, Any], dist: Path) -> bool:
    """Only a model that transformers has a config for."""
    from parelm.exporters.onnx.hub_decoder import hub_graph

    if obstacle_to(bundle, "hf") is not None or (graph := hub_graph(file, "model.onnx_data")) is None:
        return False
    with atomic(dist) as draft:
        (draft / "onnx").mkdir(parents=True)
        (draft / "onnx/model.onnx").write_bytes(graph.SerializeToString())
        link(data_file(file) if data_file(file).is_file() else file, draft / "onnx/model.onnx_data")
        for_javascript = {"dtype": "fp32", "use_external_data_format": True}  # That dtype names model.onnx.
        write_settings(bundle, exported(bundle).config | {"transformers.js_config": for_javascript}, draft)
        _write_card(bundle, report, draft)
    return True


def _write_card(bundle: Bundle, report: dict[str, Any], folder: Path) -> None:
    origin = body_of(bundle.model).config.model_dump().get("config", {}).get(ORIGIN)
    (folder / "README.md").write_text(model_card(origin and Origin(**origin), report), encoding="utf-8")


def _for_gguf(bundle: Bundle, file: Path, report: dict[str, Any], dist: Path) -> bool:
    with atomic(dist) as draft:
        draft.mkdir()
        link(file, draft / file.name)
        if not (dist / "Modelfile").exists():  # People add a system message to it, and the model is the same.
            text = modelfile(bundle.tokenizer, file.name, bundle.context)
            (draft / "Modelfile").write_text(text, "utf-8", newline="")
        _write_card(bundle, report, draft)
    return True


# By export format. Each writes the folder from the model, its exported file and the report, if it can.
_WRITERS: dict[str, Callable[[Bundle, Path, dict[str, Any], Path], bool]] = {
    "gguf": _for_gguf,
    "onnx": _for_onnx,
}


def write_dist(bundle: Bundle, run: Path, report: dict[str, Any]) -> bool:
    """For the first of the run's exports that has such a layout. Returns whether one has."""
    dist = run / DIST
    # Those of other exports would lie under a card that is not theirs.
    for stale in ("model.gguf", "onnx/model.onnx", "onnx/model.onnx_data"):
        remove(dist / stale)
    return any(
        _WRITERS[export["format"]](bundle, run / export["path"], report, dist)
        for export in report["exports"]
        if export["format"] in _WRITERS
    )
