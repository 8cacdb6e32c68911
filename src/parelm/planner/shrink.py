"""`shrink` from top to bottom: measure, plan, run, resume."""

import functools
import hashlib
import json
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from parelm.compression.calibration.base import quantizing_bytes
from parelm.compression.calibration.generated_text import generate_rows
from parelm.compression.quantization.targets import require_half_range
from parelm.core.devices import choose_device
from parelm.core.errors import RunError, UserError, warn_once
from parelm.core.files import shell_line
from parelm.core.units import format_bytes
from parelm.data.chat.chatml import can_learn_tools
from parelm.data.chat.rendering import ChatTemplate
from parelm.data.chat.template_text import LEARNED_TOOLS
from parelm.data.sources.finding import require_data
from parelm.data.sources.splits import Split
from parelm.data.stores.writing import items_in
from parelm.data.task_spec import is_labeled, spec_of
from parelm.data.tokenizers.base import Tokenizer
from parelm.exporters.gguf.source import read_source
from parelm.inference.first_token import first_token_id
from parelm.models.io.folder import Bundle
from parelm.models.io.loading import load_task
from parelm.models.surgery.vocabulary import with_template_of
from parelm.models.weights import weights_of
from parelm.planner import max_loss
from parelm.planner.answers import choose_student
from parelm.planner.decoders import choose_size, decoder_job, trainable_parameters
from parelm.planner.encoders import encoder_job, read_examples, takes_encoder
from parelm.planner.file_size import (
    DEFAULT_BITS,
    MOST_BITS,
    FileFormat,
    Sizes,
    UnreachableSize,
    choose_format,
    llama_cpp_size,
)
from parelm.planner.measure import (
    DataFacts,
    Pace,
    is_in_domain,
    measure_chats,
    measure_labeled,
    measure_text,
    with_held_out,
)
from parelm.planner.recipe import LATE_SHARE, planned_recipe
from parelm.planner.remedies import shrink_remedy
from parelm.planner.schedule import QUICK_TOKENS, Design, deadline_minutes, training_work
from parelm.planner.source_gguf import source_sizes, source_sizing
from parelm.recipes.budget import BudgetConfig
from parelm.recipes.request import FIELDS, Request, change_of
from parelm.recipes.schema import DataConfig, Recipe, SourceGgufConfig
from parelm.report.gains import loss_between
from parelm.report.summary import last_scored
from parelm.runner.command import Command, Originals
from parelm.runner.corpus import is_chat_model, splits_of
from parelm.runner.run import Run, run_recipe
from parelm.runner.run_folder import RunFolder
from parelm.runner.run_record import OWN_TEXT, REPLAY_TEXT, ChangedInputError
from parelm.runner.vocabulary import with_template_for
from parelm.runtimes.pytorch import TorchRuntime

log = logging.getLogger(__name__)

_STARTING_SECONDS = 4.0  # Of a deadline, for the imports before any of this runs and the printing after.

Planner = Callable[[Request, RunFolder, Originals], Recipe]
Remedy = Callable[[Request, Originals, dict[str, Any]], str]


@dataclass(frozen=True)
class Plan:
    """What `shrink` would do. `recipe` is one for `train`. The rest are estimates, in bytes and minutes.

    While a `teacher` has requests to answer, there is no data to plan a recipe for, and that is empty.
    """

    recipe: dict[str, Any]
    size: int
    minutes: float
    memory: int
    teacher: dict[str, Any] | None = None


def plan_only(request: Request) -> Plan:
    shrinking = _Shrinking(request, Originals())
    size = shrinking.size
    if shrinking.searches:
        size = min(size, shrinking.sizes().at(max_loss.FIRST_BITS))
        log.warning(
            "--max-loss finds its size by trial runs. This is the plan at the first size that it would try"
        )
    plan = plan_of(recipe := shrinking.plan(size, shrinking.final_minutes))
    assert recipe.budget is not None
    deadline = deadline_minutes(recipe.budget, trains=True)
    return replace(plan, minutes=max(plan.minutes, deadline or 0.0)) if shrinking.searches else plan


def plan_of(recipe: Recipe) -> Plan:
    assert recipe.budget is not None and recipe.budget.estimate is not None
    estimate = recipe.budget.estimate
    return Plan(recipe.model_dump(mode="json"), estimate.size, estimate.minutes, estimate.memory)


def _shrinking_recipe(request: Request, folder: RunFolder, originals: Originals) -> Recipe:
    shrinking = _Shrinking(request, originals)
    return shrinking.plan(
        shrinking.search(folder) if shrinking.searches else shrinking.size, shrinking.final_minutes
    )


def shrink_model(
    request: Request,
    out: Path,
    plan: Planner = _shrinking_recipe,
    advise: Remedy = shrink_remedy,
    began: float | None = None,
) -> Run:
    """`distill` brings a `plan` and a remedy of its own, and `began` before this call."""
    began, folder, originals = began or time.monotonic(), RunFolder(out), Originals()
    folder.check_usable()
    if (stored := folder.stored_recipe()) is not None:
        recipe = _resumed(stored, request, out)
    else:
        recipe = plan(request, folder, originals)
        recipe = _with_generated_text(recipe, folder, originals, _deadline(recipe, began))
    if request.keep:
        recipe = recipe.model_copy(
            update={"checkpoint": recipe.checkpoint.model_copy(update={"keep_finished": True})}
        )
    deadline, remedy = _deadline(recipe, began), functools.partial(advise, request, originals)
    command = Command(originals=originals, deadline=deadline, remedy=remedy)
    if request.max_loss is None:
        run = run_recipe(recipe, out, command)
    else:
        run = _run_within_loss(recipe, request, folder, command)
    if deadline is not None and (overrun := time.monotonic() - deadline) > LATE_SHARE * (deadline - began):
        log.warning("This took %.1f minutes more than were given", overrun / 60)
    return run


class _Shrinking:
    """A request with its original, which is opened once and never changed."""

    def __init__(self, request: Request, originals: Originals) -> None:
        request.amount()  # A size that cannot be read is refused before anything is loaded.
        _check_request(request)
        self.request, self.device, self.originals = request, choose_device(request.device), originals
        self.original = self.originals.open(request.model)
        for weight in weights_of(self.original.model).values():
            if weight.is_compressible:
                require_half_range(weight)
        self.source = (
            None if request.source_gguf is None else originals.source_gguf(request.source_gguf, request.model)
        )
        self.format: FileFormat = (
            "gguf" if self.source else choose_format(self.original, request.format, request.model)
        )
        self.size = self._size()
        # No estimate says what pruning loses, so such a plan finds its size by trial runs, in half of the time.
        self.searches = (
            request.max_loss is not None
            and self.source is None
            and (request.specialize or self.original.model.task != "causal" or self.size < self.sizes().least)
        )
        whole = deadline_minutes(request.budget(1), trains=True) if self.searches else None
        self.final_minutes = whole and whole / 2

    def sizes(self) -> Sizes:
        return (
            source_sizes(self.source, self.original) if self.source else Sizes.of(self.original, self.format)
        )

    def _size(self) -> int:
        """The most that the file may take."""
        if (mixture := self.request.mixture) is not None:
            size = llama_cpp_size(self.original, mixture, self.source.file if self.source else None)
            if self.format != "gguf" and self.request.format is None:
                raise UserError(
                    f"{mixture} is the size of a GGUF file. Add --format gguf, or give --size in bytes."
                )
            log.info("llama.cpp's %s file of this model would take %s", mixture.upper(), format_bytes(size))
            return size
        return self.request.amount() or self.sizes().at(
            DEFAULT_BITS if self.request.max_loss is None else MOST_BITS
        )

    def plan(self, size: int, minutes: float | None = None) -> Recipe:
        """`minutes` replace the request's. With no data, the recipe has none, and says how much is to be generated."""
        request, budget = self.request, self.request.budget(size)
        if takes_encoder(self.original):
            design = encoder_job(
                request.model, self.original, read_examples(request, self.original), budget, self.format
            )
        else:
            design = self._design_decoder(budget, minutes)
        if budget.max_loss is not None and not self.searches:
            design.job.quantizing["methods"][0]["divergence"] = max_loss.first_aim(budget.max_loss)
        recipe = planned_recipe(request, design, budget, self.format, minutes)
        if self.source is not None:
            unmatched = source_sizing(self.source, self.original, budget).unmatched
            recipe = recipe.model_copy(
                update={"source_gguf": SourceGgufConfig(file=str(request.source_gguf), unmatched=unmatched)}
            )
        return recipe

    def _design_decoder(self, budget: BudgetConfig, minutes: float | None) -> Design:
        request, (original, train, data) = self.request, self._read_data()
        is_causal = original.model.task == "causal"
        # A narrower model cannot be taught its original's hidden states, so it must be one that learns from the data.
        may_narrow = request.specialize and is_causal and data is not None and data.teaches_language
        in_domain = may_narrow and train is not None and is_in_domain(original, train)

        @functools.cache
        def facts_in(tokenizer: Tokenizer) -> DataFacts:
            """Tokens for the answers' fixed parts make them far shorter."""
            assert train is not None and data is not None
            if not data.is_chats:
                return data
            own = measure_chats(train, replace(original, tokenizer=tokenizer))
            return replace(
                data, tokens=own.tokens, row_tokens=own.row_tokens, trained_share=own.trained_share
            )

        def trainable(tokenizer: Tokenizer) -> float | None:
            # What the original knows of the text is worth more than further training. And a short trial of
            # --max-loss must have the shape of the run that it stands for.
            if not (request.specialize and is_causal) or data is None or in_domain or self.searches:
                return None
            available = minutes or deadline_minutes(budget, trains=True) or 0.0
            facts = facts_in(tokenizer)
            return trainable_parameters(
                training_work(facts, budget, available, Pace.timed(self.device)), facts
            )

        text = train if request.specialize else None
        source = source_sizing(self.source, original, budget) if self.source else None
        copies = data is not None and data.quotes
        sizing = source or choose_size(
            original, budget.size, self.format, text, may_narrow, trainable, copies
        )
        if sizing.tokens.fixed_parts:
            data = facts_in(sizing.bundle.tokenizer)
        fresh_starts = is_causal and first_token_id(TorchRuntime(original)) == original.tokenizer.start_id
        job = decoder_job(request.model, original, sizing, data, budget, self.format, in_domain, fresh_starts)
        if source is not None:
            job.quantizing["methods"][0] |= source.gptq
        keys = request.data.model_dump() | (
            {} if train is None else train.options.model_dump(include=set(FIELDS))
        )
        keys |= {"layout": "chats"} if data is not None and data.is_chats else {}
        keys |= {"replay_share": budget.replay} if budget.replay else {}
        keys["context"] = job.row_tokens if data is None else data.context
        if self.source is not None and self.source.context:  # It may state fewer positions than the model.
            keys["context"] = min(keys["context"], self.source.context)
        keys["tokenizer"] = sizing.tokens.model_dump()
        if data is not None and data.is_chats and ChatTemplate(original.tokenizer).has_learned_tools:
            keys["chat_template_kwargs"] |= LEARNED_TOOLS
        reason = sizing.reason
        if budget.max_loss is not None and not self.searches:
            reason = "Each matrix gets the fewest bits that keep to the loss, so the file may be far smaller."
        elif sizing.pruning:
            reason += f" Of {job.original.parameters:,} parameters, {job.student.parameters:,} stay."
        size = min(budget.size, sizing.least(["q8_0"]))
        return Design(job, size, reason, lambda _: keys, quantizing_bytes(sizing.bundle.model))

    def _read_data(self) -> tuple[Bundle, Split | None, DataFacts | None]:
        """The original as it will read the training data, that data, and its facts."""
        request, original, task = self.request, self.original, self.original.model.task
        if request.data.path is None:
            return original, None, None
        takes_chats = (lambda: is_chat_model(request.model, request.specialize)) if task == "causal" else None
        splits = splits_of(request.data, task if is_labeled(task) else None, takes_chats)
        train = splits["train"].as_trained(original.tokenizer)
        if train.options.layout == "chats":
            if request.specialize and not request.is_distilling:
                _suggest_distill(request)
            tokenizer = with_template_for(original.tokenizer, train, self._template_keys(train))
            original = replace(
                with_template_of(self.originals.open(request.model), tokenizer), tokenizer=tokenizer
            )
            return original, train, with_held_out(measure_chats(train, original), splits)
        _refuse_template(request)
        if is_labeled(task):
            return original, train, measure_labeled(train, original)
        if task == "causal" and train.is_running_text:
            return original, train, measure_text(train, original)
        raise UserError(
            "shrink plans for a task model, or for a causal model and text or conversations. Give any other to its own "
            "recipe, as in: parelm train mlm --model MODEL 'methods=[{kind: gptq, size: 20MB}]' steps=0 export=onnx"
        )

    def _template_keys(self, train: Split) -> DataConfig:
        data = self.request.data
        if not (self.request.specialize and can_learn_tools(list(items_in(train)))):
            return data
        return data.model_copy(update={"chat_template_kwargs": data.chat_template_kwargs | LEARNED_TOOLS})

    def search(self, folder: RunFolder) -> int:
        """The least size that keeps to the loss. Each trial is a short run of its own, so the search resumes too."""
        request = self.request
        assert request.max_loss is not None and self.final_minutes is not None
        minutes = self.final_minutes / max_loss.TRIALS

        def run_trial(own: RunFolder, size: int) -> float:
            try:
                recipe = own.stored_recipe() or self.plan(size, minutes)
            except UnreachableSize:
                return math.inf
            report = recipe.report.model_copy(update={"speed": False, "other_text": False})
            data = recipe.data.model_copy(update={"test": None})
            recipe = recipe.model_copy(update={"export": [], "report": report, "data": data})
            command = Command(originals=self.originals, deadline=time.monotonic() + 60 * minutes)
            recipe = _with_generated_text(recipe, own, self.originals, command.deadline)
            found = run_recipe(recipe, own.path, command).report
            return max_loss.trial_bound(found["originals"][0], found["stages"][-1])

        def trial(size: int) -> float:
            asked = repr((request.model_dump(exclude={"size"}), size))
            own = folder.trial(hashlib.sha256(asked.encode()).hexdigest()[:12])
            log.info("Trying %s", format_bytes(size))
            with _quietly(), folder.claimed():
                try:
                    return run_trial(own, size)
                except ChangedInputError:  # An earlier command's trial says nothing of this model or data.
                    folder.forget_trials([own])
                    return run_trial(own, size)

        most = None if request.size is None else self.size
        return max_loss.smallest_size(trial, self.sizes(), request.max_loss, most)


def _check_request(request: Request) -> None:
    if request.source_gguf is not None:
        _check_source(request, Path(request.source_gguf))
    if request.replay and not request.specialize:
        raise UserError("--replay keeps a specialist from forgetting. Add --specialize, or leave it out.")
    if request.replay and (task := load_task(request.model)) != "causal":
        raise UserError(
            f"This is {spec_of(task).noun}, which cannot generate text to replay. Leave --replay out."
        )
    if request.data.path is not None:
        require_data(request.data.path)
        return
    if (task := load_task(request.model)) != "causal":
        raise UserError(f"This is {spec_of(task).noun}, which cannot generate its own text. Give --data.")
    _refuse_template(request)
    if request.specialize:
        raise UserError("--specialize learns from your text. Give --data.")
    if given := [key for key in ("layout", "encoding", *FIELDS) if getattr(request.data, key) is not None]:
        raise UserError(f"--{given[0].replace('_', '-')} describes data, and there is none. Give --data.")


def _refuse_template(request: Request) -> None:
    if request.data.chat_template or request.data.chat_template_kwargs:
        raise UserError("A chat template is for conversations. Give those as --data, or leave its flags out.")


def _check_source(request: Request, file: Path) -> None:
    if request.specialize or request.format == "onnx":
        flag = "--specialize" if request.specialize else "--format onnx"
        raise UserError(f"--source-gguf only quantizes the matrices of that file. Leave it or {flag} out.")
    read_source(file)  # A file of the wrong kind is refused before the model is loaded.
    if (task := load_task(request.model)) != "causal":
        raise UserError(
            f"This is {spec_of(task).noun}, and --source-gguf is for causal models. Leave it out."
        )


def _suggest_distill(request: Request) -> None:
    assert request.data.path is not None
    with suppress(UserError):  # Then an encoder cannot read it.
        if (task := choose_student(request.data.path, request.data).task) != "causal":
            command = shell_line("parelm", "distill", "--data", request.data.path)
            warn_once(
                f"{spec_of(task).noun.capitalize()} could give these answers, and would be smaller, faster and "
                f"most likely more accurate. To make one: {command}"
            )


def _deadline(recipe: Recipe, began: float) -> float | None:
    assert recipe.budget is not None
    minutes = deadline_minutes(recipe.budget, trains=len(recipe.stages) > 1)
    return None if minutes is None else began + 60 * minutes - _STARTING_SECONDS


def _with_generated_text(
    recipe: Recipe, folder: RunFolder, originals: Originals, deadline: float | None
) -> Recipe:
    """As the data of a plan that was given none, or for a specialist to replay."""
    assert recipe.budget is not None and recipe.budget.estimate is not None
    if not (tokens := recipe.budget.estimate.own_text_tokens):
        return recipe
    key, name = ("replay", REPLAY_TEXT) if recipe.budget.replay else ("path", OWN_TEXT)
    path = folder.path / name
    with folder.claimed():
        if not folder.begun:
            log.info("The model generates %s", "text to replay" if key == "replay" else "its own data")
            until = math.inf if deadline is None else (time.monotonic() + deadline) / 2
            documents = _generated_documents(recipe, originals, tokens, until)
            folder.outputs.write_text(path, documents, must_replace=True)
    return recipe.model_copy(update={"data": recipe.data.model_copy(update={key: str(path.absolute())})})


def _generated_documents(recipe: Recipe, originals: Originals, tokens: int, until: float) -> str:
    """JSON lines, one for each row. Special tokens are spelled out, so that a chat stays one."""
    source = str(recipe.stages[0].model)
    bundle = originals.open(source)
    bundle.model.to(choose_device(recipe.device))
    tokenizer, texts = bundle.tokenizer, []
    # Calibration may generate more with the run's own seed, and must not repeat these.
    seed, scored = recipe.seed + (1 << 20), 0 if recipe.data.path else int(recipe.report.max_tokens)
    for row in generate_rows(bundle, tokens, seed, until=until, fewest=scored + QUICK_TOKENS).tolist():
        text = tokenizer.backend.decode(row[row[0] == tokenizer.start_id :], skip_special_tokens=False)
        texts.append(text.replace("\ufffd", ""))
    if not any(map(str.strip, texts)):
        raise UserError(f"{source} generates nothing by itself. Give --data.")
    return "".join(json.dumps({"text": text}) + "\n" for text in texts if text.strip())


def _run_within_loss(recipe: Recipe, request: Request, folder: RunFolder, command: Command) -> Run:
    """The limit on the loss comes before the deadline, since a hurried model would lose more."""
    limit, out = request.max_loss, folder.path
    assert limit is not None and recipe.budget is not None
    if max_loss.aim_of(recipe) is not None:
        command = replace(command, check=max_loss.checker(limit))
    elif command.deadline is not None:  # Trials may have taken more than their half.
        assert recipe.budget.estimate is not None
        needed = time.monotonic() + 60 * recipe.budget.estimate.minutes
        command = replace(command, deadline=max(command.deadline, needed))
    while True:
        try:
            run = run_recipe(recipe, out, command)
            break
        except max_loss.TooMuchLoss as excess:
            with folder.claimed():
                folder.forget_run()
                recipe = max_loss.with_more_bits(recipe, excess, has_size=request.size is not None)
            command = replace(command, deadline=None)
    with folder.claimed():
        folder.forget_trials(folder.trials())
    if (loss := loss_between(run.report["originals"][0], last_scored(run.report))[0]) > limit:
        raise RunError(
            f"The file loses {loss:.2%} on the validation data, which is over the limit. It and its report "
            f"are in {out}. For one that loses less, give a larger --size and a new --out."
        )
    return run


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


def _resumed(stored: Recipe, request: Request, out: Path) -> Recipe:
    """A run keeps the recipe that it began with, if what was typed is the same."""
    is_generated = Path(str(stored.data.path)).name == OWN_TEXT and (out / OWN_TEXT).is_file()
    change = request.change_from(stored)
    if change is None and is_generated != (request.data.path is None):
        change = change_of("--data", None if is_generated else stored.data.path, request.data.path)
    if change is not None:
        raise UserError(f"{out} holds another run: {change}. Repeat that command, or give a new --out.")
    text = request.data.model_dump(include={"path", "valid", "test", "unlabeled", "encoding", *FIELDS})
    text |= {key: text[key] or getattr(stored.data, key) for key in ("encoding", *FIELDS)}
    if is_generated:
        text["path"] = str((out / OWN_TEXT).absolute())
    if request.replay:
        text["replay"] = str((out / REPLAY_TEXT).absolute())
    return stored.model_copy(update={"device": request.device, "data": stored.data.model_copy(update=text)})
