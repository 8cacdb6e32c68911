"""Walks through every stage without training, so that a fault in the last is found before the first starts."""

from dataclasses import dataclass

from parelm.compression.base import Phase
from parelm.compression.stack import (
    check_order,
    check_timing,
    phase_reached,
    rehearse_methods,
    sharing_weights,
)
from parelm.core.errors import UserError
from parelm.data.finding import list_files
from parelm.data.tokenizer import require_same_ids
from parelm.exporters.exporting import check_export
from parelm.models.base import LanguageModel
from parelm.models.folder import Bundle
from parelm.models.weights import count_parameters, weights_fingerprint
from parelm.recipes.corpus import Corpus, load_outside_model
from parelm.recipes.schema import Recipe, StageConfig
from parelm.recipes.stage import open_stream
from parelm.training.loop import main_group


@dataclass(frozen=True)
class Rehearsal:
    fingerprints: dict[str, str]  # Of the models from outside the run.
    most_parameters: int


def rehearse(recipe: Recipe, corpus: Corpus) -> Rehearsal:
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
                else (start.build(corpus.tokenizer.vocab_size), Phase.UPDATE)
            )
            for method in stage.methods:
                if method.needs_new_model and isinstance(start, str):
                    raise UserError(f"{method.kind} would undo earlier training. Use it only on a new model.")
            model = sharing_weights(model)
            models[stage.name] = model, check_order(stage.methods, reached)
            teachers = {name: models[name][0] for name in stage.objective.models()}
            for name, teacher in teachers.items():
                teacher.check_context(recipe.context_of(stage), f"for {name}, the context")
            stage.objective.check_models(model, teachers)
            _rehearse_stage(recipe, stage, model, corpus)
        except UserError as error:
            raise UserError(f"Stage '{stage.name}': {error}") from None
    if recipe.report.other_text is not None:
        list_files(recipe.report.other_text)
    for export_format in recipe.export:
        check_export(Bundle(model, corpus.tokenizer, recipe.context_of(stage)), export_format)
    return Rehearsal(fingerprints, max(count_parameters(models[name][0]) for name in models))


def _rehearse_stage(recipe: Recipe, stage: StageConfig, model: LanguageModel, corpus: Corpus) -> None:
    context = recipe.context_of(stage)
    model.check_context(context, "the context")
    model.check_context(stage.validation.context or context, "validation.context")
    check_timing(
        stage.methods, stage.clock(open_stream(stage, model, corpus, context, seed=0).batches_per_epoch)
    )
    stage.objective.rehearse(corpus.tokenizer, corpus.train)
    rehearse_methods(stage.methods, model)
    main_group(stage, model, trained=False, others={})
