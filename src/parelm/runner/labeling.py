"""Stores a task's examples. Those that have no labels get the labels of `data.labeled_by`."""

import functools
import logging
from pathlib import Path

from parelm.core.errors import UserError, warn_once
from parelm.data.labeled.encoding import LabeledEncoder
from parelm.data.labeled.matching import has_labels, label_names, matched
from parelm.data.labeled.scheme import Example, Scheme, has_scheme, scheme_of
from parelm.data.sources.splits import Split
from parelm.data.stores.tokens import Writing
from parelm.data.stores.writing import items_in, write_items
from parelm.data.task_spec import spec_of
from parelm.data.tokenizers.base import Tokenizer
from parelm.models.io.loading import load_tokenizer
from parelm.recipes.schema import Recipe
from parelm.runtimes.base import Runtime
from parelm.runtimes.opening import open_runtime
from parelm.tasks.headed.base import HeadedTask
from parelm.tasks.numbering import check_numbered_labels
from parelm.tasks.registry import task_named

log = logging.getLogger(__name__)


def write_labeled(
    folder: Path, split: Split, tokenizer: Tokenizer, recipe: Recipe, writing: Writing, is_scored: bool
) -> None:
    """Scores are on the examples that have labels. If none has, they are agreement with `data.labeled_by`."""
    scheme, context, model = scheme_of(tokenizer), recipe.data.context, split.options.labeled_by
    opened = functools.cache(lambda: _task_model(recipe, scheme.layout))
    if split.spread is None or split.spread.rest:  # A part that is held out is numbered as the rest is.
        check_numbered_labels(split, scheme, opened)
    examples = matched(list(items_in(split)), scheme, keep_unlabeled=True)
    if model is not None and scheme.from_checkpoint:
        examples = _without_stray_labels(examples, scheme)
    unlabeled = [example for example in examples if not has_labels([example])]
    if is_scored and has_labels(examples):
        examples, unlabeled = [example for example in examples if has_labels([example])], []
    scores_agreement = is_scored and bool(unlabeled)
    # Training on texts alone needs no labels, as the teacher gives all that is learned.
    if unlabeled and (is_scored or has_labels(examples)):
        task = task_named(scheme.layout)
        assert isinstance(task, HeadedTask)
        examples = [example for example in examples if example.labels]
        if is_scored:
            unlabeled = _as_many_as_scored(unlabeled, task, tokenizer, recipe)
        # An embedder's label is a text's nearest neighbor, which a lone text lacks.
        if is_scored or len(unlabeled) > 1 or len(task.layout.token_columns) == 1:
            log.info("Labeling %d examples of %s that have no label with %s", len(unlabeled), split, model)
            examples += task.label(opened(), unlabeled, min(context, opened().context))
    write_items(folder, examples, tokenizer, context, str(split), writing, model_labeled=scores_agreement)


def _without_stray_labels(examples: list[Example], scheme: Scheme) -> list[Example]:
    """A label that the model lacks, such as a question mark, counts as none."""
    strays = set(label_names(examples, scheme.layout)) - set(scheme.labels)
    if strays:
        warn_once(
            f"The model lacks the label '{min(strays)}', so the examples that have it count as unlabeled"
        )
    return [
        example if strays.isdisjoint(example.labels) else example._replace(labels=()) for example in examples
    ]


def _task_model(recipe: Recipe, task: str) -> Runtime:
    """`data.labeled_by`, or else the model whose labels the run has taken over."""
    trained = (source for source in recipe.outside_models() if has_scheme(load_tokenizer(source, task), task))
    model = recipe.data.labeled_by or next(trained)
    runtime = open_runtime(model, recipe.device)
    if runtime.task != task:
        raise UserError(
            f"{model} is {spec_of(runtime.task).noun}. Give data.labeled_by {spec_of(task).noun}."
        )
    return runtime


def _as_many_as_scored(
    examples: list[Example], task: HeadedTask, tokenizer: Tokenizer, recipe: Recipe
) -> list[Example]:
    if not isinstance(limit := recipe.report.max_tokens, int):
        return examples
    rows = LabeledEncoder(tokenizer, recipe.data.context).examples(examples)
    # An embedder's text is stored with its neighbor, which takes as many tokens again.
    share = limit / sum(len(row.columns["x"]) for row in rows) / len(task.layout.token_columns)
    return task.some_of(examples, max(share, recipe.report.examples / len(examples)))
