"""Scores of a GGUF file in llama.cpp, on passages that are the same for every vocabulary."""

import math
from collections.abc import Iterator
from pathlib import Path

import torch

from parelm.runtimes.llamacpp import LlamaRuntime

PASSAGES, CHARACTERS = 24, 1200


def passages(text_file: Path, count: int) -> Iterator[str]:
    """They are spread evenly and cut at spaces."""
    text = text_file.read_text(encoding="utf-8-sig")
    for index in range(count):
        start = index * (len(text) - CHARACTERS) // (count - 1)
        passage = text[start : start + CHARACTERS]
        yield passage[passage.index(" ") : passage.rindex(" ")]


class Predictions:
    """A file's log-probabilities. Each passage is read alone, after the end-of-text token or the text `opening`."""

    def __init__(self, model: Path, text_file: Path, count: int = PASSAGES, opening: str = "") -> None:
        runtime, texts = LlamaRuntime(model), list(passages(text_file, count))
        first = runtime.codec.encode(opening) if opening else [runtime.codec.eos_id]
        self._log_probs, nats = [], 0.0
        for text in texts:
            ids = runtime.codec.encode_plain(text, opens=True)
            log_probs = runtime.window_logits([*first, *ids[:-1]])[len(first) - 1 :].log_softmax(-1)
            nats -= float(log_probs[range(len(ids)), ids].sum())
            self._log_probs.append(log_probs)
        self.bits_per_byte = nats / math.log(2) / sum(len(text.encode()) for text in texts)

    def divergence_from(self, original: "Predictions") -> float:
        """KL(original ‖ this), in nats a token."""
        pairs = zip(original._log_probs, self._log_probs, strict=True)
        return float(torch.cat([(p.exp() * (p - q)).sum(-1) for p, q in pairs]).mean())
