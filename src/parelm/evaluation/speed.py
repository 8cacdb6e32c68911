"""Times prompt processing and decoding. Models take turns, so that a busy machine slows them all alike."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from parelm.data.batch import IGNORED, Batch, asking_everywhere
from parelm.data.task_spec import is_labeled
from parelm.runtimes.base import Runtime

PROMPT_TOKENS = 256
DECODE_TOKENS = 64
_DECODE_AFTER = 32
_FEWEST_ROUNDS = 3
_LEAST_CHANGE = 1.05


@dataclass(frozen=True)
class TokensPerSecond:
    """Tokens a second: the median, slowest and fastest round."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, rates: Sequence[float]) -> "TokensPerSecond":
        return cls(statistics.median(rates), min(rates), max(rates))

    def against(self, before: "TokensPerSecond") -> str:
        """A change counts only if the two spreads do not overlap, and it shows in one decimal."""
        if max(self.median / before.median, before.median / self.median) < _LEAST_CHANGE:
            return "no clear change"
        if self.low > before.high:
            return f"{self.median / before.median:.1f}x faster"
        if self.high < before.low:
            return f"{before.median / self.median:.1f}x slower"
        return "no clear change"


@dataclass(frozen=True)
class Speed:
    runtime: str
    prompt: TokensPerSecond
    decode: TokensPerSecond | None  # An encoder does not decode.


def measure_speeds(
    runtimes: Sequence[Runtime],
    rounds: int = 5,
    prompt_tokens: int = PROMPT_TOKENS,
    decode_tokens: int = DECODE_TOKENS,
    enough_seconds: float = math.inf,
) -> list[Speed]:
    """Past `enough_seconds`, it takes only as many rounds as a spread needs."""
    room = min(runtime.max_context or prompt_tokens + decode_tokens + _DECODE_AFTER for runtime in runtimes)
    lead = max(1, min(_DECODE_AFTER, room // 3, decode_tokens // 2))
    lengths = min(prompt_tokens, room), lead, max(1, min(decode_tokens, room - lead))
    for runtime in runtimes:  # The first calls allocate.
        time_round(runtime, lengths[0], lead, 1)
    timings, deadline = list[list[tuple[float, float]]](), time.monotonic() + enough_seconds
    while len(timings) < rounds and (len(timings) < _FEWEST_ROUNDS or time.monotonic() < deadline):
        timings.append([time_round(runtime, *lengths) for runtime in runtimes])
    return [
        Speed(runtime.name, TokensPerSecond.of(prompt), TokensPerSecond.of(decode) if any(decode) else None)
        for runtime, own in zip(runtimes, zip(*timings, strict=True), strict=True)
        for prompt, decode in [zip(*own, strict=True)]
    ]


def time_round(runtime: Runtime, prompt_tokens: int, lead: int, decode_tokens: int) -> tuple[float, float]:
    """Tokens a second: reading a prompt in one call, and decoding single tokens after `lead` others."""
    room = max(prompt_tokens, lead + decode_tokens)
    ids = [index % runtime.codec.vocab_size for index in range(room)]
    if runtime.task not in ("causal", "dialogues"):
        return _time_bidirectional(runtime, torch.tensor([ids]), prompt_tokens, lead, decode_tokens)
    runtime.reset(room)
    began = time.perf_counter()
    runtime.feed(ids[:prompt_tokens])
    prompt_throughput = prompt_tokens / (time.perf_counter() - began)
    runtime.reset(room)
    runtime.feed(ids[:lead])
    began = time.perf_counter()
    for token in ids[lead : lead + decode_tokens]:
        runtime.feed([token])
    return prompt_throughput, decode_tokens / (time.perf_counter() - began)


def _time_bidirectional(
    runtime: Runtime, ids: torch.Tensor, prompt_tokens: int, lead: int, decode_tokens: int
) -> tuple[float, float]:
    """The prompt is what the encoder reads, with one prediction. A decoder's source has `lead` tokens."""
    prompt, began = ids[:, :prompt_tokens], time.perf_counter()
    if runtime.task != "seq2seq":
        if is_labeled(runtime.task):
            runtime.logits(asking_everywhere(runtime.task, prompt))
        else:
            runtime.predictions(Batch(prompt, prompt.masked_fill(torch.arange(prompt_tokens) > 0, IGNORED)))
        return prompt_tokens / (time.perf_counter() - began), 0.0
    runtime.begin_targets(prompt, None)
    runtime.extend_targets(ids[:, 0])
    prompt_throughput = prompt_tokens / (time.perf_counter() - began)
    runtime.begin_targets(ids[:, :lead], None)
    runtime.extend_targets(ids[:, 0])
    began = time.perf_counter()
    for token in ids[0, :decode_tokens]:
        runtime.extend_targets(token[None])
    return prompt_throughput, decode_tokens / (time.perf_counter() - began)
