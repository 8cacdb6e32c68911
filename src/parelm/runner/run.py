"""Runs a recipe from wherever its folder has got to: stages, exports, report."""

import gc
import logging
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from parelm.core.allocator import release_memory
from parelm.core.devices import require_sound
from parelm.core.errors import UserError
from parelm.core.group import ALONE, Group
from parelm.data.chat.encoding import marked
from parelm.data.stores.examples import ExampleStore
from parelm.data.stores.tokens import Writing
from parelm.data.tokenizers.base import Tokenizer
from parelm.evaluation.perplexity import token_limit
from parelm.recipes.loading import load_recipe
from parelm.recipes.schema import Recipe
from parelm.report.measuring import AUTO_BUDGET, QUICK_TOKENS, REPORT_FORMAT
from parelm.runner.command import Command
from parelm.runner.corpus import Corpus, Sources
from parelm.runner.finalize import finish_run
from parelm.runner.fingerprints import changed_input, changed_weights, fingerprints_of
from parelm.runner.preflight import preflight
from parelm.runner.run_folder import RunFolder
from parelm.runner.stage import StageRunner
from parelm.training.distributed.launching import backend_for, device_for, launched_group, local_group
from parelm.training.precision import choose_precision

log = logging.getLogger(__name__)

_LARGE_MODEL = 50_000_000  # Parameters.


@dataclass(frozen=True)
class Run:
    """A finished run: its folder, and the contents of its report.json."""

    folder: Path
    report: dict[str, Any]
    in_first_process: bool = True  # Rank zero. Under torchrun all ranks get the run, and one should act.

    def __fspath__(self) -> str:
        return str(self.folder)


@dataclass(frozen=True)
class Job:
    """What rank zero tells the others, once the data is tokenized and the preflight has passed."""

    recipe: dict[str, Any]
    out: Path
    places: dict[str, Path]
    report_tokens: int | None
    stages: list[int]  # Those that are still to be trained.
    is_large: bool


def run_recipe(recipe: Recipe, out: Path, command: Command) -> Run:
    with RunFolder(out).withdrawing(), launched_group(recipe.device, recipe.parallel) as group:
        folders = sorted(set(group.gather(str(out.absolute()))))
        if len(folders) == 1:
            return run_in_group(recipe, out, group, command)
        if len(folders) < group.size:
            raise UserError(
                f"--out is {folders[0]} on one machine and {folders[1]} on another. Give all one path."
            )
    log.warning("The processes were given different --out folders, so each makes a run of its own")
    return run_in_group(recipe, out, ALONE, command)


def run_in_group(recipe: Recipe, out: Path, group: Group, command: Command) -> Run:
    """Rank zero holds the folder, prepares the data and makes the report. All of them train."""
    processes = recipe.parallel.processes if group.size == 1 else group.size
    last_rank = processes - 1 if group.size == 1 else group.local_rank
    device_for(recipe.device, recipe.parallel, processes, last_rank)
    device = device_for(recipe.device, recipe.parallel, processes, group.local_rank)
    choose_precision(recipe.precision, device)
    if processes > group.size and '"__main__:' in recipe.model_dump_json():
        raise UserError("Worker processes cannot import a part from your script. Move it into a module.")
    folder = RunFolder(out)
    recipe = folder.repeated(recipe, command.typed) if group.is_rank_zero else recipe
    with ExitStack() as held:
        job = group.on_rank_zero(lambda: _begin(recipe, folder, processes, held, command))
        if job is None:
            log.info("The run in %s has already finished", out)
        else:
            if group.size == processes or not job.stages:
                train_stages(job, group, recipe, command)
            else:
                with local_group(
                    processes, backend_for(device, recipe.parallel), "parelm.runner.worker"
                ) as local:
                    train_stages(job, local, recipe, command)
            group.on_rank_zero(lambda: folder.end_training(recipe))
            group.on_rank_zero(
                lambda: finish_run(recipe, Corpus.at(job.places), folder, device, job.report_tokens, command)
            )
        return Run(out, group.on_rank_zero(lambda: REPORT_FORMAT.read(folder.report)), group.is_rank_zero)


def _begin(
    recipe: Recipe, folder: RunFolder, processes: int, held: ExitStack, command: Command
) -> Job | None:
    as_begun = recipe.model_copy(update={"data": recipe.data.under_rules(folder.reading_rules)})
    sources = Sources(as_begun, folder.began_as_text)
    text = sources.fingerprints()
    held.enter_context(folder.claimed())
    if begun := folder.begun:
        folder.check_recipe(recipe, command.typed)
        folder.check_text(recipe, text)
        if (known := folder.file_fingerprints) is not None and (subject := changed_input(recipe, known)):
            raise folder.changed(subject)
        if folder.has_finished(recipe):
            _check_earlier_weights(recipe, folder, folder.model, command)
            return None
        folder.restore_last_stage(recipe)
    places = sources.tokenize(folder.data.absolute(), Writing(recipe.data.workers), command.originals)
    _show_a_chat(recipe, corpus := Corpus.at(places))
    if begun:
        _check_earlier_weights(recipe, folder, places["tokenizer"], command)
    device = device_for(recipe.device, recipe.parallel, processes)
    parameters = preflight(recipe, corpus, folder, device, processes, command.originals)
    # Only now have a hub model's files been downloaded.
    folder.begin(recipe, text, {} if begun else fingerprints_of(recipe), command.typed)
    report_tokens = token_limit(recipe.report.max_tokens, parameters, AUTO_BUDGET)
    if recipe.report.quick:
        report_tokens = min(report_tokens or QUICK_TOKENS, QUICK_TOKENS)
    stages = [index for index, name in enumerate(recipe.stage_names) if not folder.stage(name).is_dir()]
    return Job(
        recipe.model_dump(mode="json"),
        folder.path.absolute(),
        places,
        report_tokens,
        stages,
        parameters > _LARGE_MODEL,
    )


def _check_earlier_weights(recipe: Recipe, folder: RunFolder, tokenizer: Path, command: Command) -> None:
    """A run from before 0.8 knows its models only by their weights, which must be loaded to be compared."""
    if (known := folder.weight_fingerprints) and (
        subject := changed_weights(recipe, known, Tokenizer.load(tokenizer), command.originals)
    ):
        raise folder.changed(subject)


def _show_a_chat(recipe: Recipe, corpus: Corpus) -> None:
    if isinstance(corpus.train, ExampleStore) and corpus.train.content == "chats":
        ids, trained = (column[0].tolist() for column in corpus.train.columns)
        if recipe.stages[0].train_on == "all":
            trained = [0, *[1] * (len(ids) - 1)]
        example = marked(ids, trained, corpus.tokenizer)
        log.info(
            "The first conversation as the model reads it, with the trained tokens in [[ ]]:\n%s\n", example
        )


def train_stages(
    job: Job | None, group: Group, recipe: Recipe | None = None, command: Command | None = None
) -> None:
    """The other ranks take the job and the recipe from rank zero."""
    shared = group.on_rank_zero(lambda: job)
    assert shared is not None
    runners: list[StageRunner] = []

    def get_ready() -> None:
        if not shared.out.is_dir():
            raise UserError(f"This machine has no {shared.out}. Put --out on a file system that all share.")
        chosen = recipe if recipe is not None and group.is_rank_zero else load_recipe(shared.recipe)
        device = device_for(chosen.device, chosen.parallel, group.size, group.local_rank)
        if device.type == "cuda" and group.size > 1:
            torch.cuda.set_device(device)
        require_sound(device)
        corpus, folder = Corpus.at(shared.places), RunFolder(shared.out)
        runners.append(
            StageRunner(chosen, corpus, folder, device, shared.report_tokens, group, command or Command())
        )

    group.everywhere(get_ready)
    for index in shared.stages:
        _free_last_model(shared)
        runners[0].run(index)
    _free_last_model(shared)


def _free_last_model(job: Job) -> None:
    """Hooks tie a model into cycles, so it could still be in memory when the next copy is loaded."""
    if job.is_large:
        gc.collect()
        release_memory()
