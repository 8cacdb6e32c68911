"""Each pruning recipe's second stage, against one-shot pruning of the same dense model to the same size.

The stages are shortened, so that all the runs take minutes. The score is bits per byte on WikiText-2.
"""

import functools
from collections.abc import Iterator

from parelm.core.yaml_text import parse_yaml
from parelm.recipes.builtins import builtin_text

from paired import Trial, over_seeds, paired_arguments
from targets import finish

# The steps of each stage, and the kind of method that prunes in one shot.
CASES = {
    "flop-word": (120, 100, "gradual_gates"),
    "l0-projection": (250, 200, "gradual_magnitude"),
    "xl-agp": (400, 300, "gradual_magnitude"),
}


def experiment(names: list[str], trial: Trial) -> Iterator[tuple[str, float, int]]:
    for name in names:
        recipe, (dense_steps, steps, kind) = parse_yaml(builtin_text(name), name), CASES[name]
        (first, second), data = recipe["stages"], trial.prepared(name, recipe, "wikitext-2")

        def alone(stage: dict, steps: int, recipe: dict = recipe) -> dict:
            length = {"epochs": None, "steps": steps, "validation": {"every": "100%", "max_tokens": 4096}}
            return recipe | {"stages": [stage | length], "report": {"max_tokens": 30_000}}

        dense = trial.train(f"{name}-dense", alone(first, dense_steps), data)
        yield f"{name}: dense", dense.row[trial.args.split]["bits_per_byte"], dense.steps
        at_once = {"kind": kind, "sparsity": second["methods"][0]["sparsity"], "end": 0}
        for arm, stage in (("recipe", second), ("one-shot", second | {"methods": [at_once]})):
            pruned = trial.train(f"{name}-{arm}", alone(stage, steps), data, start=dense)
            print(f"{name}: {arm} takes {pruned.row['bytes']:,} bytes of {dense.row['bytes']:,}")
            yield f"{name}: {arm}", pruned.row[trial.args.split]["bits_per_byte"], pruned.steps


def main() -> None:
    args = paired_arguments(__doc__, "pruning-recipes", list(CASES))
    scores = over_seeds(functools.partial(experiment, args.cases), args)
    finish(*[scores.beats(f"{name}: recipe", f"{name}: one-shot") for name in args.cases])


if __name__ == "__main__":
    main()
