"""Finds likely targets for many sources at once."""

from collections.abc import Sequence

import torch

from parelm.data.batch import padded
from parelm.data.tokenizers.pairs import Framing
from parelm.runtimes.base import Runtime

BEAMS = 4


def beam_search(
    runtime: Runtime,
    sources: Sequence[Sequence[int]],
    framing: Framing,
    max_tokens: int,
    beams: int = BEAMS,
    length_penalty: float = 1.0,
) -> list[list[int]]:
    """Each source's best target, without begin and end tokens.

    Targets are compared by log-probability over length to the power `length_penalty`. One beam is greedy.
    """
    max_tokens = min(max_tokens, runtime.max_context or max_tokens)
    runtime.begin_targets(*padded(sources, 0))
    finished: list[list[tuple[float, list[int]]]] = [[] for _ in sources]
    active = list(range(len(sources)))
    totals = torch.zeros(len(sources), 1)  # [active sources, beams]
    paths = torch.full((len(sources), 1), framing.target_begin)  # [active sources × beams, tokens]
    for length in range(1, max_tokens + 1):
        log_probs = runtime.extend_targets(paths[:, -1])
        width, vocabulary, scale = totals.shape[1], log_probs.shape[1], length**-length_penalty
        candidates = totals[:, :, None] + log_probs.view(len(active), width, vocabulary)
        # Only a target that ends among the best few counts, or one beam would not be greedy.
        bar = candidates.flatten(1).topk(min(beams, width * vocabulary)).values[:, -1:]
        ended = candidates[:, :, framing.target_end].clone()
        for place, beam in (ended >= bar).nonzero().tolist():
            path = paths[place * width + beam, 1:].tolist()
            finished[active[place]].append((float(ended[place, beam]) * scale, path))
        candidates[:, :, framing.target_end] = -torch.inf
        totals, chosen = candidates.flatten(1).topk(min(beams, width * (vocabulary - 1)))
        parents = chosen // vocabulary + width * torch.arange(len(active))[:, None]
        paths = torch.cat([paths[parents], (chosen % vocabulary)[:, :, None]], 2)

        going = []
        for place, source in enumerate(active):
            done, best_open = finished[source], float(totals[place, 0]) * scale
            if length == max_tokens:
                done.append((best_open, paths[place, 0, 1:].tolist()))
            elif len(done) < beams or max(done)[0] < best_open:
                going.append(place)
        if not going:
            break
        active, totals, paths = [active[place] for place in going], totals[going], paths[going].flatten(0, 1)
        runtime.keep_targets(parents[going].flatten())
    return [max(done, default=(0.0, []))[1] for done in finished]
