"""Scores on conversations: the loss on the answers, and how the model's own answers compare with them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parelm.data.batch import IGNORED, Batch
from parelm.data.chat.conversations import Conversation
from parelm.data.chat.rendering import ChatTemplate
from parelm.data.collate import evenly
from parelm.evaluation.json_answers import as_json
from parelm.evaluation.perplexity import Scores
from parelm.inference.batched import greedy_continuations
from parelm.runtimes.base import Runtime
from parelm.runtimes.pytorch import TorchRuntime

_SPARE_TOKENS = 32  # An answer that is longer than twice its reference and these has not stopped.
_THOUGHT_END = "</think>"


@dataclass(frozen=True)
class ChatScores(Scores):
    """The loss is on the answers' tokens. The shares are None where nothing was generated, as in validation."""

    answers: int = 0  # Generated greedily, each after the true conversation up to it.
    # The share that stop and equal their reference, outer spaces and reasoning aside. JSON counts by its values.
    exact_match: float | None = None
    stopped: float | None = None
    # Of the answers whose reference is JSON or a tool call, the share that are too.
    parsed: float | None = None


class Attempt(NamedTuple):
    reference: str
    text: str
    stopped: bool

    def _conclusions(self) -> tuple[str, str]:
        """The reference and the text, each without its reasoning."""
        return self.reference.rpartition(_THOUGHT_END)[2].strip(), self.text.rpartition(_THOUGHT_END)[
            2
        ].strip()

    @property
    def is_exact(self) -> bool:
        reference, text = self._conclusions()
        return self.stopped and (as_json(reference) or reference) == (as_json(text) or text)

    @property
    def parses(self) -> bool | None:
        """Whether it is JSON in its reference's wrappers. None if the reference is no JSON."""
        wanted, found = map(as_json, self._conclusions())
        if wanted is None:
            return None
        return self.stopped and found is not None and found.wrappers == wanted.wrappers


def scored_losses(runtime: Runtime, batch: Batch) -> Tensor:
    """Of a causal model. For chats, PyTorch computes logits only where there is a target."""
    scored = batch.targets != IGNORED
    if not (batch.packable and isinstance(runtime, TorchRuntime) and runtime.model.linear_head() is not None):
        return runtime.losses(batch.inputs, batch.targets.clamp_min(0))[0][scored]
    with torch.no_grad():
        model, batch = runtime.model, batch.to(runtime.model.device)
        scored = batch.targets != IGNORED
        return -model.selected_log_probs(model.read(batch).hidden[scored], batch.targets[scored, None])[
            :, 0
        ].cpu()


def questions_in(conversations: Sequence[Conversation], most: int | None = None) -> list[Conversation]:
    """Each answer as a conversation that ends with it. Some of them are taken from all over."""
    turns = [(conversation, turn) for conversation in conversations for turn in conversation.answers]
    chosen = (turns[index] for index in evenly(range(len(turns)), most))
    return [conversation.with_answers([turn]) for conversation, turn in chosen]


def token_allowance(reference_tokens: float) -> float:
    return 2 * reference_tokens + _SPARE_TOKENS


def attempts(
    runtime: Runtime, template: ChatTemplate, questions: Sequence[Conversation], most_tokens: float = math.inf
) -> list[Attempt]:
    references, prompts = [], []
    for question in questions:
        (row,) = template.rows(question)
        references.append(list(itertools.compress(row.ids, row.trained))[:-1])
        prompts.append(template.prompt_ids(question._replace(messages=question.messages[:-1])))
    limits = [int(min(most_tokens, token_allowance(len(reference)))) for reference in references]
    written, decode = greedy_continuations(runtime, prompts, limits, template.end_ids), runtime.codec.decode
    return [
        Attempt(decode(reference).strip(), decode(ids).strip(), len(ids) < limit)
        for reference, ids, limit in zip(references, written, limits, strict=True)
    ]


def answer_scores(tried: Sequence[Attempt]) -> dict[str, Any]:
    """The fields that `ChatScores` adds."""
    if not tried:
        return {}
    parses = [verdict for one in tried if (verdict := one.parses) is not None]
    return {
        "answers": len(tried),
        "exact_match": fmean(one.is_exact for one in tried),
        "stopped": fmean(one.stopped for one in tried),
        "parsed": fmean(parses) if parses else None,
    }
