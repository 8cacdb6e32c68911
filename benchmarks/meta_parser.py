"""Parsers for three unseen languages from 20 sentences each: meta-trained, against multi-task training.

The seeds share a first stage, and each has its own 20 sentences. The score is LAS, averaged over the languages.
Only Maltese and Marathi have development files.
"""

import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from udtools import udeval

import parelm
from parelm.core.yaml_text import parse_yaml
from parelm.recipes.builtins import builtin_text

from paired import Trained, Trial, over_seeds, paired_arguments
from targets import at_most, finish

SENTENCES = 20
RECIPE = parse_yaml(builtin_text("meta-parser"), "meta-parser")
POOLED, EPISODES = RECIPE["stages"]
QUICK = {"report.speed": False, "report.max_tokens": 2000}
LONGER = {"steps": 1000, "meta.tasks": 2, "meta.inner.lr": 3e-3}
# Both arms do best at these learning rates on the development files.
TUNING = {
    "few steps": {"steps": EPISODES["meta"]["batches"] - 1, "optimizer.lr": 6e-3},
    "30 steps": {"steps": 30, "optimizer.lr": 1e-3},
}


def sample_of(language: Path, trial: Trial) -> Path:
    sentences = next(language.glob("*train.conllu")).read_text("utf-8").strip().split("\n\n")
    chosen = random.Random(trial.seed).sample(sentences, min(SENTENCES, len(sentences)))
    path = trial.folder(f"{language.name}.conllu")
    path.write_text("".join(f"{sentence}\n\n" for sentence in chosen), "utf-8")
    return path


def scored_files(trial: Trial) -> list[Path]:
    split = "dev" if trial.args.split == "valid" else "test"
    return sorted((trial.args.data / "ud/low-resource").glob(f"*/*{split}.conllu"))


def adapted(trial: Trial, model: Trained, language: Path, overrides: dict) -> parelm.Run:
    name = "-".join([model.run.folder.name, language.name, *map(str, overrides.values())])
    return parelm.adapt(
        model.run, QUICK | overrides, data=sample_of(language, trial), out=trial.folder(name), seed=trial.seed
    )


def trained(trial: Trial, rule: str) -> Trained:
    data = trial.args.data / "ud/meta-train"
    pooled = replace(trial, seed=trial.args.seeds[0]).train(
        "pooled", RECIPE | {"stages": [POOLED]}, data, QUICK
    )
    overrides = QUICK | LONGER | {"meta.kind": rule}
    return trial.train(rule, RECIPE | {"stages": [EPISODES]}, data, overrides, start=pooled)


def experiment(trial: Trial) -> Iterator[tuple[str, float, int]]:
    files = scored_files(trial)
    for rule in (*trial.args.cases, "multitask"):
        model = trained(trial, rule)
        yield (
            f"{rule}, zero-shot",
            100 * fmean(parelm.evaluate(model.run, file).las for file in files),
            model.steps,
        )
        for name, overrides in TUNING.items():
            scores = [
                100 * parelm.evaluate(adapted(trial, model, file.parent, overrides), file).las
                for file in files
            ]
            print(", ".join(f"{file.parent.name} {las:.1f}" for file, las in zip(files, scores, strict=True)))
            yield f"{rule}, {name}", fmean(scores), model.steps


def official_gap(trial: Trial, gold: Path) -> float:
    run, found = (
        adapted(trial, trained(trial, "multitask"), gold.parent, TUNING["30 steps"]),
        trial.folder("found.conllu"),
    )
    found.write_text("".join(prediction.text for prediction in parelm.predict(run, gold)), "utf-8")
    official = udeval.evaluate(*(udeval.load_conllu_file(str(file)) for file in (gold, found)))["LAS"].f1
    return 100 * abs(official - parelm.evaluate(run, gold).las)


def main() -> None:
    args = paired_arguments(__doc__, "meta-parser", ["first_order_maml", "maml", "reptile"])
    scores, verdicts = over_seeds(experiment, args), []
    for rule in args.cases:
        for tuning in ("zero-shot", *TUNING):
            is_better = scores.beats(f"{rule}, {tuning}", f"multitask, {tuning}", higher=True)
            verdicts.append(is_better or tuning != "few steps")
        verdicts += [
            scores.beats(f"{rule}, {tuning}", f"{rule}, zero-shot", higher=True, by=5) for tuning in TUNING
        ]
    trial = Trial(args.seeds[0], args)
    gap = max(official_gap(trial, gold) for gold in scored_files(trial))
    finish(*verdicts, at_most("points from the official scorer", gap, 0.01))


if __name__ == "__main__":
    main()
