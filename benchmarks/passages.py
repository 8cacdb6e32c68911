"""Bits per byte of a GGUF file, on passages that are the same for every vocabulary."""

import math
from pathlib import Path

import torch

from parelm.runtimes.llamacpp import LlamaRuntime

PASSAGES, CHARACTERS = 24, 1200


def bits_per_byte(model: Path, text_file: Path) -> float:
    """The passages are spread evenly and cut at spaces. Each is read alone, after the end-of-text token."""
    runtime, text = LlamaRuntime(model), text_file.read_text(encoding="utf-8-sig")
    nats = size = 0.0
    for index in range(PASSAGES):
        start = index * (len(text) - CHARACTERS) // (PASSAGES - 1)
        passage = text[start : start + CHARACTERS]
        passage = passage[passage.index(" ") : passage.rindex(" ")]
        ids = torch.tensor([[runtime.codec.eos_id, *runtime.codec.encode(passage)]])
        nats += float(runtime.losses(ids[:, :-1], ids[:, 1:])[0].sum())
        size += len(passage.encode())
    return nats / math.log(2) / size
