"""Scores on conversations: the loss on the answers, and how the model's own answers compare with them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from parelm.data.batch import IGNORED, Batch
from parelm.data.chat.conversations import Conversation
from parelm.data.chat.rendering import ChatTemplate
from parelm.data.collate import evenly
from parelm.evaluation.perplexity import Scores
from parelm.inference.generate import Sampling, continue_ids
from parelm.runtimes.base import Runtime
from parelm.runtimes.pytorch import TorchRuntime

_SPARE_TOKENS = 32  # An answer that is longer than twice its reference and these has not stopped.


@dataclass(frozen=True)
class ChatScores(Scores):
    """The loss is on the answers' tokens. The shares are None where nothing was generated, as in validation."""

    answers: int = 0  # Generated greedily, each after the true conversation up to it.
    exact_match: float | None = None  # The share that equal their reference, outer spaces aside, and stop.
    stopped: float | None = None


class Attempt(NamedTuple):
    reference: str
    text: str
    stopped: bool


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


def attempt(
    runtime: Runtime, template: ChatTemplate, question: Conversation, most_tokens: float = math.inf
) -> Attempt:
    ((ids, trained, _),) = template.rows(question)
    reference = list(itertools.compress(ids, trained))[:-1]
    prompt = template.prompt_ids(question._replace(messages=question.messages[:-1]))
    limit = int(min(most_tokens, token_allowance(len(reference))))
    written = list(continue_ids(runtime, prompt, Sampling(max_tokens=limit, temperature=0), template.end_ids))
    decode = runtime.codec.decode
    return Attempt(decode(reference).strip(), decode(written).strip(), len(written) < limit)


def with_attempts(scores: Scores, attempts: Sequence[Attempt]) -> ChatScores:
    if not attempts:
        return ChatScores(**vars(scores))
    exact = sum(stopped and text == reference for reference, text, stopped in attempts)
    stops = sum(stopped for *_, stopped in attempts)
    return ChatScores(
        **vars(scores),
        answers=len(attempts),
        exact_match=exact / len(attempts),
        stopped=stops / len(attempts),
    )
