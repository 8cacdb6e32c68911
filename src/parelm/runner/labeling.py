"""Held-out examples that have no labels get those of `data.labeled_by`, so that scores are agreement with it."""

import logging
from pathlib import Path

from parelm.core.errors import UserError
from parelm.data.labeled.encoding import LabeledEncoder
from parelm.data.labeled.matching import has_labels, matched
from parelm.data.labeled.scheme import scheme_of
from parelm.data.sources.splits import Split
from parelm.data.stores.tokens import Writing
from parelm.data.stores.writing import items_in, write_items
from parelm.data.task_spec import layout_for, spec_of
from parelm.data.tokenizers.base import Tokenizer
from parelm.recipes.schema import Recipe
from parelm.runtimes.opening import open_runtime
from parelm.tasks.headed.base import HeadedTask
from parelm.tasks.registry import task_named

log = logging.getLogger(__name__)


def write_held_out(
    folder: Path, split: Split, tokenizer: Tokenizer, recipe: Recipe, writing: Writing
) -> None:
    """The model labels only as many as the report will score."""
    scheme, context, model = scheme_of(tokenizer), recipe.data.context, split.options.labeled_by
    examples, task = matched(list(items_in(split)), scheme), task_named(scheme.layout)
    assert isinstance(task, HeadedTask) and model is not None
    needs_labels = not has_labels(examples)
    if needs_labels:
        if isinstance(limit := recipe.report.max_tokens, int):
            tokens = sum(
                len(row.columns["x"]) for row in LabeledEncoder(tokenizer, context).examples(examples)
            )
            # An embedder's text is stored with its neighbor, which takes as many tokens again.
            examples = task.some_of(examples, limit / tokens / len(layout_for(task.name).token_columns))
        runtime = open_runtime(model, recipe.device)
        if runtime.task != task.name:
            raise UserError(f"{model} is {spec_of(runtime.task).noun}. Give data.labeled_by {task.noun}.")
        log.info("Labeling %d held-out examples of %s with %s", len(examples), split, model)
        examples = task.label(runtime, examples, min(context, runtime.context))
    write_items(folder, examples, tokenizer, context, str(split), writing, model_labeled=needs_labels)
