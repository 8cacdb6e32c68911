"""Masked tokens."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from parelm.core.errors import UserError
from parelm.data.batch import IGNORED, Batch
from parelm.data.masking import require_mask_token
from parelm.data.tokenizers.base import Tokenizer
from parelm.evaluation.perplexity import perplexity_of
from parelm.evaluation.task_scores import MaskedScores, losses_and_hits, mean_of
from parelm.inference.generate import Sampling, check_prompt
from parelm.models.native.electra import Electra
from parelm.runtimes.base import Runtime
from parelm.tasks.base import WITH_RECOVERY, Column, Quality, Sample, Task

if TYPE_CHECKING:
    from parelm.tasks.scorer import Scorer

SHOWN_TOKENS = 64


class Masked(Task):
    name = "masked"
    noun = "a masked language model"
    objective = "masked"
    contents = ("text", "sequences", "masked")
    reads_masks = True
    quality = Quality("loss", "masked loss", "lower")
    columns = (Column("loss", "masked loss", ".4f", WITH_RECOVERY), Column("accuracy", "accuracy", ".1%"))

    def score(self, scorer: "Scorer", runtime: Runtime, electra: Electra | None) -> MaskedScores:
        losses, right = scorer.over_batches(runtime, lambda batch: at_masks(runtime, batch, scorer.tokenizer))
        loss = mean_of(losses)
        return MaskedScores(loss, perplexity_of(loss), mean_of(right), len(losses), scorer.context)

    def sample(self, runtime: Runtime, scorer: "Scorer", electra: Electra | None = None) -> Sample:
        row, decode = scorer.opening(runtime, 1), scorer.tokenizer.decode
        guesses, parts = iter(runtime.predictions(row).argmax(1).tolist()), []
        for shown, wanted in zip(
            row.inputs[0, :SHOWN_TOKENS].tolist(), row.targets[0].tolist(), strict=False
        ):
            if wanted == IGNORED:
                parts.append(decode([shown]))
            elif (guess := next(guesses)) == wanted:
                parts.append(noted(decode([guess]), ": right"))
            else:
                parts.append(noted(decode([guess]), f" for {decode([wanted]).strip()}"))
        return Sample("", "".join(parts).strip())

    def _answer(self, runtime: Runtime, prompt: str, options: Sampling) -> Iterator[str]:
        tokenizer = runtime.tokenizer
        mask = require_mask_token(tokenizer)
        # A mask stands for a token with its space.
        first, *rest = tokenizer.encode_batch(re.split(rf" ?{re.escape(tokenizer.tokens[mask])}", prompt))
        if not rest:
            raise UserError(f"This model fills in masks. Put {tokenizer.tokens[mask]} in the prompt.")
        ids = framed(runtime, first + [index for part in rest for index in (mask, *part)])
        ids[ids == mask] = runtime.predictions(Batch(ids, ids.masked_fill(ids != mask, IGNORED))).argmax(1)
        return iter([tokenizer.decode(ids[0].tolist()).strip()])


def at_masks(runtime: Runtime, batch: Batch, tokenizer: Tokenizer) -> tuple[Tensor, Tensor]:
    shown = batch.inputs == require_mask_token(tokenizer)
    return losses_and_hits(runtime, replace(batch, targets=batch.targets.masked_fill(~shown, IGNORED)))


def framed(runtime: Runtime, ids: list[int]) -> Tensor:
    codec = runtime.codec
    ids = ids if codec.bos_id is None else [codec.bos_id, *ids, codec.eos_id]
    check_prompt(runtime, ids)
    return torch.tensor([ids])


def noted(token: str, note: str) -> str:
    """In brackets, with the token's own spaces outside them."""
    before, text, after = token.partition(token.strip() or token) if token else ("", "", "")
    return f"{before}[{text}{note}]{after}"


TASKS = [Masked()]
