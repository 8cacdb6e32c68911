"""`adapt`: from a saved model and a few examples to a short recipe."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from parelm.core.errors import UserError
from parelm.models.loading import load_bundle, own_folder
from parelm.recipes.corpus import splits_of
from parelm.recipes.schema import PLAIN_OBJECTIVES, Recipe

_STEPS, _ROWS = 60, 4
_LONGEST_WINDOW, _SHORTEST_WINDOW, _FEWEST_WINDOWS = 256, 4, 8
_SAMPLE_CHARACTERS = 50_000
_HELD_OUT = 0.2


def adaptation_recipe(
    model: str, data: dict[str, Any], out: Path, load: Callable[[dict[str, Any]], Recipe]
) -> Recipe:
    """`load` applies the user's overrides. The model as it came is validated too, and may be the one kept."""
    folder = own_folder(model) or Path(model)
    if folder.is_dir() and out.resolve() in (folder.resolve(), folder.resolve().parent):
        raise UserError(f"{out} holds the model itself, which adapt leaves alone. Give a new --out.")
    bundle = load_bundle(model)
    stage = {
        "name": "adapt",
        "model": model,
        "objective": PLAIN_OBJECTIVES[bundle.model.task],
        "steps": _STEPS,
        "batch_size": _ROWS,
        "keep_context": True,
        "validation": {"every": "10%", "at_start": True},
    }

    def in_windows_of(context: int) -> Recipe:
        return load(
            {
                "data": data | {"hold_out": _HELD_OUT, "context": context, "tokenizer": "model"},
                "stages": [stage],
            }
        )

    draft = in_windows_of(bundle.context)
    train = splits_of(draft.data, paired=bundle.model.task == "seq2seq")["train"]
    if not train.is_running_text:
        return draft
    tokens = sum(map(len, bundle.tokenizer.encode_batch(list(train.texts(_SAMPLE_CHARACTERS)))))
    return in_windows_of(
        min(bundle.context, _LONGEST_WINDOW, max(_SHORTEST_WINDOW, tokens // _FEWEST_WINDOWS))
    )
