"""Walks through every stage without training, so that a fault in the last is found before the first starts."""

import itertools
import logging
from dataclasses import dataclass

import torch

from parelm.compression.base import Phase
from parelm.compression.stack import (
    check_order,
    check_timing,
    phase_reached,
    preflight_methods,
    sharing_weights,
)
from parelm.core.errors import UserError
from parelm.core.files import checksum
from parelm.data.batch import MODEL_NOUNS, is_annotation
from parelm.data.collate import Collator
from parelm.data.sources.finding import list_files
from parelm.data.stores.examples import ExampleStore
from parelm.data.tokenizers.base import require_same_ids
from parelm.evaluation.task_scores import check_lengths
from parelm.exporters.registry import check_export
from parelm.models.base import LanguageModel
from parelm.models.io.folder import Bundle
from parelm.models.task_model import with_head
from parelm.models.weights import count_parameters, weights_fingerprint
from parelm.objectives.base import PLAIN_OBJECTIVES
from parelm.recipes.schema import Recipe, StageConfig
from parelm.runner.corpus import Corpus, load_outside_model
from parelm.runner.dataloaders import StageData
from parelm.runner.memory import build_if_it_fits, warn_if_too_large
from parelm.training.activation_checkpointing import check_activation_checkpointing
from parelm.training.distributed.strategies import check_parallel
from parelm.training.loop import main_group

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Preflight:
    fingerprints: dict[str, str]  # Of the models and weights from outside the run.
    most_parameters: int


def preflight(recipe: Recipe, corpus: Corpus, device: torch.device, processes: int = 1) -> Preflight:
    models: dict[str, tuple[LanguageModel, Phase]] = {}
    fingerprints = {}
    for source in recipe.outside_models():
        bundle = load_outside_model(recipe, source, corpus.tokenizer)
        remedy = "Leave data.tokenizer.kind at auto, and use only models that share one tokenizer."
        require_same_ids(corpus.tokenizer, bundle.tokenizer, source, remedy)
        models[source] = bundle.model, phase_reached(bundle.model)
        fingerprints[source] = weights_fingerprint(bundle.model)

    for index, stage in enumerate(recipe.stages):
        start = recipe.start_of(index)
        try:
            model, reached = (
                models[start]
                if isinstance(start, str)
                else (build_if_it_fits(start, corpus.tokenizer.vocab_size), Phase.UPDATE)
            )
            if stage.init is not None:
                if (file := stage.init.file) is not None:
                    fingerprints[stage.init.source] = checksum(file)
                stage.init.apply(model, None if file else models[stage.init.source][0])
            for method in stage.methods:
                if method.needs_new_model and (isinstance(start, str) or stage.init):
                    raise UserError(f"{method.kind} would undo earlier training. Use it only on a new model.")
            model = with_head(sharing_weights(model), stage.head, corpus.tokenizer)
            models[stage.name] = model, check_order(stage.methods, reached)
            _check_objective(
                recipe, stage, model, {name: models[name][0] for name in stage.objective.models()}
            )
            check_parallel(recipe.parallel, processes, stage, model)
            _check_stage(recipe, stage, model, corpus)
            train = corpus.train
            row_tokens = (
                len(train) // train.count if isinstance(train, ExampleStore) else recipe.context_of(stage)
            )
            warn_if_too_large(recipe, stage, model, row_tokens, device, processes)
        except UserError as error:
            raise UserError(f"Stage '{stage.name}': {error}") from None
    if recipe.report.other_text is not None:
        list_files(recipe.report.other_text)
        if model.task != "causal":
            raise UserError(
                "report.other_text is scored in bits per byte, which needs a causal model. Drop it."
            )
    for export_format in recipe.export:
        check_export(Bundle(model, corpus.tokenizer, recipe.context_of(stage)), export_format)
    return Preflight(fingerprints, max(count_parameters(models[name][0]) for name in models))


def _check_objective(
    recipe: Recipe, stage: StageConfig, model: LanguageModel, teachers: dict[str, LanguageModel]
) -> None:
    objective = stage.objective
    if objective.tasks and model.task not in objective.tasks:
        other = "give the stage a head" if is_annotation(objective.tasks[0]) else "use another model"
        raise UserError(
            f"The model is {MODEL_NOUNS[model.task]}, which the objective '{objective.kind}' cannot train. "
            f"Set objective={PLAIN_OBJECTIVES[model.task]}, or {other}."
        )
    for name, teacher in teachers.items():
        teacher.check_context(recipe.context_of(stage), f"for {name}, the context")
    objective.check_models(model, teachers)


def _check_tasks(stage_data: StageData, corpus: Corpus, episode_batches: int) -> None:
    for name, (support, _) in corpus.held_out_tasks.items():
        stage_data.task_stream(name, support, seed=0, in_episodes=False)
    for name, store in corpus.tasks.items():
        if stage_data.task_stream(name, store, seed=0).batches_per_epoch < episode_batches:
            log.warning(
                "Task '%s' is so small that an episode's batches repeat its examples. Lower batch_size", name
            )


def _check_stage(recipe: Recipe, stage: StageConfig, model: LanguageModel, corpus: Corpus) -> None:
    context = recipe.context_of(stage)
    model.check_pad_id(corpus.tokenizer.pad_id)
    model.check_context(context, "the context")
    model.check_context(stage.validation.context or context, "validation.context")
    for store in (corpus.train, *corpus.held_out.values(), *itertools.chain(*corpus.held_out_tasks.values())):
        Collator(model.task, store, corpus.tokenizer)
        check_lengths(store, model.max_context)
    stage_data = StageData(stage, model, corpus, context)
    stream = stage_data.stream(seed=0)
    if stage.meta:
        _check_tasks(stage_data, corpus, stage.meta.batches)
    check_timing(stage.methods, stage_data.clock(stream))
    stage.steps_done(stage_data.clock(stream, recipe.fit_steps))
    stage.objective.rehearse(corpus.tokenizer, corpus.train)
    preflight_methods(stage.methods, model)
    if recipe.activation_checkpointing and stage.steps != 0:
        check_activation_checkpointing(model)
    main_group(stage, model, trained=False, others={})
