"""MicroNet's word model with and without the Hebbian update, and with no cache, on WikiText-2.

The score is nats a word: over all words, and over the rare ones, which are the adaptive softmax's last cluster.
"""

from collections.abc import Iterator

import torch

from parelm.core.yaml_text import parse_yaml
from parelm.recipes.builtins import builtin_text
from parelm.runtimes.opening import open_runtime

from paired import Trained, Trial, over_seeds, paired_arguments
from targets import finish

RECIPE = parse_yaml(builtin_text("micronet"), "micronet")
STAGE = RECIPE["stages"][0] | {
    "epochs": None,
    "steps": 680,
    "validation": {"every": "100%", "max_tokens": 4096},
}
CONTEXT, WINDOWS = RECIPE["data"]["context"], 192


def losses(trained: Trained, text: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Of each word in separate windows, and whether it is rare."""
    runtime = open_runtime(trained.run.folder)
    rows = torch.tensor(runtime.codec.encode(text)[: WINDOWS * CONTEXT]).view(WINDOWS, CONTEXT)
    found = torch.cat([runtime.losses(batch[:, :-1], batch[:, 1:])[0] for batch in rows.split(8)])
    return found, rows[:, 1:] >= STAGE["model"]["cutoffs"][-1]


def experiment(trial: Trial) -> Iterator[tuple[str, float, int]]:
    text = (trial.args.data / "wikitext-2" / f"{trial.args.split}.txt").read_text("utf-8")
    for arm, methods in (("hebbian", ["hebbian"]), ("plain", [])):
        recipe = RECIPE | {"stages": [STAGE | {"methods": methods}], "report": {"max_tokens": 4096}}
        trained = trial.train(arm, recipe, trial.prepared("words", recipe, "wikitext-2"))
        nats, is_rare = losses(trained, text)
        print(f"{int(is_rare.sum()):,} of {is_rare.numel():,} words are rare")
        yield f"{arm}, all", float(nats.mean()), trained.steps
        yield f"{arm}, rare", float(nats[is_rare].mean()), trained.steps


def main() -> None:
    args = paired_arguments(__doc__, "hebbian", ["all", "rare"])
    scores = over_seeds(experiment, args)
    finish(*[scores.beats(f"hebbian, {words}", f"plain, {words}") for words in args.cases])


if __name__ == "__main__":
    main()
