"""Continues a prompt, a token at a time, on the runtime's cache."""

import codecs
import logging
from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, ValidationError
from torch import Tensor

from parelm.core.config import Config, Count, parse
from parelm.core.errors import RunError, UserError, warn_once
from parelm.data.tokenizers.base import Codec
from parelm.data.tokenizers.generation import sampling_of, unapplied
from parelm.runtimes.base import Runtime

log = logging.getLogger(__name__)

# Chooses the next token in place of sampling, given those that were written so far and the logits.
Picker = Callable[[list[int], Tensor], int]


class Sampling(Config):
    max_tokens: NonNegativeInt = 100
    temperature: NonNegativeFloat = 0.8  # 0 always takes the likeliest token.
    top_k: NonNegativeInt = 40  # 0 keeps all.
    top_p: float = Field(1.0, gt=0, le=1)
    repetition_penalty: PositiveFloat = 1.0  # Divides the probability of tokens already in the text.
    seed: NonNegativeInt | None = Field(None, lt=1 << 63)
    beams: Count | None = None  # Of an encoder-decoder, which searches in place of sampling.
    length_penalty: NonNegativeFloat = 1.0
    echo: bool = False  # Whether a continuation begins with its prompt.


def with_model_defaults(sampling: Sampling, codec: Codec) -> Sampling:
    """What the user left out comes from the model's generation settings.

    Not its repetition penalty: that scales logits, and ours divides probabilities.
    """
    own = sampling_of(codec.generation)
    defaults = {key: own[key] for key in ("temperature", "top_k", "top_p") if key in own}
    if defaults.get("top_k", 0) < 0:  # Some servers write -1 for all.
        defaults["top_k"] = 0
    ignored = unapplied(codec.generation)
    for key in list(defaults):
        try:
            Sampling.model_validate({key: defaults[key]})
        except ValidationError:
            ignored.append(key)
            del defaults[key]
    if ignored:
        warn_once(
            f"parelm does not apply the model's {', '.join(ignored)}, so transformers may generate otherwise"
        )
    return parse(
        Sampling, defaults | sampling.model_dump(exclude_unset=True), "the model's generation settings"
    )


def sample(logits: Tensor, sampling: Sampling, seen: list[int], generator: torch.Generator) -> int:
    if sampling.repetition_penalty != 1:
        logits = logits.clone()
        logits[seen] -= torch.tensor(sampling.repetition_penalty).log()
    # Between two tokens the caches are cold, and numpy's calls are then far cheaper than PyTorch's.
    values, count = logits.numpy(), min(sampling.top_k or len(logits), len(logits))
    tokens = _likeliest(values, count) if sampling.temperature else np.array([values.argmax()])
    if not np.isfinite(values[tokens].max()):
        raise RunError("The model's predictions are not finite. Check it with `parelm eval`.")
    if sampling.temperature == 0:
        return int(tokens[0])
    weights = np.exp((values[tokens] - values[tokens[0]]).astype(np.float64) / sampling.temperature)
    if sampling.top_p < 1:
        weights = weights[weights.cumsum() - weights < sampling.top_p * weights.sum()]
    waits = torch.empty(len(weights)).exponential_(generator=generator).numpy()
    return int(tokens[(weights / waits).argmax()])  # The first of some exponential clocks to ring.


def _likeliest(values: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """In falling order. The highest of each of `count` runs bound them from below, so few need sorting."""
    runs = values[: len(values) // count * count].reshape(count, -1)
    candidates = np.flatnonzero(~(values < runs.max(1).min()))
    return candidates[np.argsort(-values[candidates], kind="stable")[:count]]


def seeded_generator(sampling: Sampling) -> torch.Generator:
    generator = torch.Generator()
    return generator.manual_seed(generator.seed() if sampling.seed is None else sampling.seed)


def check_prompt(runtime: Runtime, ids: list[int]) -> None:
    if runtime.max_context is not None and len(ids) > runtime.max_context:
        raise UserError(
            f"The prompt has {len(ids)} tokens, and the model reads {runtime.max_context}. Shorten it."
        )


def generate_ids(runtime: Runtime, prompt: str, sampling: Sampling) -> Iterator[int]:
    codec = runtime.codec
    ids = codec.encode(prompt) or [codec.start_id]
    if codec.bos_id is not None and ids[0] != codec.bos_id:  # A chat template may have written it.
        ids.insert(0, codec.bos_id)
    yield from continue_ids(runtime, ids, sampling, codec.end_ids)


def continue_ids(
    runtime: Runtime,
    prompt: list[int],
    sampling: Sampling,
    end_ids: Collection[int],
    pick: Picker | None = None,
) -> Iterator[int]:
    codec, ids = runtime.codec, list(prompt)
    check_prompt(runtime, ids)
    generator = seeded_generator(sampling)
    room = len(ids) + sampling.max_tokens
    if not runtime.carries_state:
        # Past the context that it was trained with a model writes nonsense, so the window slides there.
        room = min(room, runtime.max_context or runtime.context)
    suppressed = torch.tensor(codec.generation.get("suppress_tokens", []), dtype=torch.long)

    if len(ids) > room:
        log.warning("The prompt has %d tokens, and the model reads only its last %d", len(ids), room)
    runtime.reset(room)
    unread, held = ids[-room:], 0
    for _ in range(sampling.max_tokens):
        if held + len(unread) > room:
            runtime.reset(room)
            unread, held = ids[-max(1, room // 2) :], 0
        logits = runtime.feed(unread)
        if len(suppressed):
            logits = logits.index_fill(0, suppressed, -torch.inf)
        token = sample(logits, sampling, ids, generator) if pick is None else pick(ids[len(prompt) :], logits)
        if token in end_ids:
            return
        yield token
        ids.append(token)
        unread, held = [token], held + len(unread)


def generate_text(runtime: Runtime, prompt: str, sampling: Sampling) -> Iterator[str]:
    owes_space = runtime.codec.spaces_follow_words and bool(prompt[-1:].strip())
    lead = prompt * sampling.echo + " " * owes_space
    return detokenized(runtime.codec, generate_ids(runtime, prompt, sampling), lead)


def detokenized(codec: Codec, ids: Iterable[int], lead: str = "") -> Iterator[str]:
    """In pieces, each as soon as its characters are whole. `lead` is held back until the first is made."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    for token in ids:
        if text := lead + decoder.decode(codec.token_bytes[token]):
            lead = ""
            yield text
    if text := lead + decoder.decode(b"", final=True):
        yield text
