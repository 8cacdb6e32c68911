"""Walks through every stage without training, so that a fault in the last is found before the first starts."""

import itertools
import logging
from dataclasses import replace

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
from parelm.data.collate import Collator
from parelm.data.sources.finding import list_files
from parelm.data.stores.examples import ExampleStore
from parelm.data.task_spec import is_labeled, spec_of
from parelm.data.tokenizers.base import Tokenizer, require_same_ids
from parelm.evaluation.task_scores import check_lengths
from parelm.exporters.registry import check_export
from parelm.models.base import LanguageModel
from parelm.models.io.folder import Bundle
from parelm.models.record import tuning_of
from parelm.models.weights import count_parameters
from parelm.recipes.schema import Recipe
from parelm.runner.builder import StageBuilder
from parelm.runner.command import Originals
from parelm.runner.corpus import (
    Corpus,
    keeps_base_frozen,
    load_outside_model,
    only_quantizes,
    streams_weights,
)
from parelm.runner.dataloaders import StageData
from parelm.runner.memory import build_if_it_fits, check_room_to_quantize, check_room_to_train
from parelm.runner.run_folder import RunFolder
from parelm.training.activation_checkpointing import check_activation_checkpointing
from parelm.training.distributed.strategies import check_parallel
from parelm.training.loop import main_group

log = logging.getLogger(__name__)


def preflight(
    recipe: Recipe,
    corpus: Corpus,
    folder: RunFolder,
    device: torch.device,
    processes: int,
    originals: Originals,
) -> int:
    """Returns the parameters of the largest model."""
    # By name: the outside models, then each stage's model in the shape that training would leave.
    bundles = {
        source: open_outside(recipe, corpus.tokenizer, source, originals)
        for source in recipe.outside_models()
    }
    phases = {source: phase_reached(bundle.model) for source, bundle in bundles.items()}

    def open_copy(source: str) -> Bundle:
        return replace(bundles[source], model=sharing_weights(bundles[source].model))

    for index, stage in enumerate(recipe.stages):
        builder = StageBuilder(
            recipe, corpus, index, open_model=open_copy, new_model=build_if_it_fits, priming_group=None
        )
        try:
            bundles[stage.name] = builder.bundle()
            model, start = bundles[stage.name].model, builder.start
            phases[stage.name] = check_order(
                stage.methods, phases[start] if isinstance(start, str) else Phase.UPDATE
            )
            _check_objective(builder, model, {name: bundles[name].model for name in stage.objective.models()})
            check_parallel(recipe.parallel, processes, stage, model)
            _check_model_reads_data(builder, model)
            check_room_to_train(recipe, stage, model, _tokens_per_row(builder), device, processes)
            _check_schedule(builder, model)
            _check_training(builder, model)
            if only_quantizes(stage) and not folder.stage(stage.name).is_dir():
                check_room_to_quantize(recipe, stage, model, folder)
        except UserError as error:
            raise UserError(f"Stage '{stage.name}': {error}") from None

    last = recipe.stages[-1]
    if recipe.source_gguf is not None:
        _check_source_gguf(recipe, recipe.source_gguf.file, corpus.tokenizer, originals)
    _check_outputs(recipe, Bundle(bundles[last.name].model, corpus.tokenizer, recipe.context_of(last)))
    return max(count_parameters(bundle.model) for bundle in bundles.values())


def open_outside(recipe: Recipe, tokenizer: Tokenizer, source: str, originals: Originals) -> Bundle:
    frozen = all(keeps_base_frozen(recipe, stage) for stage in recipe.stages)
    bundle = load_outside_model(recipe, source, tokenizer, originals, frozen, streams_weights(recipe))
    remedy = "Leave data.tokenizer.kind at auto, and use only models that share one tokenizer."
    require_same_ids(tokenizer, bundle.tokenizer, source, remedy)
    return bundle


def _check_objective(builder: StageBuilder, model: LanguageModel, teachers: dict[str, LanguageModel]) -> None:
    objective = builder.stage.objective
    if objective.tasks and model.task not in objective.tasks:
        other = "give the stage a head" if is_labeled(objective.tasks[0]) else "use another model"
        raise UserError(
            f"The model is {spec_of(model.task).noun}, which the objective '{objective.kind}' cannot train. "
            f"Set objective={spec_of(model.task).objective}, or {other}."
        )
    train = builder.corpus.train
    if (
        isinstance(train, ExampleStore)
        and not train.has_labels
        and objective.needs_labels()
        and builder.stage.steps != 0
    ):
        raise UserError(
            f"The training data has no labels, and the objective '{objective.kind}' needs them. Give labeled data, or "
            "distill with a weight of 1."
        )
    for name, teacher in teachers.items():
        teacher.check_context(builder.context, f"for {name}, the context")
    objective.check_models(model, teachers)


def _check_model_reads_data(builder: StageBuilder, model: LanguageModel) -> None:
    corpus = builder.corpus
    model.check_pad_id(corpus.tokenizer.pad_id)
    model.check_context(builder.context, "the context")
    model.check_context(builder.stage.validation.context or builder.context, "validation.context")
    for store in (corpus.train, *corpus.held_out.values(), *itertools.chain(*corpus.held_out_tasks.values())):
        Collator(model.task, store, corpus.tokenizer)  # Refuses data of a kind that the model cannot read.
        check_lengths(store, model.max_context)


def _check_schedule(builder: StageBuilder, model: LanguageModel) -> None:
    """The streams can be built, and every method's schedule fits the stage."""
    stage, data = builder.stage, builder.data(model)
    stream = builder.stream(data)
    if stage.meta:
        _check_tasks(data, stage.meta.batches)
    check_timing(stage.methods, data.clock(stream))  # Against the stage's own length, without `fit_steps`.
    builder.clock(data, stream)  # Refuses an `init.at` that the stage cannot start from.


def _check_tasks(data: StageData, episode_batches: int) -> None:
    for name, (support, _) in data.corpus.held_out_tasks.items():
        data.task_stream(name, support, seed=0, in_episodes=False)
    for name, store in data.corpus.tasks.items():
        if data.task_stream(name, store, seed=0).batches_per_epoch < episode_batches:
            log.warning(
                "Task '%s' is so small that an episode's batches repeat its examples. Lower batch_size", name
            )


def _check_training(builder: StageBuilder, model: LanguageModel) -> None:
    """Also gives the model the layers and the record that the methods would leave, for the stages after it."""
    stage, corpus = builder.stage, builder.corpus
    stage.objective.rehearse(corpus.tokenizer, corpus.train)
    preflight_methods(stage.methods, model, stage.keep_zeros)
    if builder.recipe.activation_checkpointing is True and stage.steps != 0:
        check_activation_checkpointing(model)
    # Refuses optimizer settings that do not fit the model.
    main_group(stage, model, trained=False, others={})


def _tokens_per_row(builder: StageBuilder) -> int:
    train = builder.corpus.train
    return len(train) // train.count if isinstance(train, ExampleStore) else builder.context


def _check_outputs(recipe: Recipe, final: Bundle) -> None:
    if recipe.report.other_text:
        list_files(recipe.report.other_text)
        if final.model.task != "causal":
            raise UserError(
                "report.other_text is scored in bits per byte, which needs a causal model. Drop it."
            )
    tuning = tuning_of(final.model)
    tuning.adapter = None if tuning.base is None else recipe.stages[-1].name  # Only then is one saved apart.
    for export_format in recipe.export:
        if export_format != "gguf" or recipe.source_gguf is None:
            check_export(final, export_format)


def _check_source_gguf(recipe: Recipe, file: str, tokenizer: Tokenizer, originals: Originals) -> None:
    """All but its matrices stays as it is, so nothing else of the model may change."""
    if not streams_weights(recipe) or len(models := recipe.outside_models()) != 1:
        raise UserError(
            "source_gguf is for a recipe that only applies gptq to one model, with steps: 0. Drop it."
        )
    own = originals.tokenizer(models[0])
    has_own_template = own.settings.get("chat_template") == tokenizer.settings.get("chat_template")
    if own.tokens != tokenizer.tokens or not has_own_template:
        raise UserError(
            f"{file} keeps its own vocabulary and chat template, and this run would change the model's. Calibrate on "
            "plain text, with the model's own tokenizer and template."
        )
    originals.source_gguf(file, models[0])
