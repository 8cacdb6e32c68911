"""Parsers for three low-resource languages from 20 sentences each: meta-trained by each rule, and from scratch.

The best rule is chosen on the development files of Maltese and Marathi. Buryat has none.
"""

import logging
import random
from pathlib import Path
from statistics import fmean
from typing import Any

from udtools import udeval

import parelm
from parelm.core.yaml_text import parse_yaml
from parelm.recipes.builtins import builtin_text

from targets import arguments, at_least, at_most, finish, timed

RULES = ("maml", "first_order_maml", "reptile", "multitask")
SENTENCES, SAMPLES = 20, 3
RECIPE = parse_yaml(builtin_text("meta-parser"), "meta-parser")
POOLED, EPISODES = RECIPE["stages"]
QUICK = {"report.speed": False, "report.max_tokens": 2000}
BOTTLENECK = {"pooled.head": {"kind": "parser", "bottleneck": {"width": 128, "samples": 1, "beta": 0.01}}}
ADVERSARY = {"episodes.meta.adversary": {"every": 1}}
SCRATCH = {"data.tasks": False, "data.hold_out": 0, "steps": 200, "batch_size": 8, "model.dropout": 0.3}

Scores = dict[str, list[float]]  # LAS for each language and sample.


def sample_of(language: Path, number: int, out: Path) -> Path:
    sentences = next(language.glob("*train.conllu")).read_text("utf-8").strip().split("\n\n")
    chosen = random.Random(number).sample(sentences, min(SENTENCES, len(sentences)))
    path = out / "samples" / f"{language.name}-{number}.conllu"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{sentence}\n\n" for sentence in chosen), "utf-8")
    return path


class Trial:
    def __init__(self, data: Path, out: Path) -> None:
        self.data, self.out, self.languages = data, out, sorted((data / "low-resource").iterdir())

    def trained(self, name: str, overrides: dict[str, Any], start: Path | None = None) -> Path:
        """From `start`, a first stage that another run has trained already."""
        recipe = RECIPE if start is None else RECIPE | {"stages": [EPISODES]}
        print(name)
        with timed():
            return parelm.train(
                recipe, overrides | QUICK, data=self.data / "meta-train", model=start, out=self.out / name
            ).folder

    def adapted(self, name: str, model: Path | None, language: Path, number: int) -> parelm.Run:
        few, out = (
            sample_of(language, number, self.out),
            self.out / "adapted" / f"{name}-{language.name}-{number}",
        )
        if model is None:
            return parelm.train(
                RECIPE | {"stages": [POOLED]}, SCRATCH | QUICK, data=few, out=out, seed=number
            )
        return parelm.adapt(model, QUICK, data=few, out=out, seed=number)

    def scores(self, name: str, model: Path | None, split: str) -> Scores:
        return {
            language.name: [
                100 * parelm.evaluate(self.adapted(name, model, language, sample), path).las
                for sample in range(SAMPLES)
            ]
            for language in self.languages
            for path in language.glob(f"*{split}.conllu")
        }

    def official_gap(self, name: str, model: Path, language: Path) -> float:
        run, gold = self.adapted(name, model, language, 0), next(language.glob("*test.conllu"))
        (found := self.out / "found.conllu").write_text(
            "".join(prediction.text for prediction in parelm.predict(run, gold)), "utf-8"
        )
        official = udeval.evaluate(*(udeval.load_conllu_file(str(file)) for file in (gold, found)))["LAS"].f1
        return 100 * abs(official - parelm.evaluate(run, gold).las)


def mean_of(scores: Scores) -> float:
    return fmean(map(fmean, scores.values()))


def main() -> None:
    args = arguments(__doc__, "meta-parser")
    logging.getLogger("parelm").setLevel(logging.ERROR)
    trial, usual = Trial(args.data / "ud", args.out), EPISODES["meta"]["kind"]
    models = {usual: trial.trained(usual, {})}
    pooled = models[usual] / "stages/pooled"
    models |= {
        rule: trial.trained(rule, {"episodes.meta.kind": rule}, pooled) for rule in RULES if rule != usual
    }
    on_dev = {rule: mean_of(trial.scores(rule, models[rule], "dev")) for rule in RULES}
    best = max(RULES, key=on_dev.__getitem__)
    print("On the development files:", ", ".join(f"{rule} {las:.1f}" for rule, las in on_dev.items()))
    rule = {"episodes.meta.kind": best}
    narrow = models[f"{best}+bottleneck"] = trial.trained(f"{best}+bottleneck", rule | BOTTLENECK)
    for name, start in ((f"{best}+adversary", pooled), (f"{best}+both", narrow / "stages/pooled")):
        models[name] = trial.trained(name, rule | ADVERSARY, start)

    print(
        f"| Model | Zero-shot | {' | '.join(treebank.name for treebank in trial.languages)} | Mean | Over the samples |"
    )
    adapted, unadapted = {}, {}
    for name, model in {"scratch": None, **{key: models[key] for key in (*RULES, *models)}}.items():
        scores = trial.scores(name, model, "test")
        adapted[name], means = (
            mean_of(scores),
            [fmean(column) for column in zip(*scores.values(), strict=True)],
        )
        unadapted[name] = (
            fmean(100 * parelm.evaluate(model, treebank).las for treebank in trial.languages) if model else 0
        )
        cells = " | ".join(
            f"{figure:.1f}" for figure in (unadapted[name], *map(fmean, scores.values()), adapted[name])
        )
        print(f"| {name} | {cells} | {min(means):.1f} to {max(means):.1f} |", flush=True)
    finish(
        at_least("points above the parser from scratch", adapted[usual] - adapted["scratch"], 10),
        at_least("points above its own zero-shot score", adapted[usual] - unadapted[usual], 0.01),
        at_most(
            "points from the official scorer",
            max(trial.official_gap(usual, models[usual], treebank) for treebank in trial.languages),
            0.01,
        ),
    )


if __name__ == "__main__":
    main()
