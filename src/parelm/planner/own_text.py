"""Text that the model writes itself: the data of a plan that was given none, or what a specialist replays."""

import json
from pathlib import Path

import torch

from parelm.compression.calibration.written_text import write_rows
from parelm.core.errors import UserError
from parelm.core.files import write_text
from parelm.models.io.loading import load_lazily

OWN_TEXT, REPLAY_TEXT = "written.jsonl", "replay.jsonl"  # In the run's folder.
_SEED_APART = 1 << 20  # From that of the rows which calibration has it write besides.


def write_own_text(model: str, path: Path, tokens: int, seed: int, device: torch.device) -> None:
    """A document for each row. Special tokens are spelled out, so that a chat stays one."""
    bundle = load_lazily(model)
    bundle.model.to(device)
    tokenizer = bundle.tokenizer
    texts = [
        tokenizer.backend.decode(row[row[0] == tokenizer.start_id :], skip_special_tokens=False).replace(
            "\ufffd", ""
        )
        for row in write_rows(bundle, tokens, seed + _SEED_APART).tolist()
    ]
    if not any(map(str.strip, texts)):
        raise UserError(f"{model} writes nothing by itself. Give --data.")
    write_text(path, "".join(json.dumps({"text": text}) + "\n" for text in texts if text.strip()))
