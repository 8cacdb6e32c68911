"""`adapt`: from a saved model and a few examples to a short recipe."""

from pathlib import Path
from typing import Any

from parelm.core.errors import UserError
from parelm.models.loading import load_bundle, own_folder
from parelm.recipes.corpus import splits_of
from parelm.recipes.schema import PLAIN_OBJECTIVES, DataConfig

_STEPS, _ROWS = 60, 4
_LONGEST_WINDOW, _SHORTEST_WINDOW, _FEWEST_WINDOWS = 256, 4, 8
_SAMPLE_CHARACTERS = 50_000
_HELD_OUT = 0.2


def adaptation_recipe(model: str, data: dict[str, Any], out: Path) -> dict[str, Any]:
    """The model as it came competes with every later one, so on the held-out examples it cannot get worse."""
    folder = own_folder(model) or Path(model)
    if folder.is_dir() and out.resolve() in (folder.resolve(), folder.resolve().parent):
        raise UserError(f"{out} holds the model itself, which adapt leaves alone. Give a new --out.")
    bundle = load_bundle(model)
    settings = DataConfig(**data, hold_out=_HELD_OUT)
    train = splits_of(settings, paired=bundle.model.task == "seq2seq")["train"]
    context = bundle.context
    if train.is_running_text:
        tokens = sum(map(len, bundle.tokenizer.encode_batch(list(train.texts(_SAMPLE_CHARACTERS)))))
        context = min(context, _LONGEST_WINDOW, max(_SHORTEST_WINDOW, tokens // _FEWEST_WINDOWS))
    stage = {
        "name": "adapt",
        "model": model,
        "objective": PLAIN_OBJECTIVES[bundle.model.task],
        "steps": _STEPS,
        "batch_size": _ROWS,
        "keep_context": True,
        "validation": {"every": "10%", "at_start": True},
    }
    return {
        "data": data | {"hold_out": _HELD_OUT, "context": context, "tokenizer": "model"},
        "stages": [stage],
    }
