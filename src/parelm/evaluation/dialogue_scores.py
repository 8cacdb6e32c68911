"""Reply perplexity, choice accuracy and BLEU, for each domain."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import torch

from parelm.data.batch import IGNORED, Batch
from parelm.data.labeled.scheme import Dialogue, Scheme
from parelm.evaluation.perplexity import perplexity_of
from parelm.models.task_model import DialogueModel, chooses_rightly

Turn = tuple[Dialogue, int]


@dataclass(frozen=True)
class ReplyScores:
    """BLEU is a mean over the domains."""

    bleu: float
    bleu_1: float  # Of single words alone.
    replies: int
    domains: dict[str, dict[str, float]]


@dataclass(frozen=True)
class DialogueScores:
    loss: float  # A token of the true replies.
    perplexity: float
    choice_accuracy: float
    tokens: int
    replies: int
    domains: dict[str, dict[str, float]]
    bleu: float | None = None  # Of greedy replies, as a mean over the domains. None in validation.
    bleu_1: float | None = None
    decoded: int = 0


class Judged(NamedTuple):
    """One reply."""

    nats: float
    tokens: int
    chosen: bool


def turns_of(dialogues: Sequence[Dialogue], scheme: Scheme) -> list[Turn]:
    """In the order of a store's examples."""
    return [(dialogue, turn) for dialogue in dialogues for turn in scheme.replies_in(dialogue)]


@torch.no_grad()
def judge(model: DialogueModel, batch: Batch) -> list[Judged]:
    batch = batch.to(model.device)
    hidden, scored = model.read(batch).hidden, batch.targets != IGNORED
    losses, counts = (
        -model.selected_log_probs(hidden[scored], batch.targets[scored][:, None]),
        scored.sum(1).tolist(),
    )
    logits = model.choice_logits(batch, hidden)
    nats = [float(reply_losses.sum()) for reply_losses in losses.split(counts)]
    return list(map(Judged, nats, counts, chooses_rightly(logits).tolist()))


def _by_domain(turns: Sequence[Turn]) -> dict[str, list[int]]:
    found = defaultdict(list)
    for number, (dialogue, _) in enumerate(turns):
        found[dialogue.domain].append(number)
    return dict(sorted(found.items()))


def score_replies(turns: Sequence[Turn], replies: Sequence[str]) -> ReplyScores:
    import sacrebleu

    references, domains = [dialogue.turns[turn] for dialogue, turn in turns], {}
    for domain, numbers in _by_domain(turns).items():
        given, wanted = ([texts[number] for number in numbers] for texts in (replies, references))
        domains[domain] = {
            name: sacrebleu.BLEU(lowercase=True, force=True, max_ngram_order=order)
            .corpus_score(given, [wanted])
            .score
            for name, order in (("bleu", 4), ("bleu_1", 1))
        }
    bleu, bleu_1 = (fmean(figures[name] for figures in domains.values()) for name in ("bleu", "bleu_1"))
    return ReplyScores(bleu, bleu_1, len(turns), domains)


def score_dialogues(
    turns: Sequence[Turn],
    judged: Sequence[Judged],
    decoded: Sequence[Turn],
    reply: Callable[[Dialogue, int], str],
) -> DialogueScores:
    def summary(some: Sequence[Judged]) -> dict[str, float]:
        loss = sum(judgement.nats for judgement in some) / sum(judgement.tokens for judgement in some)
        return {
            "loss": loss,
            "perplexity": perplexity_of(loss),
            "choice_accuracy": fmean(judgement.chosen for judgement in some),
        }

    overlap = score_replies(decoded, [reply(*turn) for turn in decoded]) if decoded else None
    domains = {
        domain: summary([judged[number] for number in numbers])
        | {"replies": len(numbers)}
        | (overlap.domains.get(domain, {}) if overlap else {})
        for domain, numbers in _by_domain(turns).items()
    }
    loss, perplexity, accuracy = summary(judged).values()
    bleu, bleu_1 = (overlap.bleu, overlap.bleu_1) if overlap else (None, None)
    tokens = sum(judgement.tokens for judgement in judged)
    return DialogueScores(
        loss, perplexity, accuracy, tokens, len(judged), domains, bleu, bleu_1, len(decoded)
    )
