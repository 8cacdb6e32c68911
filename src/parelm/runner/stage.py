"""Trains one stage and saves it. Its parts come in order: model, methods, optimizers, restored state."""

import functools
import json
import logging
import math
import shutil
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from parelm.compression.base import MethodSetting, Phase
from parelm.compression.calibration.generated_text import generate_rows
from parelm.compression.stack import MethodStack, start_methods
from parelm.core.clock import Clock, Deadline
from parelm.core.files import atomic, link, read_json
from parelm.core.group import Group
from parelm.data.labeled.scheme import comes_from_checkpoint
from parelm.data.stores.tokens import TokenStore
from parelm.data.streams import Stream
from parelm.models.base import LanguageModel
from parelm.models.io.adapter_folder import adapter_in, write_adapter_folder
from parelm.models.io.folder import Bundle, write_folder
from parelm.models.io.loading import load_bundle, load_frozen, load_lazily, load_task
from parelm.models.io.placement import keep_weights, release_weights
from parelm.models.record import tuning_of
from parelm.models.weights import count_parameters
from parelm.objectives.base import Objective, ObjectiveSetting
from parelm.recipes.schema import Recipe, StageConfig
from parelm.report.measuring import QUICK_TOKENS
from parelm.runner.builder import StageBuilder
from parelm.runner.command import Command
from parelm.runner.corpus import (
    Corpus,
    keeps_base_frozen,
    load_outside_model,
    only_quantizes,
)
from parelm.runner.dataloaders import StageData
from parelm.runner.held_out_tasks import Adaptation, score_held_out_tasks
from parelm.runner.memory import checkpoints_activations, load_what_is_held
from parelm.runner.run_folder import FACTS_FILE, RunFolder
from parelm.runtimes.pytorch import TorchRuntime
from parelm.tasks.registry import task_named
from parelm.tasks.scorer import Scorer
from parelm.training.activation_checkpointing import checkpointing_activations
from parelm.training.callbacks import callback_at
from parelm.training.checkpoints import Checkpoints
from parelm.training.compiling import compiling, repays_compiling
from parelm.training.config import ValidationConfig
from parelm.training.distributed.base import Parallel
from parelm.training.distributed.strategies import share_stage
from parelm.training.fit import Outcome, fit, require_finite_weights
from parelm.training.loop import Trainer
from parelm.training.meta.update import InnerLoop
from parelm.training.metrics import MetricsLog
from parelm.training.precision import Precision, choose_precision
from parelm.training.validation import Validator

log = logging.getLogger(__name__)

PASSED_ON = "passed_on"  # Among the facts of a stage that did not run: the stage whose model it holds.
_GENERATING_SHARE = (
    1 / 3
)  # Of a stage's time, at most. Calibrating on a token takes twice as long as making it.


@dataclass(frozen=True)
class StageRunner:
    recipe: Recipe
    corpus: Corpus
    folder: RunFolder
    device: torch.device
    report_tokens: int | None
    group: Group
    command: Command

    def run(self, index: int) -> None:
        recipe, tokenizer = self.recipe, self.corpus.tokenizer
        if recipe.stages[index].only_if_behind is not None and self._passes_on(index):
            return
        frozen = isinstance(recipe.start_of(index), str) and keeps_base_frozen(recipe, recipe.stages[index])
        streams = only_quantizes(recipe.stages[index]) and self.group.size == 1
        blocks = self.folder.checkpoints / f"blocks-{index + 1:03d}" if streams else None
        builder = StageBuilder(
            recipe,
            self.corpus,
            index,
            open_model=functools.partial(self._open, frozen=frozen, lazily=streams),
            new_model=lambda config, vocab_size: config.build(vocab_size),
            priming_group=self.group,
        )
        stage, context, seed = builder.stage, builder.context, builder.seed
        continues = isinstance(builder.start, str)
        torch.manual_seed(seed)
        if not streams:  # It needs the room that an earlier model's weights may still take.
            release_weights()
        if self.device.type == "cuda" and torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats(self.device)
        facts: dict[str, Any] = {}
        recovers = (
            continues and stage.steps != 0 and any(method.phase > Phase.UPDATE for method in stage.methods)
        )
        at_once = all(method.acts_at_once for method in stage.methods)
        if recovers and not at_once:
            facts["before_recovery"] = self._score(self._compressed_at_once(builder), context)

        initial = builder.bundle()
        model = initial.model
        load_what_is_held(model, stage)
        parallel = share_stage(recipe.parallel, stage, model, self.group, self.device)
        keep_weights(model)
        stage_data = builder.data(model)
        stream = builder.stream(stage_data)
        clock = builder.clock(stage_data, stream)
        clock.deadline = self._deadline(stage)
        setting = self._method_setting(stage_data, initial, clock, blocks)
        methods = start_methods(model, stage.methods, setting, stage.keep_zeros)
        if recovers and at_once:
            facts["before_recovery"] = self._score(parallel, context)
        size = count_parameters(model)
        if clock.total or stage.meta is not None:
            facts |= self._train(builder, stage_data, stream, clock, methods, parallel)
        else:
            log.info("%s: %s parameters, on %s", stage.name, f"{size:,}", self.device)
            stream.close()
            model.eval()
            methods.finalize()
            require_finite_weights(stage.name, parallel)
            precision = choose_precision(recipe.precision, self.device)
            facts["training"] = asdict(Outcome(0, 0, 0, 0, 0.0, precision))
        if (adaptation := self._adaptation(index)) is not None:
            facts["adaptation"] = adaptation.model_dump()
        if recipe.report.quick and facts.keys() & {"held_out_tasks", "before_recovery"}:
            facts["quick"] = True
        # Quantizing a model does not change how much it reads.
        keeps_context = stage.keep_context or stage.steps == 0
        keeps_context |= comes_from_checkpoint(tokenizer)  # Its maximum length is part of what it is.
        bundle = Bundle(parallel.finished(), tokenizer, initial.context if keeps_context else context)
        self.group.on_rank_zero(lambda: self._save(stage, bundle, facts))
        if blocks is not None:
            shutil.rmtree(blocks, ignore_errors=True)  # Windows cannot delete files that are still mapped.

    def _passes_on(self, index: int) -> bool:
        """If the stage before has come near enough, its model is saved as this stage's too."""
        stage, before = self.recipe.stages[index], self.recipe.stages[index - 1].name
        assert isinstance(stage.model, str) and stage.only_if_behind is not None
        ours, goal = (read_json(self.folder.stage(name) / FACTS_FILE) for name in (before, stage.model))
        quality = task_named(load_task(self.folder.stage(before))).quality
        if "valid" not in ours or "valid" not in goal:  # One of them had no time to train.
            return False
        lag = goal["valid"][quality.key] - ours["valid"][quality.key]
        if (lag if quality.better == "higher" else -lag) > stage.only_if_behind:
            return False

        def save() -> None:
            with atomic(self.folder.stage(stage.name)) as draft:
                ignored = shutil.ignore_patterns(FACTS_FILE)
                shutil.copytree(self.folder.stage(before), draft, copy_function=link, ignore=ignored)
                facts = {"valid": ours["valid"], PASSED_ON: ours.get(PASSED_ON, before)}
                (draft / FACTS_FILE).write_text(json.dumps(facts, indent=2))

        log.info("%s is not needed", stage.name)
        self.group.on_rank_zero(save)
        return True

    def _train(
        self,
        builder: StageBuilder,
        data: StageData,
        stream: Stream,
        clock: Clock,
        methods: MethodStack,
        parallel: Parallel,
    ) -> dict[str, Any]:
        """Returns what the report is to know of it."""
        recipe, stage, context, model = self.recipe, builder.stage, builder.context, data.model
        stream.read_ahead(self.device, recipe.data.workers)
        stream.seek(clock.step * stage.batches_in_step(len(self.corpus.tasks)))
        objective = self.group.rank_zero_first(lambda: self._objective(stage, model, clock))
        precision, is_trained = Precision(recipe.precision, self.device), isinstance(builder.start, str)
        trainer = Trainer(
            stage,
            model,
            objective,
            methods,
            stream,
            clock,
            precision,
            is_trained or stage.fine_tunes,
            parallel,
            list(self.corpus.tasks),
        )
        if not self.group.is_rank_zero:
            # All ranks build the same model, but dropout should differ between their rows.
            torch.manual_seed(builder.seed + self.group.rank)
        size = count_parameters(model)
        shared = (
            f", in {self.group.size} processes with {recipe.parallel.kind}" if self.group.size > 1 else ""
        )
        trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        counted = f"{size:,}" if trained == size else f"{trained:,} trained of {size:,}"
        log.info("%s: %s parameters, on %s in %s%s", stage.name, counted, self.device, precision.name, shared)

        with closing(stream), ExitStack() as wrappers:
            if self._compiles(stage, model, clock, context):
                wrappers.enter_context(compiling(model, self.device))
            if checkpoints_activations(recipe, stage, model, self.corpus.train, self.device):
                wrappers.enter_context(checkpointing_activations(model))
            validator = Validator(
                self._validation(stage),
                trainer,
                Bundle(model, self.corpus.tokenizer, context),
                self.corpus.held_out["valid"],
                trained_tokens=clock.total / clock.steps_per_epoch * len(self.corpus.train),
                is_held_out=self.corpus.held_out["valid"].checksum != self.corpus.train.checksum,
            )
            outcome = fit(
                stage.name,
                trainer,
                validator,
                Checkpoints(self.folder.checkpoints, recipe.checkpoint, builder.index + 1, self.group),
                MetricsLog(self.folder.path, stage.name, recipe.logging, trainer),
                [*map(callback_at, recipe.callbacks), *self.command.callbacks],
            )
        facts: dict[str, Any] = {"training": asdict(outcome)}
        is_compared = any(other.only_if_behind is not None for other in recipe.stages)
        if (is_compared or not recipe.report.each_stage) and (
            scores := validator.scores_at(outcome.kept_step)
        ) is not None:
            facts["valid"] = scores
        if (meta := stage.meta) is not None and self.corpus.held_out_tasks:
            inner_loop = InnerLoop(meta.inner, model, objective, precision)
            steps = min(meta.adaptation_steps, clock.total) if recipe.report.quick else meta.adaptation_steps
            facts["held_out_tasks"] = self.group.on_rank_zero(
                lambda: score_held_out_tasks(data, inner_loop, self.report_tokens, builder.seed, steps)
            )
        return facts

    def _deadline(self, stage: StageConfig) -> Deadline | None:
        budget, end = self.recipe.budget, self.command.deadline
        planned = budget.estimate.stages.get(stage.name) if budget and budget.estimate else None
        if end is None or planned is None or self.group.size > 1:  # Processes would not agree on the time.
            return None
        return Deadline(
            end, planned.later_seconds, planned.unit_seconds if self.device.type == "cpu" else None
        )

    def _validation(self, stage: StageConfig) -> ValidationConfig:
        asked = stage.validation.max_tokens
        if not self.recipe.report.quick or asked == "auto":
            return stage.validation
        most = QUICK_TOKENS if asked == "all" else min(asked, QUICK_TOKENS)
        return stage.validation.model_copy(update={"max_tokens": most})

    def _method_setting(
        self, data: StageData, bundle: Bundle, clock: Clock, checkpoints: Path | None = None
    ) -> MethodSetting:
        def generate(tokens: int) -> Tensor:
            until = math.inf
            if (deadline := clock.deadline) is not None:
                until = time.monotonic() + _GENERATING_SHARE * deadline.seconds_left()
            return generate_rows(bundle, tokens, self.recipe.seed, until=until)

        setting = data.method_setting(clock, self.recipe.seed)
        return replace(setting, checkpoints=checkpoints, generate_rows=generate, deadline=clock.deadline)

    def _compiles(self, stage: StageConfig, model: LanguageModel, clock: Clock, context: int) -> bool:
        """`auto` keeps to plain passes over windows of one shape, which are compiled once."""
        if self.recipe.compile != "auto":
            return self.recipe.compile and not clock.finished
        reshapes = any(method.reshapes_at_end for method in stage.methods)
        steady = isinstance(self.corpus.train, TokenStore) and not (
            stage.meta or reshapes or model.carries_state
        )
        return steady and repays_compiling(
            model, self.device, clock, stage.batch_size * stage.accumulation * context
        )

    def _adaptation(self, index: int) -> Adaptation | None:
        """A stage that does not meta-learn passes on what its model came with."""
        stage, start = self.recipe.stages[index], self.recipe.start_of(index)
        if stage.meta is not None:
            return Adaptation.taught_by(stage)
        if not isinstance(start, str):
            return None
        return Adaptation.of(self.folder.stage(start) if start in self.recipe.stage_names else start)

    def _open(self, source: str, frozen: bool = False, lazily: bool = False) -> Bundle:
        """Always from disk, so that a resumed run sees exactly what an unbroken one does."""
        if source in self.recipe.stage_names:
            # A stage's whole model is no base for an adapter, which would then break if the run were moved.
            folder = self.folder.stage(source)
            if lazily:
                return load_lazily(folder)
            return load_frozen(folder) if frozen and adapter_in(folder) else load_bundle(folder)
        return load_outside_model(
            self.recipe, source, self.corpus.tokenizer, self.command.originals, frozen, lazily
        )

    def _objective(self, stage: StageConfig, model: LanguageModel, clock: Clock) -> Objective:
        corpus, context = self.corpus, self.recipe.context_of(stage)
        return stage.objective.build(
            ObjectiveSetting(
                clock,
                self.device,
                corpus.tokenizer,
                corpus.train,
                context,
                self._open,
                self.folder.data,
                model.task,
            )
        )

    def _compressed_at_once(self, builder: StageBuilder) -> Parallel:
        """With the goal of each schedule reached in one step, and no training."""
        bundle = builder.bundle()
        model = bundle.model
        if self.recipe.parallel.kind != "fsdp" or self.group.size == 1:  # Else it may not fit the device.
            model.to(self.device)
        setting = self._method_setting(builder.data(model), bundle, Clock(total=0))
        start_methods(model, builder.stage.methods, setting, builder.stage.keep_zeros).finalize()
        return Parallel(model, self.group)

    def _score(self, parallel: Parallel, context: int) -> dict[str, Any]:
        valid, tokenizer = self.corpus.held_out["valid"], self.corpus.tokenizer
        runtime = TorchRuntime(Bundle(parallel.model.eval(), tokenizer, context))
        return asdict(
            parallel.evaluated(
                lambda group: Scorer(valid, tokenizer, context, self.report_tokens, group=group)(runtime)
            )
        )

    def _save(self, stage: StageConfig, bundle: Bundle, facts: dict[str, Any]) -> None:
        with atomic(self.folder.stage(stage.name)) as draft:
            (write_folder if tuning_of(bundle.model).base is None else write_adapter_folder)(bundle, draft)
            (draft / FACTS_FILE).write_text(json.dumps(facts, indent=2))
