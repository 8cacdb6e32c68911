"""Spends a number of bytes where they undo the most damage."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

K = TypeVar("K")


class Option(NamedTuple):
    bytes: int
    cost: float


def allocate(options: Mapping[str, Mapping[K, Option]], budget: int) -> dict[str, K]:
    """One option for each name. From the smallest, it takes the affordable step that gains most for a byte.

    Steps differ greatly in size, and small ones taken first can leave no room for a large one that is worth
    more. So the search is also tried from each option of the largest tensor.
    """
    smallest = {name: min(choices, key=choices.__getitem__) for name, choices in options.items()}
    largest = max(options, key=lambda name: options[name][smallest[name]].bytes)

    def total(chosen: Mapping[str, K]) -> Option:
        return Option(*map(sum, zip(*(options[name][key] for name, key in chosen.items()), strict=True)))

    def improved(chosen: dict[str, K]) -> dict[str, K]:
        left = budget - total(chosen).bytes
        while True:
            steps = [
                (
                    (now.cost - then.cost) / max(then.bytes - now.bytes, 0.5),
                    name,
                    key,
                    then.bytes - now.bytes,
                )
                for name, choices in options.items()
                for now in [choices[chosen[name]]]
                for key, then in choices.items()
                if then.cost < now.cost and then.bytes - now.bytes <= left
            ]
            if not steps:
                return chosen
            _, name, chosen[name], spent = max(steps, key=lambda step: step[0])
            left -= spent

    starts = [smallest | {largest: key} for key in options[largest]]
    results = [improved(start) for start in starts if total(start).bytes <= budget]
    return min(results, key=lambda chosen: total(chosen).cost, default=smallest)
