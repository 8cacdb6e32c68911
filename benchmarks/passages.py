"""Scores of a GGUF file in llama.cpp, on passages that are the same for every vocabulary."""

import math
from collections.abc import Iterator
from pathlib import Path

import torch

from parelm.runtimes.llamacpp import LlamaRuntime

PASSAGES, CHARACTERS = 24, 1200


def passages(text_file: Path, count: int = PASSAGES) -> Iterator[str]:
    """They are spread evenly and cut at spaces."""
    text = text_file.read_text(encoding="utf-8-sig")
    for index in range(count):
        start = index * (len(text) - CHARACTERS) // (count - 1)
        passage = text[start : start + CHARACTERS]
        yield passage[passage.index(" ") : passage.rindex(" ")]


def bits_per_byte(model: Path, text_file: Path) -> float:
    """Each passage is read alone, after the end-of-text token."""
    runtime = LlamaRuntime(model)
    nats = size = 0.0
    for passage in passages(text_file):
        ids = torch.tensor([[runtime.codec.eos_id, *runtime.codec.encode(passage)]])
        nats += float(runtime.losses(ids[:, :-1], ids[:, 1:])[0].sum())
        size += len(passage.encode())
    return nats / math.log(2) / size


def divergences(models: list[Path], original: Path, text_file: Path, count: int = PASSAGES) -> list[float]:
    """KL(original ‖ model) in nats a token, on the same passages. The original's predictions are kept beside it."""

    def log_probs(model: Path) -> Iterator[torch.Tensor]:
        runtime = LlamaRuntime(model)
        for passage in passages(text_file, count):
            ids = runtime.codec.encode_plain(passage, opens=True)
            yield runtime.window_logits([runtime.codec.eos_id, *ids[:-1]]).log_softmax(-1)

    kept = original.with_suffix(f".{text_file.parent.name}-{text_file.stem}-{count}.pt")
    if not kept.exists() or kept.stat().st_mtime < original.stat().st_mtime:
        torch.save(list(log_probs(original)), kept)
    wanted = torch.load(kept, mmap=True)
    return [
        float(
            torch.cat(
                [(p.exp() * (p - q)).sum(-1) for p, q in zip(wanted, log_probs(model), strict=True)]
            ).mean()
        )
        for model in models
    ]
