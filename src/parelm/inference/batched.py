"""Continues many prompts greedily, a batch at a time. Nothing is padded, so no model needs a mask for it."""

from collections.abc import Collection, Iterator, Sequence

import torch

from parelm.core.progress import ProgressBar
from parelm.data.chat.rendering import shared_length
from parelm.inference.generate import Sampling, continue_ids
from parelm.runtimes.base import Runtime

_MOST_ROWS = 32
_CACHED_TOKENS = 8192  # Over all rows.


def greedy_continuations(
    runtime: Runtime, prompts: Sequence[list[int]], limits: Sequence[int], end_ids: Collection[int]
) -> list[list[int]]:
    """What `continue_ids` gives for each prompt at temperature 0, in up to its limit of tokens."""
    window = runtime.max_context or runtime.context
    rooms = [min(window, len(prompt) + limit) for prompt, limit in zip(prompts, limits, strict=True)]
    fitting = [row for row, prompt in enumerate(prompts) if runtime.decodes_rows and len(prompt) < rooms[row]]
    found: dict[int, list[int]] = {}
    with ProgressBar("answering", "answer", 0, len(prompts)) as progress:
        for rows in _batches(sorted(fitting, key=lambda row: len(prompts[row])), rooms):
            own, room = [prompts[row] for row in rows], max(rooms[row] for row in rows)
            written = _in_lockstep(runtime, own, [limits[row] for row in rows], room, end_ids)
            found |= {row: ids for row, ids in zip(rows, written, strict=True) if ids is not None}
            if found:
                progress.advance_to(len(found))
        for row in sorted(set(range(len(prompts))) - found.keys()):
            sampling = Sampling(max_tokens=limits[row], temperature=0)
            found[row] = list(continue_ids(runtime, prompts[row], sampling, end_ids))
            progress.advance_to(len(found))
    return [found[row] for row in range(len(prompts))]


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
    runtime: Runtime, prompts: list[list[int]], limits: list[int], room: int, end_ids: Collection[int]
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
        tokens = runtime.feed_rows(unread).index_fill(1, suppressed, -torch.inf).argmax(1).tolist()
        kept = []
        for place, (row, token) in enumerate(zip(live, tokens, strict=True)):
            if position == len(texts[row]) and token not in end_ids:
                texts[row].append(token)
            if position < len(texts[row]) < len(prompts[row]) + limits[row]:
                kept.append(place)
        if 0 < len(kept) < len(live):
            runtime.keep_rows(kept)
        live = [live[place] for place in kept]
        unread, position = [[texts[row][position]] for row in live], position + 1
    return [None if row in live else texts[row][len(prompt) :] for row, prompt in enumerate(prompts)]
