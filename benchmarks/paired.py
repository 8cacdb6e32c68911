"""A method against its control: on the same seeds, at equal steps, as a mean difference with its interval."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from scipy import stats

import parelm
from parelm.core.yaml_text import parse_yaml
from parelm.recipes.builtins import builtin_text

from harness import Bench, Case

FEWEST_SEEDS = 3
_CONTINUED = 1000  # Added to the seed, so that a continued run does not read its start's batches again.


Arm = tuple[str, float, int]  # Its name, its score and its steps.


def builtin(name: str, *stages: str) -> dict[str, Any]:
    """That recipe, with only these stages if any are named."""
    recipe = parse_yaml(builtin_text(name), name)
    return recipe | {"stages": [one for one in recipe["stages"] if not stages or one["name"] in stages]}


class Trained(NamedTuple):
    run: parelm.Run
    steps: int  # With those of the run that it started from.

    @property
    def row(self) -> dict[str, Any]:
        return self.run.report["stages"][-1]


@dataclass(frozen=True)
class Trial:
    """The runs of one seed."""

    seed: int
    bench: Bench

    def train(
        self, name: str, recipe: Any, data: Path, overrides: dict | None = None, start: Trained | None = None
    ) -> Trained:
        run = parelm.train(
            recipe,
            {"report.speed": False} | (overrides or {}),
            data=data,
            model=None if start is None else start.run.folder,
            out=self.folder(name),
            seed=self.seed + (0 if start is None else _CONTINUED),
        )
        steps = sum(stage["training"]["steps"] for stage in run.report["stages"] if "training" in stage)
        return Trained(run, steps + (0 if start is None else start.steps))

    def shared(self, name: str, recipe: Any, data: Path, overrides: dict | None = None) -> Trained:
        """A long first stage, from which every seed goes on."""
        return replace(self, seed=0).train(name, recipe, data, overrides)

    def prepared(self, name: str, recipe: Any, data: str) -> Path:
        """Tokenized once for all the runs, some of which are shorter than that takes."""
        if not (shards := self.bench.out / f"{name}-shards").exists():
            parelm.prepare(recipe, data=self.bench.data / data, out=shards)
        return shards

    def folder(self, name: str) -> Path:
        return self.bench.out / f"seed-{self.seed}" / name


class Difference(NamedTuple):
    """Of the method's score less the control's."""

    method: float
    control: float
    margin: float  # Half of the 95% interval, by Student's t.

    @classmethod
    def of(cls, method: Sequence[float], control: Sequence[float]) -> "Difference":
        gaps = [ours - theirs for ours, theirs in zip(method, control, strict=True)]
        margin = stats.t.ppf(0.975, len(gaps) - 1) * statistics.stdev(gaps) / math.sqrt(len(gaps))
        return cls(statistics.fmean(method), statistics.fmean(control), float(margin))

    @property
    def mean(self) -> float:
        return self.method - self.control


class Scores:
    """Each arm's score, by seed."""

    def __init__(self) -> None:
        self._scores: dict[str, dict[int, tuple[float, int]]] = defaultdict(dict)

    def __contains__(self, arm: str) -> bool:
        return arm in self._scores

    def add(self, arm: str, seed: int, score: float, steps: int) -> None:
        self._scores[arm][seed] = score, steps

    def difference(self, method: str, control: str) -> Difference:
        ours, theirs = self._scores[method], self._scores[control]
        if ours.keys() != theirs.keys() or len(ours) < FEWEST_SEEDS:
            raise ValueError(f"{method} and {control} need the same seeds, at least {FEWEST_SEEDS}")
        if any(ours[seed][1] != theirs[seed][1] for seed in ours):
            raise ValueError(f"{method} and {control} trained for different numbers of steps")
        return Difference.of(*([arm[seed][0] for seed in ours] for arm in (ours, theirs)))

    def beats(self, method: str, control: str, higher: bool = False, by: float = 0.0) -> tuple[bool, str]:
        """Whether the whole interval is on the better side, and the comparison in words."""
        found = self.difference(method, control)
        text = f"{method} {found.method:.4f}, {control} {found.control:.4f}: {found.mean:+.4f} ± {found.margin:.4f}"
        return (found.mean if higher else -found.mean) - found.margin > by, text


Experiment = Callable[[Trial], Iterator[Arm]]


def over_seeds(experiment: Experiment, bench: Bench) -> Scores:
    scores = Scores()
    for seed in bench.seeds:
        for arm, score, steps in experiment(Trial(seed, bench)):
            bench.row("arms", arm=arm, seed=seed, score=score, steps=steps)
            scores.add(arm, seed, score, steps)
    return scores


def paired(
    experiment: Experiment, pairs: Sequence[tuple[str, str]], minutes: float, higher: bool = False
) -> Case:
    """Its targets are that each method beats its control."""

    def measure(bench: Bench) -> None:
        scores = over_seeds(experiment, bench)
        for method, control in pairs:
            bench.judge(*scores.beats(method, control, higher))

    return Case(measure, minutes)
