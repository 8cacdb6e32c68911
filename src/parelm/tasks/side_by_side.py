"""Scores, times and samples several models on the same work. A run's report and `compare` both use this."""

import itertools
import logging
import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parelm.core.allocator import SMALL_PROCESS, release_memory
from parelm.core.progress import ProgressBar
from parelm.data.chat.conversations import Conversation
from parelm.data.chat.rendering import ChatTemplate
from parelm.data.tokenizers.base import Tokenizer
from parelm.evaluation.chat_scores import attempts
from parelm.evaluation.speed import PROMPT_TOKENS, measure_speeds
from parelm.runtimes.base import Runtime
from parelm.tasks.kl import ROWS_AT_ONCE, Divergences

log = logging.getLogger(__name__)

Row = dict[str, Any]

SHOWN_ANSWERS = 3
SHOWN_TOKENS = 48
_ROUNDS = 7
_TIMED_WORK = 1e10  # Parameters × tokens of a prompt.
_SHORTEST_PROMPT = 16


class Passage(NamedTuple):
    ids: list[int]
    scored: list[bool]  # For each id but the first.
    bytes: float


def score_passages(
    runtimes: Sequence[Runtime], passages: Sequence[Sequence[Passage]], compared: Collection[int]
) -> list[Row]:
    """Each of `passages` is given in the tokens of every causal model, which reads it once.

    A row has the model's `scores`, and for the indices in `compared`, its `divergence` from the first model.
    """
    nats, divergences = [0.0] * len(runtimes), {index: Divergences() for index in compared}
    by_model = list(zip(*passages, strict=True))
    predictions = [_log_probs(runtime, own) for runtime, own in zip(runtimes, by_model, strict=True)]
    with ProgressBar("scoring", "passage", 0, len(passages)) as progress:
        for done, versions in enumerate(passages, start=1):
            wanted = next(predictions[0])
            for index, (runtime, own) in enumerate(zip(runtimes, versions, strict=True)):
                found = next(predictions[index]) if index else wanted
                targets = torch.tensor(list(itertools.compress(own.ids[1:], own.scored)))
                nats[index] -= float(found.gather(1, targets[:, None]).double().sum())
                if index in divergences:
                    # Another tool's file may split the text otherwise, or have another template.
                    same_ids = (
                        found if own.ids == versions[0].ids else next(_log_probs(runtime, versions[:1]))
                    )
                    divergences[index].add(wanted, same_ids)
                    del same_ids
                del found  # Each is as large as a small model.
            del wanted
            release_memory(above=SMALL_PROCESS)
            progress.advance_to(done)
    rows: list[Row] = []
    for index, (total, own_passages) in enumerate(zip(nats, by_model, strict=True)):
        tokens, size = sum(sum(one.scored) for one in own_passages), sum(one.bytes for one in own_passages)
        scores = {
            "loss": total / tokens,
            "bits_per_byte": total / math.log(2) / max(1, size),
            "tokens": tokens,
        }
        rows.append({"scores": scores})
        if index in divergences:
            rows[-1]["divergence"] = asdict(divergences[index].summary())
    return rows


def _log_probs(runtime: Runtime, passages: Sequence[Passage]) -> Iterator[Tensor]:
    # A long prompt needs no logits.
    scored = [list(itertools.dropwhile(operator.not_, passage.scored)) for passage in passages]
    windows = [(passage.ids[:-1], len(own)) for passage, own in zip(passages, scored, strict=True)]
    return map(_normalized, runtime.each_last_logits(windows), scored)


def _normalized(logits: Tensor, scored: list[bool]) -> Tensor:
    logits = (logits if all(scored) else logits[torch.tensor(scored)]).float()
    for rows in logits.split(ROWS_AT_ONCE):
        rows.copy_(rows.log_softmax(-1))
    return logits


def time_in_turns(runtimes: Sequence[Runtime], seconds: float, parameters: int = 0) -> list[Row | None]:
    """A model that reads its weights on demand has no speed. Models of many `parameters` get a short prompt."""
    quick = [runtime.to_time() for runtime in runtimes if not runtime.decodes_slowly]
    prompt = max(_SHORTEST_PROMPT, min(PROMPT_TOKENS, int(_TIMED_WORK / max(1, parameters)) // 16 * 16))
    speeds = iter(measure_speeds(quick, _ROUNDS, prompt, prompt // 4, seconds) if quick else ())
    return [None if runtime.decodes_slowly else asdict(next(speeds)) for runtime in runtimes]


def decode_each(runtimes: Sequence[Runtime], decode: Callable[[Runtime], str]) -> list[str]:
    found = []
    for runtime in runtimes:
        with runtime.ready_to_decode():
            found.append(decode(runtime))
    return found


def answer_each(
    runtimes: Sequence[Runtime],
    question: Conversation,
    tokenizer: Tokenizer | None = None,
    most_tokens: float = SHOWN_TOKENS,
) -> Row:
    """The `prompt`, its `reference`, and each model's `answers`. The template is `tokenizer`'s, or else its own."""
    references = []

    def answer(runtime: Runtime) -> str:
        (tried,) = attempts(runtime, ChatTemplate(runtime.codec, tokenizer), [question], most_tokens)
        references.append(tried.reference)
        return tried.text + ("" if tried.stopped else " ...")

    answers = decode_each(runtimes, answer)
    return {"prompt": question.messages[-2]["content"], "reference": references[-1], "answers": answers}
