"""What follows a run's last stage: its model folder, its exports and its report."""

import copy
import functools
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from parelm.core.errors import RunError
from parelm.core.files import atomic, link, read_json, write_text
from parelm.data.labeled.annotation import comes_from_checkpoint
from parelm.data.sources.python_reference import write_python_reference
from parelm.data.sources.splits import Split, find_scoring_split
from parelm.data.stores.examples import ExampleStore
from parelm.data.stores.tokens import Writing, write_store
from parelm.data.tokenizers.base import Tokenizer
from parelm.exporters.gguf.writer import write_gguf
from parelm.exporters.registry import EXPORTERS, export_bundle, obstacle_to, onnx_writer
from parelm.exporters.verify_tokens import MismatchError
from parelm.models.io.folder import Bundle
from parelm.models.io.loading import load_bundle, load_task, load_to_read
from parelm.recipes.schema import Recipe
from parelm.report.measuring import OTHER_TOKENS, REPORT_FORMAT, STREAMING_ROOM, Measurer, Subject
from parelm.report.page import render_page
from parelm.runner.corpus import Corpus, keeps_base_frozen, streams_weights
from parelm.runner.dist import DIST, write_dist
from parelm.runner.run_folder import FACTS_FILE, RunFolder
from parelm.runtimes.onnx import data_file


def finish_run(
    recipe: Recipe, corpus: Corpus, folder: RunFolder, device: torch.device, max_tokens: int | None
) -> None:
    if not folder.model.is_dir():
        with atomic(folder.model) as draft:
            shutil.copytree(folder.stage(recipe.stages[-1].name), draft, copy_function=link)
    exports = _export(recipe, folder)
    _check_budget(recipe, folder, exports)
    originals, stages = _subjects(recipe, folder, corpus.tokenizer)
    with tempfile.TemporaryDirectory(prefix="parelm-", ignore_cleanup_errors=True) as scratch:
        stores, is_causal = dict(corpus.held_out), load_task(folder.model) == "causal"
        # Its score is in bits per byte, which only a causal model has.
        other_name, other = _other_text(recipe, Path(scratch)) if is_causal else (None, None)
        if other is not None:
            stores["other"] = write_store(
                Path(scratch) / "tokens", other, corpus.tokenizer, Writing(enough_tokens=OTHER_TOKENS)
            )
        # Timing needs the model as it will be used, merged and in float32.
        frozen = not recipe.report.speed and all(keeps_base_frozen(recipe, stage) for stage in recipe.stages)
        measurer = Measurer(
            stores,
            corpus.tokenizer,
            max_tokens,
            device,
            Path(scratch),
            recipe.report.beams,
            frozen,
            streams_weights(recipe),
        )
        report = measurer.report(
            originals, stages, exports, recipe.report.speed, functools.partial(_unquantized, folder)
        )
    report |= {"other_text": other_name, "budget": recipe.budget and recipe.budget.model_dump()}
    report |= {"quick": True} if recipe.report.quick else {}
    labeled = [
        name for name, store in stores.items() if isinstance(store, ExampleStore) and store.is_model_labeled
    ]
    if labeled:
        report["model_labeled"] = dict.fromkeys(labeled, recipe.data.labeled_by)
    if write_dist(folder.model, folder.path, report):
        dist = folder.path / DIST
        files = sorted(file.relative_to(dist).as_posix() for file in dist.rglob("*") if file.is_file())
        report |= {"dist": DIST, "dist_files": files}
    write_text(
        folder.path / "report.html",
        render_page(folder.path.resolve().name, report, folder.path / "metrics.jsonl"),
    )
    REPORT_FORMAT.write(folder.report, report)  # Last, because it marks the run as finished.
    if not recipe.checkpoint.outlast_the_run:
        for leftover in (folder.checkpoints, *folder.data.glob("teacher-*")):
            shutil.rmtree(leftover, ignore_errors=True)


@contextmanager
def _unquantized(folder: RunFolder, bundle: Bundle, export_format: str) -> Iterator[Path | None]:
    """On the run's disk, as the system's temporary folder may be small."""
    if obstacle_to(bundle, export_format) is not None:
        yield None
        return
    path = folder.path / f".original.{export_format}"
    try:
        if export_format == "gguf":
            write_gguf(bundle, path)
        else:  # ONNX Runtime computes in float32.
            on_cpu = (
                bundle
                if bundle.model.device.type == "cpu"
                else replace(bundle, model=copy.deepcopy(bundle.model).cpu())
            )
            onnx_writer().write_onnx(on_cpu, path, half=False)
        yield path
    finally:
        with suppress(OSError):  # Windows cannot delete a file that is still mapped.
            path.unlink()
            data_file(path).unlink()


def _export(recipe: Recipe, folder: RunFolder) -> list[dict[str, Any]]:
    def opened(kind: str) -> Bundle:
        if kind != "gguf":
            return load_bundle(folder.model)
        return load_to_read(folder.model, STREAMING_ROOM if streams_weights(recipe) else None)

    try:
        return [
            asdict(export_bundle(opened(kind), kind, folder.path / EXPORTERS[kind].name_in_run, replace=True))
            for kind in dict.fromkeys(recipe.export)
        ]
    except MismatchError as error:
        remedy = folder.command("export=[]")
        raise RunError(f"{error} The model is saved. For its report, run: {remedy}") from error


def _check_budget(recipe: Recipe, folder: RunFolder, exports: list[dict[str, Any]]) -> None:
    for export in exports:
        if recipe.budget and export["format"] not in ("hf", "peft") and export["bytes"] > recipe.budget.size:
            remedy = folder.command(f"budget.size={export['bytes']}")
            raise RunError(
                f"{export['path']} has {export['bytes']:,} bytes, and budget.size is {recipe.budget.size:,}. "
                f"Lower gptq.size in a new run, or accept the file with: {remedy}"
            )


def _subjects(recipe: Recipe, folder: RunFolder, tokenizer: Tokenizer) -> tuple[list[Subject], list[Subject]]:
    originals: dict[str, Subject] = {}
    stages = []
    for index, stage in enumerate(recipe.stages):
        sources = [
            name for name in (recipe.start_of(index), *stage.objective.models()) if isinstance(name, str)
        ]
        if stage.head is not None:  # A body has no head to be scored with.
            sources = [
                name
                for name in sources
                if name in recipe.stage_names
                or load_task(name, comes_from_checkpoint(tokenizer)) == stage.head.task
            ]
        path, context = folder.stage(stage.name), recipe.context_of(stage)
        for source in sources:
            if source not in recipe.stage_names:
                originals.setdefault(source, Subject(source, source, context))
        parent = stage.compare_with or next(iter(sources), None)
        stages.append(Subject(stage.name, path, context, parent, read_json(path / FACTS_FILE)))
    return list(originals.values()), stages


def _other_text(recipe: Recipe, scratch: Path) -> tuple[str | None, Split | None]:
    """A model that came already trained has something to forget, so it is scored on other text by default."""
    if recipe.report.other_text:
        return Path(recipe.report.other_text).name, find_scoring_split(recipe.report.other_text)
    if recipe.outside_models() and recipe.report.other_text is None:
        return "Python's language reference", Split((write_python_reference(scratch),))
    return None, None
