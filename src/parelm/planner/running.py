"""`shrink` from end to end: it works out the size, has the plan made, and runs or resumes it."""

import hashlib
import logging
import math
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parelm.core.devices import choose_device
from parelm.core.errors import RunError, UserError
from parelm.core.files import write_text
from parelm.core.units import format_bytes
from parelm.data.batch import MODEL_NOUNS, is_annotation
from parelm.data.sources.finding import require_data
from parelm.models.io.loading import load_task
from parelm.planner.file_size import UnreachableSize
from parelm.planner.loss_search import FIRST_BITS, TRIALS, loss_bound, smallest_size
from parelm.planner.named_sizes import DEFAULT_BITS, llama_cpp_size, sizes_of
from parelm.planner.own_text import OWN_TEXT, REPLAY_TEXT, write_own_text
from parelm.planner.request import Request
from parelm.planner.shrinking import FIELDS, plan, require_writer
from parelm.recipes.schema import Recipe
from parelm.report.gains import loss_between
from parelm.report.summary import last_scored
from parelm.runner.run import Run, run_recipe
from parelm.runner.run_folder import RunFolder

log = logging.getLogger(__name__)

_TRIALS_SHARE = 0.5  # Of the minutes.


@dataclass(frozen=True)
class Plan:
    """What `shrink` would do. `recipe` is one for `train`. The rest are estimates, in bytes and minutes."""

    recipe: dict[str, Any]
    size: int
    minutes: float
    memory: int


def plan_only(request: Request) -> Plan:
    recipe = plan(_sized(request, None), time.monotonic())
    assert recipe.budget is not None and recipe.budget.estimate is not None
    estimate = recipe.budget.estimate
    minutes = estimate.minutes if request.max_loss is None else max(estimate.minutes, request.minutes)
    return Plan(recipe.model_dump(mode="json"), estimate.size, minutes, estimate.memory)


def shrink_model(request: Request, out: Path) -> Run:
    began, folder = time.monotonic(), RunFolder(out)
    folder.check_usable()
    if (stored := folder.stored_recipe()) is None:
        recipe = _with_data(plan(_sized(request, folder), began), request, folder)
        recipe = _with_replay(recipe, request, folder)
    else:
        recipe = _resumed(stored, request, out)
    if request.keep:
        recipe = recipe.model_copy(
            update={"checkpoint": recipe.checkpoint.model_copy(update={"keep_finished": True})}
        )
    run = run_recipe(recipe, out)
    if request.max_loss is not None:
        shutil.rmtree(out / "trials", ignore_errors=True)
        if (loss := loss_between(run.report["originals"][0], last_scored(run.report))[0]) > request.max_loss:
            raise RunError(
                f"The file loses {loss:.2%} on the validation data, though its trial kept to the limit. "
                f"It and its report are in {out}. For one that loses less, give a larger --size and a new --out."
            )
    return run


def _sized(request: Request, folder: RunFolder | None) -> Request:
    size = request.amount()
    if request.replay and not request.specialize:
        raise UserError("--replay keeps a specialist from forgetting. Add --specialize, or leave it out.")
    if request.replay and (task := load_task(request.model)) != "causal":
        raise UserError(
            f"This is {MODEL_NOUNS[task]}, which cannot write text to replay. Leave --replay out."
        )
    if request.data.path is None:
        require_writer(request, load_task(request.model))
    else:
        require_data(request.data.path)
    if request.mixture is not None:
        size = llama_cpp_size(request.model, request.mixture)
        log.info(
            "llama.cpp's %s file of this model would take %s", request.mixture.upper(), format_bytes(size)
        )
    if request.max_loss is not None and folder is not None:
        size = _least_size(request, request.max_loss, size, folder)
    elif request.max_loss is not None:
        first = sizes_of(request.model, request.format).at(FIRST_BITS)
        size = min(first, size or first)
        log.warning(
            "--max-loss finds its size by trial runs. This is the plan at the first size that it would try"
        )
    elif size is None:
        size = sizes_of(request.model, request.format).at(DEFAULT_BITS)
    return request.model_copy(update={"size": size, "asked": request.description()})


def _least_size(request: Request, limit: float, most: int | None, folder: RunFolder) -> int:
    """Each trial is a short run of its own, so that the search resumes too."""
    sizes, shared = sizes_of(request.model, request.format), request.model_dump(exclude={"size", "minutes"})
    if not request.replay:  # The names of trials from before that option stay as they were.
        del shared["replay"]
    _forget_other_search(folder, request)

    def trial(size: int) -> float:
        short = request.model_copy(update={"size": size, "minutes": request.minutes * _TRIALS_SHARE / TRIALS})
        name = hashlib.sha256(repr((shared, size)).encode()).hexdigest()[:12]
        own = RunFolder(folder.path / "trials" / name)
        log.info("Trying %s", format_bytes(size))
        with _quietly():
            try:
                recipe = own.stored_recipe() or plan(short)
            except UnreachableSize:
                return math.inf
            report = recipe.report.model_copy(update={"speed": False, "other_text": False})
            with folder.claimed():
                recipe = _with_data(
                    recipe.model_copy(update={"export": [], "report": report}), request, folder, False
                )
                return loss_bound(run_recipe(_with_replay(recipe, request, own), own.path).report)

    may_cut = request.specialize or is_annotation(load_task(request.model))
    return smallest_size(trial, sizes, limit, most, may_cut)


def _forget_other_search(folder: RunFolder, request: Request) -> None:
    """An unfinished search of another model or seed has left text that this one would take for its own."""
    stamp, writer = folder.path / "trials/writer.txt", f"{request.model} {request.seed}"
    with folder.claimed():
        if stamp.is_file() and stamp.read_text("utf-8") != writer:
            shutil.rmtree(stamp.parent)
            (folder.path / OWN_TEXT).unlink(missing_ok=True)
        write_text(stamp, writer)


@contextmanager
def _quietly() -> Iterator[None]:
    """A trial's plan is short on purpose, so what the planner has to say of it would mislead."""
    planner = logging.getLogger("parelm.planner")
    level = planner.level
    planner.setLevel(logging.ERROR)
    try:
        yield
    finally:
        planner.setLevel(level)


def _with_data(recipe: Recipe, request: Request, folder: RunFolder, claims: bool = True) -> Recipe:
    """Trials and their run share the text that the model has written."""
    if request.data.path is not None:
        return recipe
    path = (folder.path / OWN_TEXT).absolute()
    with folder.claimed() if claims else nullcontext():
        if request.max_loss is None or not path.is_file():
            log.info("There is no data, so the model writes its own")
            _write_planned_text(recipe, request, path)
    return recipe.model_copy(update={"data": recipe.data.model_copy(update={"path": str(path)})})


def _with_replay(recipe: Recipe, request: Request, folder: RunFolder) -> Recipe:
    """Each trial and run has its own text, of the length that its minutes allow."""
    if not request.replay:
        return recipe
    path = (folder.path / REPLAY_TEXT).absolute()
    with folder.claimed():
        if not folder.begun:
            log.info("The model writes text to replay")
            _write_planned_text(recipe, request, path)
    return recipe.model_copy(update={"data": recipe.data.model_copy(update={"replay": str(path)})})


def _write_planned_text(recipe: Recipe, request: Request, path: Path) -> None:
    assert recipe.budget is not None and recipe.budget.estimate is not None
    tokens = recipe.budget.estimate.own_text_tokens
    write_own_text(request.model, path, tokens, request.seed, choose_device(request.device))


def _resumed(stored: Recipe, request: Request, out: Path) -> Recipe:
    """A plan depends on timings, so a run keeps the one that it began with."""
    budget = stored.budget and stored.budget.model_copy(update={"estimate": None})
    size = budget.size if budget and request.description() else request.size
    asked = request.model_copy(update={"size": size, "asked": request.description()}).budget()
    formats = [request.format] if request.format else stored.export
    if (request.model, asked, request.seed, formats) != (
        stored.stages[0].model,
        budget,
        stored.seed,
        stored.export,
    ):
        raise UserError(f"{out} holds a run with another model, budget, format or seed. Give a new --out.")
    text = request.data.model_dump(include={"path", "valid", "test", "encoding", *FIELDS})
    text |= {key: text[key] or getattr(stored.data, key) for key in ("encoding", *FIELDS)}
    if text["path"] is None:
        if not (out / OWN_TEXT).is_file():
            raise UserError(f"{out} holds a run that was given data. Give the same --data, or a new --out.")
        text["path"] = str((out / OWN_TEXT).absolute())
    if request.replay:
        text["replay"] = str((out / REPLAY_TEXT).absolute())
    return stored.model_copy(update={"device": request.device, "data": stored.data.model_copy(update=text)})
