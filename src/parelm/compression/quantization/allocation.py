"""Spends a number of bytes where they undo the most damage."""

import heapq
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

K = TypeVar("K")


class Option(NamedTuple):
    bytes: int
    cost: float


def total_of(options: Mapping[str, Mapping[K, Option]], chosen: Mapping[str, K]) -> Option:
    return Option(*map(sum, zip(*(options[name][key] for name, key in chosen.items()), strict=True)))


def allocate(options: Mapping[str, Mapping[K, Option]], budget: int, enough: float = 0.0) -> dict[str, K]:
    """One option for each name, within `budget` bytes. Once the cost is down to `enough`, no more are spent.

    Steps differ greatly in size, and small ones taken first can leave no room for a large one that is worth
    more. So the search is also tried from each option of the largest tensor.
    """
    smallest = {name: min(choices, key=choices.__getitem__) for name, choices in options.items()}
    largest = max(options, key=lambda name: options[name][smallest[name]].bytes)
    starts = [smallest | {largest: key} for key in options[largest]]
    results = [
        _improved(options, start, budget, enough)
        for start in starts
        if total_of(options, start).bytes <= budget
    ]

    def rank(chosen: dict[str, K]) -> tuple[float, int]:
        total = total_of(options, chosen)
        return max(total.cost, enough), total.bytes

    return min(results, key=rank, default=smallest)


def _improved(
    options: Mapping[str, Mapping[K, Option]], chosen: dict[str, K], budget: int, enough: float
) -> dict[str, K]:
    """Takes the affordable step that gains most for a byte, until none is left."""
    names, left = list(options), budget - total_of(options, chosen).bytes
    steps: list[tuple[float, int, K]] = []

    def offer(index: int) -> None:
        choices = options[names[index]]
        now = choices[chosen[names[index]]]
        rates = {
            key: (then.cost - now.cost) / max(then.bytes - now.bytes, 0.5)
            for key, then in choices.items()
            if then.cost < now.cost and then.bytes - now.bytes <= left
        }
        if rates:
            best = min(rates, key=rates.__getitem__)
            heapq.heappush(steps, (rates[best], index, best))

    for index in range(len(names)):
        offer(index)
    while steps and (not enough or total_of(options, chosen).cost > enough):
        _, index, key = heapq.heappop(steps)
        name = names[index]
        if (spent := options[name][key].bytes - options[name][chosen[name]].bytes) <= left:
            chosen[name], left = key, left - spent
        offer(index)
    return chosen
