"""Runs a recipe from wherever its folder has got to: stages, exports, report."""

import logging
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from parelm.core.devices import choose_device
from parelm.core.errors import RunError
from parelm.core.files import atomic, read_json
from parelm.evaluation.scoring import token_limit
from parelm.exporters.comparison import MismatchError
from parelm.exporters.exporting import NAMES_IN_RUN, export_bundle
from parelm.models.folder import read_folder
from parelm.recipes.corpus import Corpus, prepare_corpus, splits_of
from parelm.recipes.rehearsal import rehearse
from parelm.recipes.run_folder import RunFolder
from parelm.recipes.schema import Recipe
from parelm.recipes.stage import FACTS_FILE, StageRunner
from parelm.report.measuring import AUTO_BUDGET, REPORT_FORMAT, Measurer, Subject
from parelm.training.precision import choose_precision

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A finished run: its folder, and the contents of its report.json."""

    folder: Path
    report: dict[str, Any]

    def __fspath__(self) -> str:
        return str(self.folder)


def run_recipe(recipe: Recipe, out: Path) -> Run:
    device = choose_device(recipe.device)
    choose_precision(recipe.precision, device)
    splits = splits_of(recipe)
    inputs = {name: split.fingerprint() for name, split in splits.items()}
    folder = RunFolder(out)
    with folder.claimed():
        if folder.begun:
            folder.check_recipe(recipe)
            folder.check_inputs(inputs, of="text")
            if folder.has_finished(recipe):
                log.info("The run in %s has already finished", out)
                return Run(out, REPORT_FORMAT.read(folder.report))
        corpus = prepare_corpus(recipe, splits, folder.data)
        rehearsal = rehearse(recipe, corpus)
        if folder.begun:
            folder.check_inputs(rehearsal.fingerprints, of="model")
        folder.begin(recipe, inputs, rehearsal.fingerprints)

        report_tokens = token_limit(recipe.report.max_tokens, rehearsal.most_parameters, AUTO_BUDGET)
        stages = StageRunner(recipe, corpus, folder, device, report_tokens)
        for index, name in enumerate(recipe.stage_names):
            if not folder.stage(name).is_dir():
                stages.run(index)
        _finish(recipe, corpus, folder, device, report_tokens)
        return Run(out, REPORT_FORMAT.read(folder.report))


def _finish(
    recipe: Recipe, corpus: Corpus, folder: RunFolder, device: torch.device, max_tokens: int | None
) -> None:
    if not folder.model.is_dir():
        with atomic(folder.model) as draft:
            shutil.copytree(folder.stage(recipe.stages[-1].name), draft)
    try:
        exports = [
            asdict(export_bundle(read_folder(folder.model), kind, folder.path / NAMES_IN_RUN[kind]))
            for kind in dict.fromkeys(recipe.export)
        ]
    except MismatchError as error:
        raise RunError(f"{error} The model is saved. For its report, run again with 'export=[]'.") from error
    originals: dict[str, Subject] = {}
    stages = []
    for index, stage in enumerate(recipe.stages):
        sources = [
            each for each in (recipe.start_of(index), *stage.objective.models()) if isinstance(each, str)
        ]
        path, context = folder.stage(stage.name), recipe.context_of(stage)
        for source in sources:
            if source not in recipe.stage_names:
                originals.setdefault(source, Subject(source, source, context))
        parent = stage.compare_with or next(iter(sources), None)
        stages.append(Subject(stage.name, path, context, parent, read_json(path / FACTS_FILE)))
    measurer = Measurer(corpus.held_out, max_tokens, device)
    REPORT_FORMAT.write(
        folder.report, measurer.report([*originals.values()], stages, exports, recipe.report.speed)
    )
