"""`dist/`: the folder of a run that is shipped, in the hub's layout, with a model card and the base model's license."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from parelm.core.files import link, shell_line
from parelm.data.labeled.encoding import LabeledEncoder
from parelm.data.labeled.scheme import scheme_of
from parelm.data.task_spec import is_labeled
from parelm.exporters.gguf.task_models import suits_ollama
from parelm.exporters.hf import write_settings
from parelm.exporters.hub_encoder import write_description
from parelm.exporters.layout import exported
from parelm.exporters.local_paths import without_local_paths
from parelm.exporters.registry import MODELFILE, obstacle_to, onnx_writer
from parelm.exporters.scripts import has_scripts, write_scripts
from parelm.models.io.folder import Bundle
from parelm.models.io.origin import ORIGIN, Origin
from parelm.models.task_model import body_of
from parelm.report.model_card import model_card
from parelm.report.summary import FILE_FORMATS, Row
from parelm.runtimes.onnx import data_file
from parelm.tasks.headed.base import HeadedTask
from parelm.tasks.registry import task_named

DIST = "dist"
_SERVER_FLAGS = {"embeddings": " --embeddings", "rankings": " --reranking"}

Usage = dict[str, str]  # The commands that run a shipped model from its folder, by what they run it with.


def shipped_export(bundle: Bundle, exports: Sequence[Row]) -> Row | None:
    """The first file that has a layout of the hub's, or else the first file."""
    files = [export for export in exports if export["format"] in FILE_FORMATS]
    return min(files, key=lambda export: _writer(bundle, export["format"]) is None, default=None)


def write_dist(
    bundle: Bundle, file: Path, report: dict[str, Any], licenses: Sequence[Path], dist: Path
) -> None:
    """Writes nothing for a file that has no such layout."""
    bundle = without_local_paths(bundle)
    if (write := _writer(bundle, file.suffix[1:])) is None or (usage := write(bundle, file, dist)) is None:
        return
    for license_file in licenses:
        shutil.copyfile(license_file, dist / license_file.name)
    origin = body_of(bundle.model).config.model_dump().get("config", {}).get(ORIGIN)
    card = model_card(
        origin and Origin(**origin),
        report,
        usage,
        is_chat_model=bundle.model.task == "causal" and "chat_template" in bundle.tokenizer.settings,
        labels=_shown_labels(bundle),
        license_files=[license_file.name for license_file in licenses],
    )
    (dist / "README.md").write_text(card, encoding="utf-8")


def _shown_labels(bundle: Bundle) -> list[str]:
    task = task_named(bundle.model.task)
    return task.shown_labels(scheme_of(bundle.tokenizer)) if isinstance(task, HeadedTask) else []


def _writer(bundle: Bundle, export_format: str) -> Callable[[Bundle, Path, Path], Usage | None] | None:
    if export_format == "gguf":
        return _for_gguf
    if bundle.model.task == "causal":  # Only a model that transformers has a config for.
        return _for_causal_onnx if obstacle_to(bundle, "hf") is None else None
    # Only an encoder whose graph and tokenizer other programs can run as they ran the original's.
    is_usual = (
        is_labeled(bundle.model.task)
        and onnx_writer().is_traced(bundle)
        and (LabeledEncoder(bundle.tokenizer, bundle.context).reads_as_transformers or has_scripts(bundle))
    )
    return _for_encoder if is_usual else None


def _for_gguf(bundle: Bundle, file: Path, dist: Path) -> Usage:
    """Its Modelfile is the run's own, and is written with that."""
    dist.mkdir()
    link(file, dist / file.name)
    modelfile = Path(MODELFILE) if suits_ollama(bundle) else None
    return gguf_commands(bundle.model.task, "my-model", Path(file.name), modelfile)


def gguf_commands(task: str, name: str, file: Path, modelfile: Path | None) -> Usage:
    usage = {}
    if modelfile is not None:
        text = ' "Some text"' if task == "embeddings" else ""
        usage["In Ollama"] = f"ollama create {name} -f {shell_line(modelfile)} && ollama run {name}{text}"
    return usage | {"In llama.cpp": f"llama-server -m {shell_line(file)}{_SERVER_FLAGS.get(task, '')}"}


def _for_causal_onnx(bundle: Bundle, file: Path, dist: Path) -> Usage | None:
    from parelm.exporters.onnx.hub_decoder import hub_graph

    if (graph := hub_graph(file, "model.onnx_data")) is None:
        return None
    (dist / "onnx").mkdir(parents=True)
    (dist / "onnx/model.onnx").write_bytes(graph.SerializeToString())
    link(data_file(file) if data_file(file).is_file() else file, dist / "onnx/model.onnx_data")
    for_javascript = {"dtype": "fp32", "use_external_data_format": True}  # That dtype names model.onnx.
    write_settings(bundle, exported(bundle).config | {"transformers.js_config": for_javascript}, dist)
    return {
        "With parelm": "parelm generate onnx/model.onnx --prompt 'The river'",
        "In transformers.js": 'await pipeline("text-generation", process.cwd())',
    }


def _for_encoder(bundle: Bundle, file: Path, dist: Path) -> Usage:
    (dist / "onnx").mkdir(parents=True)
    link(file, dist / "onnx/model.onnx")
    write_description(bundle, dist)
    usage = {"With parelm, on a file of your texts": "parelm predict onnx/model.onnx --data texts.csv"}
    if not has_scripts(bundle):
        return usage
    write_scripts(bundle, dist)
    return usage | {
        "In Python": 'pip install onnxruntime tokenizers\npython predict.py "Some text"',
        "In Node": 'npm install onnxruntime-node @huggingface/tokenizers\nnode predict.js "Some text"',
    }
