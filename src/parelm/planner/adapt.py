"""`adapt`: from a saved model and a few examples to a short recipe."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from parelm.core.errors import UserError
from parelm.data.stores.writing import items_in
from parelm.data.task_spec import is_labeled, spec_of
from parelm.models.base import LanguageModel
from parelm.models.hf import HuggingFaceModel
from parelm.models.io.loading import load_bundle, own_folder
from parelm.models.task_model import Embedder, body_of
from parelm.recipes.schema import Recipe
from parelm.runner.corpus import is_chat_model, splits_of
from parelm.runner.held_out_tasks import Adaptation

# Enough to fit a few pages of text. Validation keeps an earlier step if that is too many.
_STEPS, _ROWS = 60, 4
# A short text gets short windows, so that a batch still has several.
_LONGEST_WINDOW, _SHORTEST_WINDOW, _FEWEST_WINDOWS = 256, 4, 8
_SAMPLE_CHARACTERS = 50_000
_HELD_OUT = 0.2
# Of a task's examples. A fifth of fewer would judge too roughly to be worth their loss.
_FEWEST_TO_HOLD_OUT = 100
_TASK_ROWS, _TASK_EPOCHS = 8, 5
# A pretrained model has more to lose than a small one of ours, and a new label starts from nothing.
_RATES = {"hub": 1e-4, "own": 1e-3, "labels": 3e-3}


def adaptation_recipe(
    model: str, data: dict[str, Any], out: Path, load: Callable[[dict[str, Any]], Recipe]
) -> Recipe:
    """`load` applies the user's overrides. The model as it came is validated too, and may be the one kept."""
    folder = own_folder(model) or Path(model)
    if folder.is_dir() and out.resolve() in (folder.resolve(), folder.resolve().parent):
        raise UserError(f"{out} holds the model itself, which adapt leaves alone. Give a new --out.")
    bundle = load_bundle(model)
    stage: dict[str, Any] = {
        "name": "adapt",
        "model": model,
        "objective": spec_of(bundle.model.task).objective,
        "steps": _STEPS,
        "batch_size": _ROWS,
        "keep_context": True,
        "validation": {"every": "10%", "at_start": True},
    }

    def in_windows_of(context: int, hold_out: float = _HELD_OUT) -> Recipe:
        return load(
            {
                "data": data | {"hold_out": hold_out, "context": context, "tokenizer": "model"},
                "stages": [stage],
            }
        )

    draft = in_windows_of(bundle.context)
    detects = bundle.model.task == "causal"
    splits = splits_of(draft.data, bundle.model.task, (lambda: is_chat_model(model)) if detects else None)
    train = splits["train"].as_trained(bundle.tokenizer)
    data = data | train.options.model_dump(include={"text_field", "label_field", "pair_field"})
    recorded = Adaptation.of(model)
    if is_labeled(bundle.model.task):
        examples = sum(1 for _ in items_in(train.whole()))
        stage |= _task_settings(bundle.model, recorded, examples)
        stage |= {} if recorded is None else _as_meta_trained(recorded, examples)
        return in_windows_of(bundle.context, _HELD_OUT if examples >= _FEWEST_TO_HOLD_OUT else 0)
    if recorded is not None:
        stage |= _as_meta_trained(recorded, recorded.batch_size) | {"optimizer": _inner_optimizer(recorded)}
    if train.options.layout == "chats":
        return in_windows_of(bundle.model.max_context or bundle.context)
    if not train.is_running_text:
        return in_windows_of(bundle.context)
    tokens = sum(map(len, bundle.tokenizer.encode_batch(list(train.texts(_SAMPLE_CHARACTERS)))))
    return in_windows_of(
        min(bundle.context, _LONGEST_WINDOW, max(_SHORTEST_WINDOW, tokens // _FEWEST_WINDOWS))
    )


def _task_settings(model: LanguageModel, recorded: Adaptation | None, examples: int) -> dict[str, Any]:
    """A meta-trained model adapts with the optimizer that it was trained for."""
    optimizer: dict[str, Any] = {
        "kind": "adamw",
        "lr": _RATES["hub" if isinstance(body_of(model), HuggingFaceModel) else "own"],
    }
    if recorded is not None:
        optimizer = _inner_optimizer(recorded)
    # Labels that are new start from nothing.
    if not isinstance(model, Embedder):
        optimizer["groups"] = [{"match": "head.labels", "kind": "adamw", "lr": _RATES["labels"]}]
    steps = max(_STEPS, _TASK_EPOCHS * examples // _TASK_ROWS)
    return {"optimizer": optimizer, "steps": steps, "batch_size": min(_TASK_ROWS, examples)}


def _as_meta_trained(recorded: Adaptation, examples: int) -> dict[str, Any]:
    """The inner loop's steps, at its constant rate. Many examples still get an epoch."""
    rows = min(recorded.batch_size, examples)
    steps = max(recorded.steps, math.ceil(examples / rows))
    return {"steps": steps, "batch_size": rows, "schedule": {"kind": "constant", "warmup": 0}}


def _inner_optimizer(recorded: Adaptation) -> dict[str, Any]:
    return {"kind": recorded.inner.kind, "lr": recorded.inner.lr, "momentum": 0, "weight_decay": 0}
