"""Builds one stage's parts, in order: model, methods, optimizers, restored state. Then trains and saves it."""

import json
import logging
import math
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch

from parelm.compression.base import MethodSetting, Phase
from parelm.compression.stack import MethodStack
from parelm.core.clock import Clock
from parelm.core.files import atomic
from parelm.data.streams import STREAMS, Batch, Opening, RandomWindows, Stream, in_reading_order
from parelm.evaluation.runtime import TorchRuntime
from parelm.evaluation.scoring import score
from parelm.models.base import LanguageModel
from parelm.models.folder import Bundle, write_folder
from parelm.models.loading import load_bundle
from parelm.models.weights import count_parameters
from parelm.objectives.base import ObjectiveSetting
from parelm.recipes.corpus import Corpus, load_outside_model
from parelm.recipes.run_folder import RunFolder
from parelm.recipes.schema import Recipe, StageConfig
from parelm.training.checkpoints import Checkpoints
from parelm.training.fit import fit
from parelm.training.loop import Trainer
from parelm.training.metrics import MetricsLog
from parelm.training.precision import Precision
from parelm.training.validation import Validator

log = logging.getLogger(__name__)

FACTS_FILE = "training.json"
_CALIBRATION_BATCH_TOKENS = 2048


def open_stream(stage: StageConfig, model: LanguageModel, corpus: Corpus, context: int, seed: int) -> Stream:
    sampling = stage.sampling or ("contiguous" if model.carries_state else "windows")
    # Contiguous rows carry state from one batch to the next, so accumulation simply reads further along.
    stream = STREAMS[sampling](corpus.train.ids, context, stage.batch_size, seed)
    stream.opening = Opening(corpus.tokenizer.start_id, stage.fresh_starts)
    return stream


@dataclass(frozen=True)
class StageRunner:
    recipe: Recipe
    corpus: Corpus
    folder: RunFolder
    device: torch.device
    report_tokens: int | None

    def run(self, index: int) -> None:
        recipe, stage = self.recipe, self.recipe.stages[index]
        context = recipe.context_of(stage)
        # By name, so that adding a stage leaves the others as they were.
        seed = zlib.crc32(f"{recipe.seed}/{stage.name}".encode())
        torch.manual_seed(seed)
        if self.device.type == "cuda" and torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats(self.device)
        start = recipe.start_of(index)
        facts = {}
        recovers = stage.steps != 0 and any(method.phase > Phase.UPDATE for method in stage.methods)
        at_once = all(method.acts_at_once for method in stage.methods)
        if isinstance(start, str) and recovers and not at_once:
            facts["before_recovery"] = self._score(self._compressed_at_once(stage, start, context), context)

        tokenizer = self.corpus.tokenizer
        begun = (
            self._open(start)
            if isinstance(start, str)
            else Bundle(start.build(tokenizer.vocab_size), tokenizer, context)
        )
        model = begun.model.to(self.device)
        # Rounding a model, or shrinking it in short windows, does not change how much it reads.
        keeps_context = stage.steps == 0 or recipe.budget is not None
        bundle = Bundle(model, tokenizer, begun.context if keeps_context else context)
        stream = open_stream(stage, model, self.corpus, context, seed)
        clock = stage.clock(stream.batches_per_epoch, recipe.fit_steps)
        methods = MethodStack(model, stage.methods, self._method_setting(stage, clock, context))
        if isinstance(start, str) and recovers and at_once:
            facts["before_recovery"] = self._score(bundle, context)
        objective = stage.objective.build(
            ObjectiveSetting(
                clock, self.device, bundle.tokenizer, self.corpus.train, context, self._open, self.folder.data
            )
        )
        precision = Precision(recipe.precision, self.device)
        trainer = Trainer(
            stage, model, objective, methods, stream, clock, precision, trained=isinstance(start, str)
        )
        log.info(
            "%s: %s parameters, on %s in %s",
            stage.name,
            f"{count_parameters(model):,}",
            self.device,
            precision.name,
        )

        outcome = fit(
            stage.name,
            trainer,
            Validator(
                stage.validation, trainer, Bundle(model, tokenizer, context), self.corpus.held_out["valid"]
            ),
            Checkpoints(self.folder.checkpoints, recipe.checkpoint, index + 1),
            MetricsLog(self.folder.path, stage.name, recipe.logging, trainer),
        )
        with atomic(self.folder.stage(stage.name)) as draft:
            write_folder(bundle, draft)
            (draft / FACTS_FILE).write_text(json.dumps({**facts, "training": asdict(outcome)}, indent=2))

    def _open(self, source: str) -> Bundle:
        """Always from disk, so that a resumed run sees exactly what an unbroken one does."""
        if source in self.recipe.stage_names:
            return load_bundle(self.folder.stage(source))
        return load_outside_model(self.recipe, source, self.corpus.tokenizer)

    def _method_setting(self, stage: StageConfig, clock: Clock, context: int) -> MethodSetting:
        def batches() -> Iterator[Batch]:
            ids = self.corpus.held_out["valid"].ids
            return (batch.to(self.device) for batch in in_reading_order(ids, context))

        def windows(tokens: int) -> Iterator[Batch]:
            rows = max(1, min(tokens, _CALIBRATION_BATCH_TOKENS) // context)
            stream = RandomWindows(self.corpus.train.ids, context, rows, self.recipe.seed)
            stream.opening = Opening(self.corpus.tokenizer.start_id, stage.fresh_starts)
            return (next(stream).to(self.device) for _ in range(math.ceil(tokens / rows / context)))

        return MethodSetting(clock, batches, windows)

    def _compressed_at_once(self, stage: StageConfig, start: str, context: int) -> Bundle:
        """With the goal of each schedule reached in one step, and no training."""
        bundle = self._open(start)
        bundle.model.to(self.device)
        MethodStack(
            bundle.model, stage.methods, self._method_setting(stage, Clock(total=0), context)
        ).finalize()
        return bundle

    def _score(self, bundle: Bundle, context: int) -> dict[str, Any]:
        bundle.model.eval()
        return asdict(
            score(TorchRuntime(bundle), self.corpus.held_out["valid"], context, None, self.report_tokens)
        )
