"""Scores of a GGUF file in llama.cpp, on passages that are the same for every vocabulary."""

import math
from collections.abc import Iterator
from pathlib import Path

import torch
from llama_cpp import Llama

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
    """KL(original ‖ model) in nats a token, on the same passages."""
    threads = {"n_threads": torch.get_num_threads(), "n_threads_batch": torch.get_num_threads()}
    llamas = [
        Llama(str(path), n_ctx=1024, logits_all=True, verbose=False, **threads)
        for path in (original, *models)
    ]

    def log_probs(llama: Llama, ids: list[int]) -> torch.Tensor:
        llama.reset()
        llama.eval([llama.token_eos(), *ids[:-1]])
        return torch.from_numpy(llama.scores[: len(ids)]).log_softmax(-1)

    by_token = []
    for passage in passages(text_file, count):
        wanted, *others = (
            log_probs(llama, llama.tokenize(passage.encode(), add_bos=False)) for llama in llamas
        )
        by_token.append(torch.stack([(wanted.exp() * (wanted - found)).sum(-1) for found in others]))
    return torch.cat(by_token, 1).mean(1).tolist()
