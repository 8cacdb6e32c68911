"""Two processes against one, on WikiText-2: speed, loss at equal time, gradients, and a worker that is killed."""

import itertools
import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

import torch

import parelm
from parelm.recipes.loading import load_recipe

from paired import Scores
from targets import arguments, at_least, at_most, finish

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import nodes, ranks, tiny

UPDATES, ROWS, ROUNDS = 100, 16, 3
MINUTES = 0.25
QUIET = {
    "validation": {"every": "100%", "max_tokens": 4096},
    "report": {"max_tokens": 32_768, "speed": False},
}
PRUNING = [{"kind": "gradual_magnitude", "sparsity": 0.5, "end": "80%"}]


def recipe(kind: str, processes: int, **settings: object) -> dict:
    overrides = QUIET | settings | {"parallel": {"kind": kind, "processes": processes}, "precision": "fp32"}
    return load_recipe("hogwild", overrides.items()).model_dump(mode="json")


def speed(shards: Path, out: Path) -> list[bool]:
    """Every process has one thread and 16 rows, and every run makes as many updates. The runs take turns."""
    plans = {
        "one": recipe("ddp", 1, steps=UPDATES, batch_size=ROWS, prime=False),
        "hogwild": recipe("hogwild", 2, steps=UPDATES // 2, batch_size=2 * ROWS, prime=False),
        "ddp": recipe("ddp", 2, steps=UPDATES, batch_size=2 * ROWS, prime=False),
    }
    throughputs, losses = defaultdict(list), defaultdict(list)
    for seed, (name, plan) in itertools.product(range(ROUNDS), plans.items()):
        torch.set_num_threads(plan["parallel"]["processes"])
        (row,) = parelm.train(plan, data=shards, out=out / f"{name}-{seed}", seed=seed).report["stages"]
        throughputs[name].append(row["training"]["tokens"] / row["training"]["seconds"])
        losses[name].append(row["valid"]["loss"])
    ratios = {
        name: [ours / one for ours, one in zip(throughputs[name], throughputs["one"], strict=True)]
        for name in plans
    }
    for name, speedups in ratios.items():
        print(
            f"{name}: {median(throughputs[name]):,.0f} tokens/s, "
            f"{min(speedups):.2f} to {max(speedups):.2f} times one process; "
            f"validation loss {median(losses[name]):.3f} after {UPDATES} updates"
        )
    return [at_least(f"{name}: times one process", median(ratios[name]), 1.6) for name in ("hogwild", "ddp")]


def equal_time(shards: Path, out: Path) -> list[bool]:
    """The recipe as it ships, against the other ways to use the same two cores."""
    scores, arms = Scores(), {"hogwild": ("hogwild", 2), "one process": ("ddp", 1), "ddp": ("ddp", 2)}
    for seed, (name, (kind, processes)) in itertools.product(range(ROUNDS), arms.items()):
        torch.set_num_threads(2)
        plan = recipe(kind, processes, minutes=MINUTES) | {"precision": "auto"}
        (row,) = parelm.train(plan, data=shards, out=out / f"timed-{name}-{seed}", seed=seed).report["stages"]
        print(f"seed {seed}, {name}: {row['test']['loss']:.4f} after {row['training']['tokens']:,} tokens")
        scores.add(name, seed, row["test"]["loss"], steps=0)  # The time is equal, and the steps are not.
    return [scores.beats("hogwild", control) for control in ("one process", "ddp")]


def gradients(shards: Path, out: Path) -> list[bool]:
    """On the first step after 20 of one process, as a new model's gradients are mostly 0."""
    start = str(
        parelm.train(recipe("ddp", 1, steps=20, batch_size=ROWS), data=shards, out=out / "start").folder
    )
    verdicts = []
    with tempfile.TemporaryDirectory() as scratch:
        folder, pair = Path(scratch), ranks.Ranks(Path(scratch))
        settings = {"steps": 10, "batch_size": ROWS, "model": start, "methods": PRUNING}
        expected = ranks.alone(recipe("ddp", 1, **settings), shards, folder / "alone")[0]["gradients"]
        for kind in ("ddp", "fsdp"):
            first, second = pair(ranks.watched_run, recipe(kind, 1, **settings), shards, folder / kind)
            gap = max(
                float((gradient - expected[name]).abs().max())
                for name, gradient in first[0]["gradients"].items()
            )
            unlike = sum(
                not tiny.same_tensors(a["masks"], b["masks"]) for a, b in zip(first, second, strict=True)
            )
            verdicts.append(
                at_most(f"{kind}: largest difference in a gradient, in millionths", gap * 1e6, 10)
            )
            verdicts.append(at_most(f"{kind}: steps on which the ranks' masks differ", unlike, 0))
        pair.close()
    return verdicts


def restart(shards: Path, _: Path) -> list[bool]:
    settings = {"steps": 60, "batch_size": 8, "methods": PRUNING, "model.dropout": 0.1}
    plan = recipe("ddp", 2, **settings, checkpoint={"every": 20}, logging={"every": 1})
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "recipe.yaml").write_text(json.dumps(plan))
        command = ["train", folder / "recipe.yaml", "--data", shards, "--out", folder / "killed"]
        printed = "".join(nodes.run_on_two_nodes(list(map(str, command)), folder / "killed", kill_after=30))
        print(next(line for line in printed.splitlines() if "resuming from" in line))
        torch.set_num_threads(2)
        parelm.train(plan, data=shards, out=folder / "unbroken")
        ours, theirs = (parelm.load(folder / name).model.state_dict() for name in ("killed", "unbroken"))
    unlike = sum(int((ours[name] != theirs[name]).sum()) for name in theirs)
    return [at_most("weights that differ from an unbroken run's", unlike, 0)]


def main() -> None:
    cases = {benchmark.__name__: benchmark for benchmark in (speed, equal_time, gradients, restart)}
    args = arguments(__doc__, "scale", list(cases))
    shards = args.out.absolute() / "shards"
    if not shards.exists():
        parelm.prepare(data=args.data / "wikitext-2", out=shards)
    finish(*[verdict for name in args.cases for verdict in cases[name](shards, args.out.absolute())])


if __name__ == "__main__":
    main()
