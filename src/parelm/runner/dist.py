"""`dist/`: the folder of a run that is shipped, in the hub's layout, with a model card."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from parelm.core.files import atomic
from parelm.data.batch import is_annotation
from parelm.data.labeled.encoding import AnnotationEncoder
from parelm.exporters.hub_encoder import write_description
from parelm.exporters.registry import onnx_writer
from parelm.models.io.loading import load_bundle
from parelm.models.io.origin import ORIGIN, Origin
from parelm.models.task_model import body_of
from parelm.report.model_card import model_card

DIST = "dist"


def _for_onnx(model: Path, file: Path, report: dict[str, Any], dist: Path) -> bool:
    """Only an encoder whose graph and tokenizer other programs can run as they ran the original's."""
    if not is_annotation(report["stages"][-1]["task"]):
        return False
    bundle = load_bundle(model)
    if not (
        onnx_writer().is_traced(bundle)
        and AnnotationEncoder(bundle.tokenizer, bundle.context).reads_as_transformers
    ):
        return False
    origin = body_of(bundle.model).config.model_dump()["config"].get(ORIGIN)
    with atomic(dist) as draft:
        (draft / "onnx").mkdir(parents=True)
        _link(file, draft / "onnx/model.onnx")
        write_description(bundle, draft)
        (draft / "README.md").write_text(model_card(origin and Origin(**origin), report), encoding="utf-8")
    return True


# By export format. Each writes the folder from the model's folder, its exported file and the report, if it can.
_WRITERS: dict[str, Callable[[Path, Path, dict[str, Any], Path], bool]] = {"onnx": _for_onnx}


def write_dist(model: Path, run: Path, report: dict[str, Any]) -> bool:
    """For the first of the run's exports that has such a layout. Returns whether one has."""
    return any(
        _WRITERS[export["format"]](model, run / export["path"], report, run / DIST)
        for export in report["exports"]
        if export["format"] in _WRITERS
    )


def _link(file: Path, name: Path) -> None:
    """A hard link takes no room, and unlike a symbolic one it survives when the folder is copied or uploaded."""
    try:
        os.link(file, name)
    except OSError:  # The file system has none.
        shutil.copyfile(file, name)
