"""Runs a task model over examples of any length, and parts its head's outputs by example."""

import itertools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parelm.core.errors import UserError
from parelm.data.batch import IGNORED, Batch
from parelm.data.labeled.batches import word_batch
from parelm.data.labeled.encoding import LabeledEncoder
from parelm.data.labeled.scheme import Example
from parelm.data.task_spec import reads_rows
from parelm.inference.structured_decoding import Scores
from parelm.runtimes.base import BATCH_TOKENS, Runtime

log = logging.getLogger(__name__)

Outputs = dict[str, Scores]  # Of one example, by the head's names: [words, ...], or [texts, ...] for a row.

_SHORTEST_SHARE = 0.8  # Of the longest example in a batch, so that little is padding.


class Labeled(NamedTuple):
    found: Example  # With the model's labels in place of any that it came with.
    losses: list[float]  # Of the labels that it came with, where the model has those.
    confidence: float  # The probability of all that was found.
    is_tagged: bool = False  # Whether the parts of speech are the model's too.
    probabilities: Sequence[float] = ()  # Of each class.


def batch_outputs(runtime: Runtime, batch: Batch) -> list[Outputs]:
    found = {name: logits.float().numpy() for name, logits in runtime.logits(batch).items()}
    counts = (
        [None] * len(batch.inputs) if reads_rows(runtime.task) else (batch.targets != IGNORED).sum(1).tolist()
    )
    return [{name: logits[row, :count] for name, logits in found.items()} for row, count in enumerate(counts)]


def outputs_for(runtime: Runtime, examples: Sequence[Example], context: int | None = None) -> list[Outputs]:
    """`context` is that of a store, which has already said what it cuts."""
    tokenizer = runtime.tokenizer
    bare = [example._replace(labels=()) for example in examples]
    encoded = LabeledEncoder(tokenizer, context or runtime.context).examples(bare)
    owners = [count - 1 for count in itertools.accumulate(not row.continues for row in encoded)]
    lengths = [max(len(row.columns["x"]), len(row.columns.get("y", ()))) for row in encoded]
    for owner, length in zip(owners, lengths, strict=True):
        if runtime.max_context is not None and length > runtime.max_context:
            raise UserError(
                f"{examples[owner].place}: the sentence has {len(examples[owner].words)} words, and the model has "
                f"{runtime.max_context} positions. Split it."
            )
    cut = [examples[owner].place for owner, row in zip(owners, encoded, strict=True) if row.shortened]
    if cut and context is None:
        log.warning(
            "%s and %d more are over %d tokens, and were not read whole",
            cut[0],
            len(cut) - 1,
            runtime.context,
        )
    order, found = sorted(range(len(encoded)), key=lengths.__getitem__, reverse=True), dict[int, Outputs]()
    while len(found) < len(order):
        longest = lengths[order[len(found)]]
        fitting = order[len(found) : len(found) + max(1, BATCH_TOKENS // longest)]
        numbers = [number for number in fitting if lengths[number] >= _SHORTEST_SHARE * longest]
        batch = word_batch([encoded[number].columns for number in numbers], tokenizer.pad_id)
        found |= zip(numbers, batch_outputs(runtime, batch), strict=True)
    groups = itertools.groupby(range(len(encoded)), owners.__getitem__)
    return [_joined([(found[number], encoded[number].answers) for number in rows]) for _, rows in groups]


def _joined(windows: list[tuple[Outputs, slice]]) -> Outputs:
    if len(windows) == 1:
        return windows[0][0]
    return {
        name: np.concatenate([outputs[name][answers] for outputs, answers in windows])
        for name in windows[0][0]
    }
