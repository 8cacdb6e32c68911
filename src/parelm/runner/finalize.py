"""What follows a run's last stage: its model folder, its exports and its report."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from parelm.compression.stack import sharing_weights
from parelm.core.errors import RunError
from parelm.core.files import StrPath, read_json, scratch_folder
from parelm.data.labeled.scheme import comes_from_checkpoint
from parelm.data.sources.python_reference import write_python_reference
from parelm.data.sources.splits import Split, find_scoring_split
from parelm.data.stores.examples import ExampleStore
from parelm.data.stores.tokens import Writing, write_store
from parelm.data.tokenizers.base import Tokenizer
from parelm.exporters.gguf.modelfile import modelfile, modelfile_of
from parelm.exporters.gguf.source import SourceGguf
from parelm.exporters.gguf.writer import write_gguf
from parelm.exporters.registry import (
    EXPORTERS,
    MODELFILE,
    Export,
    export_bundle,
    export_from_source,
    obstacle_to,
    onnx_writer,
    shows_sound_layout,
)
from parelm.exporters.verify_tokens import MismatchError
from parelm.models.io.adapter_folder import adapter_in
from parelm.models.io.folder import Bundle
from parelm.models.io.loading import (
    load_bundle,
    load_for_run,
    load_frozen,
    load_lazily,
    load_task,
    own_folder,
)
from parelm.models.io.weight_store import read_whole, reads_on_demand
from parelm.models.record import tuning_of
from parelm.models.weights import count_parameters
from parelm.recipes.schema import Recipe
from parelm.report.baselines import bag_of_words, trivial_baselines
from parelm.report.measuring import OTHER_TOKENS, REPORT_FORMAT, Measurer, Subject
from parelm.report.page import render_page
from parelm.report.summary import FILE_FORMATS, original_of, result_of
from parelm.report.verdict import POOR, general_remedy, has_trained, judge
from parelm.runner.command import Command, Originals
from parelm.runner.corpus import Corpus, keeps_base_frozen, streams_weights
from parelm.runner.dist import DIST, shipped_export, write_dist
from parelm.runner.license_files import license_files
from parelm.runner.run_folder import FACTS_FILE, RunFolder
from parelm.runner.stage import PASSED_ON
from parelm.runtimes.base import Runtime
from parelm.runtimes.llamacpp import LlamaRuntime, llama_cpp_installed
from parelm.runtimes.opening import open_runtime
from parelm.teacher.provenance import provenance

# Bytes, for the models that are held whole where the others read their weights on demand.
_STREAMING_ROOM = 2e8


def finish_run(
    recipe: Recipe,
    corpus: Corpus,
    folder: RunFolder,
    device: torch.device,
    max_tokens: int | None,
    command: Command,
) -> None:
    originals, stages = _subjects(recipe, folder, corpus.tokenizer)
    models = _Models(recipe, corpus.tokenizer, command.originals, stages[-1].source, device)
    source = None
    if recipe.source_gguf is not None and "gguf" in recipe.export:
        source = command.originals.source_gguf(recipe.source_gguf.file, recipe.outside_models()[0])
    with (
        scratch_folder(folder.path) as scratch,  # The system's temporary folder may be too small for a model.
        closing(_ReferenceExports(scratch, source)) as references,
        ThreadPoolExecutor(1) as background,
    ):
        # The hub may be slow to answer.
        licenses = (
            background.submit(license_files, recipe) if set(FILE_FORMATS) & set(recipe.export) else None
        )
        exports = _export(recipe, folder, models, references, source)
        _check_budget(recipe, folder, exports)
        stores, is_causal = dict(corpus.held_out), load_task(folder.model) == "causal"
        # Its score is in bits per byte, which only a causal model has.
        other_name, other = _other_text(recipe, scratch) if is_causal else (None, None)
        if other is not None:
            writing = Writing(enough_tokens=min(OTHER_TOKENS, max_tokens or OTHER_TOKENS))
            stores["other"] = write_store(scratch / "tokens", other, corpus.tokenizer, writing)
        measurer = Measurer(recipe.report, stores, corpus.tokenizer, max_tokens, device, scratch, models.open)
        shipped = shipped_export(models.result(), exports)
        report = measurer.report(originals, stages, exports, shipped, references.open, command.check)
    report |= {"other_text": other_name, "budget": recipe.budget and recipe.budget.model_dump()}
    report |= {"quick": True} if recipe.report.quick else {}
    labeled = [
        name for name, store in stores.items() if isinstance(store, ExampleStore) and store.is_model_labeled
    ]
    if labeled:
        report["model_labeled"] = dict.fromkeys(labeled, recipe.data.labeled_by)
    if not labeled:
        held_out = {name: getattr(recipe.data, name) for name in corpus.held_out}
        report |= provenance(recipe.data.path, held_out, recipe.data)
    if corpus.held_out["valid"].checksum == corpus.train.checksum:
        report["valid_is_training_data"] = True
    report["learned_from_data"] = _has_learned_from_data(recipe, folder)
    if original_of(report) is None or (recipe.budget is None and has_trained(report["stages"])):
        vocabulary = corpus.tokenizer.vocab_size
        report["baselines"] = trivial_baselines(result_of(report), corpus.train, corpus.held_out, vocabulary)
    if rivals := bag_of_words(result_of(report), corpus.train, corpus.held_out):
        report["baselines"] = rivals
    report["verdict"] = judge(report)
    if report["verdict"]["outcome"] in POOR:
        report["verdict"]["remedy"] = (command.remedy or general_remedy)(report)
    report |= _ship(models.result(), folder, report, licenses.result() if licenses else [], source)
    page = render_page(folder.path.resolve().name, report, folder.path / "metrics.jsonl")
    folder.outputs.write_text(folder.path / "report.html", page)
    REPORT_FORMAT.write(folder.report, report)  # Last, because it marks the run as finished.


def _has_learned_from_data(recipe: Recipe, folder: RunFolder) -> bool:
    """Calibration counts too, and so does an earlier run that made the original. Self-generated text does not."""
    estimate = recipe.budget and not recipe.budget.replay and recipe.budget.estimate
    is_generated = (
        estimate
        and estimate.own_text_tokens
        and Path(recipe.data.path or "").parent == folder.path.absolute()
    )
    return not is_generated or any(
        own_folder(source) or adapter_in(source) for source in recipe.outside_models()
    )


def _ship(
    bundle: Bundle, folder: RunFolder, report: dict[str, Any], licenses: list[Path], source: SourceGguf | None
) -> dict[str, Any]:
    """Writes the Modelfile and dist/, and returns what the report says of them."""
    gguf = EXPORTERS["gguf"].name_in_run
    text = ""
    if source is not None:
        text = modelfile(bundle.tokenizer, gguf, source.context or bundle.context)
    elif any(export["name"] == gguf for export in report["exports"]):
        text = modelfile_of(bundle, gguf)
    if text:
        folder.outputs.write_text(folder.path / MODELFILE, text)
    else:
        folder.outputs.remove(folder.path / MODELFILE)
    with folder.outputs.writing(folder.path / DIST) as draft:
        if report["shipped"] is not None:
            write_dist(bundle, folder.path / report["shipped"], report, licenses, draft)
        if report["shipped"] == gguf and text:
            (draft / MODELFILE).write_text(text, "utf-8", newline="")
        files = sorted(file.relative_to(draft).as_posix() for file in draft.rglob("*") if file.is_file())
    return {"dist": DIST, "dist_files": files} if files else {}


class _Models:
    """Opens what the exports and the report read. The last stage's model is opened once for all of them."""

    def __init__(
        self, recipe: Recipe, tokenizer: Tokenizer, originals: Originals, last: StrPath, device: torch.device
    ) -> None:
        self._tokenizer, self._originals, self._last = tokenizer, originals, last
        self._outside, self._result, self._base = recipe.outside_models(), list[Bundle](), list[Bundle]()
        # Timing needs the model as it will be used, merged and in float32.
        self._frozen = not recipe.report.speed and all(
            keeps_base_frozen(recipe, stage) for stage in recipe.stages
        )
        self._streams = streams_weights(recipe) or not (recipe.report.each_stage or self._frozen)
        self._room = _STREAMING_ROOM if device.type == "cpu" else 0  # A GPU keeps them as they are stored.
        self._opened = dict[StrPath, Bundle]()

    def result(self) -> Bundle:
        """Whole, or on demand, but with any adapter merged."""
        if not self._result:
            self._result.append(load_bundle(self._last) if self._frozen else self._load(self._last))
        return self._result[0]

    def open(self, source: StrPath) -> Bundle:
        if source == self._last and not self._frozen:
            return self.result()
        if source not in self._outside:
            return self._load(source)
        if source not in self._opened:
            self._opened[source] = self._load(source)
        return self._opened[source]

    def _load(self, source: StrPath) -> Bundle:
        if comes_from_checkpoint(self._tokenizer):
            return load_for_run(source, self._tokenizer)
        if self._streams:
            is_outside = os.fspath(source) in self._outside
            bundle = (self._originals.open if is_outside else load_lazily)(source, fine_tuned=False)
            if 4 * count_parameters(bundle.model) <= self._room:
                read_whole(bundle.model)
                self._room -= 4 * count_parameters(bundle.model)
            return bundle
        return self._on_shared_base(source) if self._frozen else load_for_run(source, self._tokenizer)

    def _on_shared_base(self, source: StrPath) -> Bundle:
        """The stages are adapters, and share one copy of their base, in its stored precision."""
        shared = [
            replace(base, model=sharing_weights(base.model)) for base in self._base if adapter_in(source)
        ]
        bundle = load_frozen(source, *shared)
        tuning = tuning_of(bundle.model)
        if not self._base and tuning.base is not None and tuning.adapter is None:
            self._base.append(bundle)
        return bundle


class _ReferenceExports:
    """The first model as a file of floats, written once for each format."""

    def __init__(self, scratch: Path, source: SourceGguf | None) -> None:
        self._scratch, self._source, self._opened = scratch, source, dict[str, Runtime | None]()

    def open(self, bundle: Bundle, export_format: str) -> Runtime | None:
        if export_format == "gguf" and self._source is not None:
            return LlamaRuntime(self._source.path)
        if export_format not in self._opened:
            self._opened[export_format], path = None, self._scratch / f"original.{export_format}"
            if obstacle_to(bundle, export_format) is not None:
                return None
            if export_format == "gguf":
                write_gguf(bundle, path)
            else:  # ONNX Runtime computes in float32.
                is_at_hand = bundle.model.device.type == "cpu"
                on_cpu = bundle if is_at_hand else replace(bundle, model=copy.deepcopy(bundle.model).cpu())
                onnx_writer().write_onnx(on_cpu, path, half=False)
            self._opened[export_format] = open_runtime(path)
        return self._opened[export_format]

    def close(self) -> None:
        """Windows cannot delete a file that is still mapped."""
        self._opened.clear()


def _export(
    recipe: Recipe,
    folder: RunFolder,
    models: _Models,
    references: _ReferenceExports,
    source: SourceGguf | None,
) -> list[dict[str, Any]]:
    def write(kind: str, path: Path) -> Export:
        bundle, has_sound_layout, outside = models.result(), False, recipe.outside_models()
        if kind != "gguf" and (reads_on_demand(bundle.model) or adapter_in(folder.model)):
            bundle = load_bundle(folder.model)
        if kind == "gguf" and source is not None and recipe.source_gguf is not None:
            return export_from_source(
                bundle, models.open(outside[0]), source, recipe.source_gguf.unmatched, path
            )
        # Quantizing changes no shape, so the file that is timed as the original can show the layout too.
        if kind == "gguf" and streams_weights(recipe) and len(outside) == 1 and llama_cpp_installed():
            original = models.open(outside[0])
            reference = references.open(original, kind)
            has_sound_layout = reference is not None and shows_sound_layout(original, reference)
        return export_bundle(bundle, kind, path, has_sound_layout=has_sound_layout)

    def export(kind: str) -> dict[str, Any]:
        with folder.outputs.writing(path := folder.path / EXPORTERS[kind].name_in_run) as draft:
            written = asdict(write(kind, draft))
        return {key: written[key] for key in ("format", "bytes", "agreement")} | {"path": str(path)}

    try:
        return list(map(export, dict.fromkeys(recipe.export)))
    except MismatchError as error:
        remedy = folder.command("export=[]")
        raise RunError(f"{error} The model is saved. For its report, run: {remedy}") from error


def _check_budget(recipe: Recipe, folder: RunFolder, exports: list[dict[str, Any]]) -> None:
    for export in exports:
        if recipe.budget and export["format"] not in ("hf", "peft") and export["bytes"] > recipe.budget.size:
            remedy = folder.command(f"budget.size={export['bytes']}")
            raise RunError(
                f"{export['path']} has {export['bytes']:,} bytes, and the limit is {recipe.budget.size:,}. "
                f"Ask for a smaller size with a new --out, or accept the file with: {remedy}"
            )


def _subjects(recipe: Recipe, folder: RunFolder, tokenizer: Tokenizer) -> tuple[list[Subject], list[Subject]]:
    originals: dict[str, Subject] = {}
    stages, held = [], dict[str | None, str]()  # The latter, by the stages that did not run.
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
        if PASSED_ON in (facts := read_json(path / FACTS_FILE)):
            held[stage.name] = facts[PASSED_ON]
            continue
        for source in sources:
            if source not in recipe.stage_names:
                originals.setdefault(source, Subject(source, source, context))
        parent = stage.compare_with or next(iter(sources), None)
        stages.append(Subject(stage.name, path, context, held.get(parent, parent), facts))
    return list(originals.values()), stages


def _other_text(recipe: Recipe, scratch: Path) -> tuple[str | None, Split | None]:
    """A model that came already trained has something to forget, so it is scored on other text by default."""
    if recipe.report.other_text:
        return Path(recipe.report.other_text).name, find_scoring_split(recipe.report.other_text)
    if recipe.outside_models() and recipe.report.other_text is None:
        return "Python's language reference", Split((write_python_reference(scratch),))
    return None, None
