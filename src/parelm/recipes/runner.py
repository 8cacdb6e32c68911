"""Runs a recipe from wherever its folder has got to: stages, exports, report."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parelm.core.devices import choose_device
from parelm.evaluation.scoring import token_limit
from parelm.recipes.corpus import prepare_corpus, splits_of
from parelm.recipes.finishing import finish_run
from parelm.recipes.rehearsal import rehearse
from parelm.recipes.run_folder import RunFolder
from parelm.recipes.schema import Recipe
from parelm.recipes.stage import StageRunner
from parelm.report.measuring import AUTO_BUDGET, REPORT_FORMAT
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
    splits = splits_of(recipe.data)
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
        finish_run(recipe, corpus, folder, device, report_tokens)
        return Run(out, REPORT_FORMAT.read(folder.report))
