"""Loss, perplexity and bits per byte over a token store, in sliding windows."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from parelm.core.config import TokenLimit
from parelm.core.errors import UserError
from parelm.core.group import ALONE, Group
from parelm.data.stores.id_files import Ids
from parelm.data.stores.tokens import TokenStore
from parelm.runtimes.base import Runtime

_FEWEST_AUTO_TOKENS = 4096


@dataclass(frozen=True)
class Scores:
    loss: float  # Nats a token.
    perplexity: float
    bits_per_byte: float
    tokens: int  # Those that were predicted.
    context: int
    stride: int


class Window(NamedTuple):
    """Reads tokens `start` to `stop` and predicts the one after each. The first `seen` were scored before."""

    start: int
    stop: int
    seen: int = 0


def sliding_windows(tokens: int, context: int, stride: int) -> Iterator[Window]:
    """Every token after the first is scored once."""
    scored = 0
    while scored < tokens - 1:
        start = 0 if scored == 0 else scored + stride - context
        stop = min(start + context, tokens - 1)
        yield Window(start, stop, scored - start)
        scored = stop


def separate_windows(tokens: int, context: int) -> Iterator[Window]:
    """Disjoint windows of `context` tokens, in each of which the first is not scored."""
    for start in range(0, tokens - 1, context):
        yield Window(start, min(start + context, tokens) - 1)


def _without_second_begin(windows: Iterator[Window], ids: Ids, bos_id: int) -> Iterator[Window]:
    """A window's first token is only read, so the begin token takes its place. If that is next, start there."""
    for start, stop, seen in windows:
        while start < stop and ids[start + 1 : start + 2][0] == bos_id:
            if not seen:  # The begin token is still to be scored, from the token before it.
                has_room = start > 0 and stop - start > 1 and ids[start : start + 1][0] != bos_id
                yield Window(start - 1, start + 1, 1) if has_room else Window(start, start + 1)
            start, seen = start + 1, max(0, seen - 1)
        if start < stop:
            yield Window(start, stop, seen)


def text_windows(ids: Ids, tokens: int, context: int, bos_id: int | None) -> Iterator[tuple[list[int], int]]:
    """Those that `score` reads by default. Each has one id more than is read, and a count of those scored before."""
    windows = sliding_windows(tokens, context, context)
    for start, stop, seen in windows if bos_id is None else _without_second_begin(windows, ids, bos_id):
        text = ids[start : stop + 1].tolist()
        yield text if bos_id is None else [bos_id, *text[1:]], seen


def token_limit(limit: TokenLimit, parameters: int, budget: float) -> int | None:
    """`auto` allows `budget` parameters × tokens, so that a large model is scored on less."""
    if limit == "auto":
        return max(_FEWEST_AUTO_TOKENS, int(budget / parameters))
    return None if limit == "all" else limit


def perplexity_of(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def check_windows(runtime: Runtime, context: int, stride: int | None, separate: bool) -> None:
    if context < (2 if separate else 1):
        raise UserError(f"A context of {context} leaves nothing to predict. Set a larger one.")
    if runtime.max_context is not None and context > runtime.max_context:
        raise UserError(
            f"The model has only {runtime.max_context} positions. Set the context to that or less."
        )
    if stride is not None and not 1 <= stride <= context:
        raise UserError(f"The stride must be from 1 to the context ({context}), or tokens would be skipped.")
    if stride not in (None, context) and separate:
        raise UserError("Separate windows do not overlap, so they take no stride. Give one or the other.")
    if stride not in (None, context) and runtime.carries_state:
        raise UserError("This model carries its state from window to window, so leave the stride out.")


def score(
    runtime: Runtime,
    store: TokenStore,
    context: int | None = None,
    stride: int | None = None,
    max_tokens: int | None = None,
    separate: bool = False,
    batch_size: int | None = None,
    group: Group = ALONE,
) -> Scores:
    context = runtime.context if context is None else context
    check_windows(runtime, context, stride, separate)
    stride = stride or context
    ids, count = store.ids, min(len(store), max_tokens or len(store))
    windows = separate_windows(count, context) if separate else sliding_windows(count, context, stride)
    carries = runtime.carries_state and not separate
    bos_id = None if carries else runtime.codec.bos_id
    if bos_id is not None:
        windows = _without_second_begin(windows, ids, bos_id)
    rows = 1 if carries else batch_size or max(1, runtime.batch_tokens() // context)
    lengths = np.array([len(text) for text in runtime.codec.token_bytes])

    state = None

    def sums(batch: list[Window]) -> tuple[float, int, int]:
        """Nats, tokens and their bytes."""
        nonlocal state
        text = np.stack([ids[window.start : window.stop + 1] for window in batch]).astype(np.int64)
        if bos_id is not None:
            text[:, 0] = bos_id
        losses, state = runtime.losses(
            torch.from_numpy(text[:, :-1]), torch.from_numpy(text[:, 1:]), state if carries else None
        )
        fresh = np.arange(losses.shape[1]) >= np.array([window.seen for window in batch])[:, None]
        return (
            float(losses.double().numpy()[fresh].sum()),
            int(fresh.sum()),
            int(lengths[text[:, 1:][fresh]].sum()),
        )

    parts = (ALONE if carries else group).divided(sums, _batches(windows, rows))
    nats, tokens, token_bytes = map(sum, zip(*parts, strict=True))
    text_bytes = max(1.0, token_bytes * store.text_bytes_per_token_byte)
    loss = nats / tokens
    return Scores(loss, perplexity_of(loss), nats / math.log(2) / text_bytes, tokens, context, stride)


def _batches(windows: Iterator[Window], rows: int) -> Iterator[list[Window]]:
    for _, equally_long in itertools.groupby(windows, key=lambda window: window.stop - window.start):
        while batch := list(itertools.islice(equally_long, rows)):
            yield batch
