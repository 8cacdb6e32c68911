"""Each pruning recipe as it ships, against pruning in one shot to the same size, at equal steps.

The control trains dense, is pruned, and recovers. The seeds of a FLOP recipe share that dense run. The score is bits
per byte.
"""

from collections.abc import Iterator
from typing import NamedTuple

from parelm.evaluation.speed import measure_speeds
from parelm.runtimes.opening import open_runtime

from paired import Arm, Trained, Trial, builtin, over_seeds, paired_arguments
from targets import at_least, finish

QUICK = {"report.max_tokens": 50_000, "validation.max_tokens": 4096}


class Control(NamedTuple):
    data: str
    dense: dict[str, float]  # The length of its dense training.
    method: str
    lr: float  # Of Muon, in recovery.


CASES = {
    "l0-projection": Control("wikitext-2", {"steps": 700}, "gradual_magnitude", 4e-3),
    "xl-agp": Control("wikitext-2", {"steps": 910}, "gradual_magnitude", 4e-3),
    "flop-char": Control("enwik8-head", {"epochs": 2}, "gradual_gates", 2e-3),
    "flop-word": Control("wikitext-2", {"epochs": 1}, "gradual_gates", 3e-3),
}


def scored(trial: Trial, arm: str, trained: Trained) -> Arm:
    """enwik8's head has no test split, so its held-out end is scored."""
    print(f"{arm} takes {trained.row['bytes']:,} bytes")
    return arm, trained.row.get(trial.args.split, trained.row["valid"])["bits_per_byte"], trained.steps


def dense_run(name: str, trial: Trial) -> Trained:
    recipe, control = builtin(name), CASES[name]
    train = trial.shared if name.startswith("flop") else trial.train
    keys = QUICK | {"methods": []} | control.dense
    return train(f"{name}-dense", recipe, trial.prepared(name, recipe, control.data), keys)


def pair(name: str, trial: Trial) -> Iterator[Arm]:
    recipe, control = builtin(name), CASES[name]
    data = trial.prepared(name, recipe, control.data)
    pruned, dense = trial.train(name, recipe, data, QUICK), dense_run(name, trial)
    yield scored(trial, name, pruned)
    yield scored(trial, f"{name}: dense", dense)
    at_once = {"kind": control.method, "sparsity": recipe["stages"][0]["methods"][0]["sparsity"], "end": 0}
    keys = {
        "methods": [at_once],
        "steps": pruned.steps - dense.steps,
        "optimizer": {"kind": "muon", "lr": control.lr},
    }
    yield scored(
        trial, f"{name}: one-shot", trial.train(f"{name}-one-shot", recipe, data, QUICK | keys, start=dense)
    )


def speed_verdicts(trial: Trial) -> list[bool]:
    folders = dense_run("flop-char", trial).run.folder, trial.folder("flop-char")
    whole, pruned = measure_speeds(list(map(open_runtime, folders)), rounds=21)
    return [
        at_least("flop-char: times as fast on a prompt", pruned.prompt.median / whole.prompt.median, 2),
        at_least("flop-char: times as fast in decoding", pruned.decode.median / whole.decode.median, 2),
    ]


def experiment(trial: Trial) -> Iterator[Arm]:
    for name in trial.args.cases:
        yield from pair(name, trial)


def main() -> None:
    args = paired_arguments(__doc__, "pruning-recipes", list(CASES))
    scores = over_seeds(experiment, args)
    verdicts = [scores.beats(name, f"{name}: one-shot") for name in args.cases]
    finish(*verdicts, *(speed_verdicts(Trial(args.seeds[0], args)) if "flop-char" in args.cases else ()))


if __name__ == "__main__":
    main()
