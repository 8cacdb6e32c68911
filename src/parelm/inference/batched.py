"""Continues many prompts, a batch at a time. Nothing is padded, so no model needs a mask for it."""

from collections.abc import Collection, Iterator, Sequence

import torch

from parelm.core.progress import ProgressBar
from parelm.data.chat.rendering import shared_length
from parelm.inference.generate import Picker, Sampling, continue_ids
from parelm.runtimes.base import Runtime

_MOST_ROWS = 32
_CACHED_TOKENS = 8192  # Over all rows.


def greedy_continuations(
    runtime: Runtime, prompts: Sequence[list[int]], limits: Sequence[int], end_ids: Collection[int]
) -> list[list[int]]:
    """What `continue_ids` gives for each prompt at temperature 0, in up to its limit of tokens."""
    found: dict[int, list[int]] = {}
    with ProgressBar("answering", "answer", 0, len(prompts)) as progress:
        for row, ids in continuations(runtime, prompts, limits, end_ids):
            found[row] = ids
            progress.advance_to(len(found))
    return [found[row] for row in range(len(prompts))]


def continuations(
    runtime: Runtime,
    prompts: Sequence[list[int]],
    limits: Sequence[int],
    end_ids: Collection[int],
    pickers: Sequence[Picker] | None = None,
) -> Iterator[tuple[int, list[int]]]:
    """Each prompt's number and its continuation, as soon as its batch ends. With no `pickers` it is greedy."""
    window = runtime.max_context or runtime.context
    rooms = [min(window, len(prompt) + limit) for prompt, limit in zip(prompts, limits, strict=True)]
    fitting = [row for row, prompt in enumerate(prompts) if runtime.decodes_rows and len(prompt) < rooms[row]]
    left = set(range(len(prompts)))
    for rows in _batches(sorted(fitting, key=lambda row: len(prompts[row])), rooms):
        own, room = [prompts[row] for row in rows], max(rooms[row] for row in rows)
        picking = pickers and [pickers[row] for row in rows]
        written = _in_lockstep(runtime, own, [limits[row] for row in rows], room, end_ids, picking)
        for row, ids in zip(rows, written, strict=True):
            if ids is not None:
                left.remove(row)
                yield row, ids
    for row in sorted(left):
        sampling, pick = Sampling(max_tokens=limits[row], temperature=0), pickers[row] if pickers else None
        yield row, list(continue_ids(runtime, prompts[row], sampling, end_ids, pick))


def _batches(order: list[int], rooms: list[int]) -> Iterator[list[int]]:
    rows: list[int] = []
    for row in order:
        room = max(rooms[one] for one in (*rows, row))
        if rows and (len(rows) == _MOST_ROWS or (len(rows) + 1) * room > _CACHED_TOKENS):
            yield rows
            rows = []
        rows.append(row)
    if rows:
        yield rows


def _in_lockstep(
    runtime: Runtime,
    prompts: list[list[int]],
    limits: list[int],
    room: int,
    end_ids: Collection[int],
    pickers: Sequence[Picker] | None,
) -> list[list[int] | None]:
    """All rows are at one position, so a longer prompt is still being read while the others are continued.

    None for a row that outgrows the room, whose window must then slide.
    """
    position = min(map(len, prompts))
    shared = min(position - 1, *(shared_length(prompts[0], prompt) for prompt in prompts))
    suppressed = torch.tensor(runtime.codec.generation.get("suppress_tokens", []), dtype=torch.long)
    runtime.begin_rows(prompts[0][:shared], len(prompts), room)
    texts, live = [list(prompt) for prompt in prompts], list(range(len(prompts)))
    unread = [prompt[shared:position] for prompt in prompts]
    while live and position <= room:
        logits = runtime.feed_rows(unread).index_fill(1, suppressed, -torch.inf)
        tokens, kept = logits.argmax(1).tolist(), []
        for place, (row, token) in enumerate(zip(live, tokens, strict=True)):
            if position == len(texts[row]):
                picked = pickers[row](texts[row][len(prompts[row]) :], logits[place]) if pickers else token
                if picked not in end_ids:
                    texts[row].append(picked)
            if position < len(texts[row]) < len(prompts[row]) + limits[row]:
                kept.append(place)
        if 0 < len(kept) < len(live):
            runtime.keep_rows(kept)
        live = [live[place] for place in kept]
        unread, position = [[texts[row][position]] for row in live], position + 1
    return [None if row in live else texts[row][len(prompt) :] for row, prompt in enumerate(prompts)]
