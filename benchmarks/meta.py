"""The recipes `meta-parser` and `dialogue`, and the other meta-learning methods, against multi-task training.

The seeds share the stages before the episodes. A parser adapts to five unseen languages by `adapt`, from each seed's
own 20 sentences, and its score is their mean LAS. A dialogue model adapts to three unseen domains.
"""

import random
import shutil
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from udtools import udeval

import parelm

from harness import Bench, Case
from paired import Arm, Trained, Trial, builtin, over_seeds

SENTENCES, DIALOGUES = 20, 128
LANGUAGES = ("Buryat-BDT", "Danish-DDT", "Indonesian-GSD", "Maltese-MUDT", "Marathi-UFAL")
DOMAINS = ("Music", "RentalCars", "RideSharing")
QUICK = {"report.max_tokens": 2000}
BOTTLENECK = {"head.bottleneck": {"width": 128, "samples": 1, "beta": 0.001}}
# What each arm changes in the recipe's episodes, and its control.
PARSERS = {
    "reptile": ({}, "multitask"),
    "multitask": ({"meta.kind": "multitask"}, None),
    "first_order_maml": ({"meta.kind": "first_order_maml"}, "multitask"),
    "maml": ({"meta.kind": "maml"}, "multitask"),
    "adversary": ({"meta.adversary": {"batches": 2, "every": 1}}, "reptile"),
    "bottleneck": ({}, "reptile"),
}


def seen_tasks(trial: Trial, name: str, tasks: list[Path], unseen: tuple[str, ...]) -> Path:
    if not (folder := trial.bench.out / name).exists():
        folder.mkdir(parents=True)
        for task in (task for task in tasks if task.stem not in unseen):
            (shutil.copytree if task.is_dir() else shutil.copyfile)(task, folder / task.name)
    return folder


def treebank_files(trial: Trial, language: str) -> tuple[Path, Path | None]:
    """The sentences to adapt on, and those to score. A treebank with no training file gives up its first 200."""
    (folder,) = (trial.bench.data / "ud").glob(f"*/{language}")
    files = {file.stem.rpartition("-")[2]: file for file in folder.glob("*.conllu")}
    pool = files.get("train", files.get("dev")).read_text("utf-8").strip().split("\n\n")
    if "train" not in files:
        files["dev"] = trial.bench.written(trial.folder(f"{language}-dev.conllu"), pool[200:], "\n\n")
        pool = pool[:200]
    chosen = random.Random(trial.seed).sample(pool, min(SENTENCES, len(pool)))
    support = trial.bench.written(trial.folder(f"{language}.conllu"), chosen, "\n\n")
    return support, files.get("dev" if trial.bench.split == "valid" else "test")


def pooled_parser(trial: Trial, name: str = "pooled", overrides: dict | None = None) -> tuple[Trained, Path]:
    data = seen_tasks(trial, "languages", sorted(trial.bench.data.glob("ud/meta-train/*")), LANGUAGES)
    recipe = builtin("meta-parser", "pooled")
    return trial.shared(name, recipe, data, QUICK | (overrides or {})), data


def parser(trial: Trial, name: str) -> Trained:
    pooled, data = (
        pooled_parser(trial, "narrow", BOTTLENECK) if name == "bottleneck" else pooled_parser(trial)
    )
    return trial.train(name, builtin("meta-parser", "episodes"), data, QUICK | PARSERS[name][0], start=pooled)


def adapted(trial: Trial, model: Trained, support: Path) -> parelm.Run:
    out = trial.folder(f"{model.run.folder.name}-{support.stem}")
    return parelm.adapt(model.run, QUICK | {"report.speed": False}, data=support, out=out, seed=trial.seed)


def parsing(name: str, trial: Trial) -> Iterator[Arm]:
    model, before, after = parser(trial, name), {}, {}
    for language in LANGUAGES:
        support, scored = treebank_files(trial, language)
        if scored is not None:
            before[language], after[language] = (
                100 * parelm.evaluate(run, scored).las for run in (model.run, adapted(trial, model, support))
            )
    for when, scores in ((" before", before), ("", after)):
        yield f"{name}{when}", fmean(scores.values()), model.steps
        if name == "reptile":
            yield from ((f"{language}{when}", las, model.steps) for language, las in scores.items())


def official_gap(trial: Trial) -> float:
    support, gold = treebank_files(trial, "Maltese-MUDT")
    run, found = adapted(trial, parser(trial, "reptile"), support), trial.folder("found.conllu")
    found.write_text("".join(prediction.text for prediction in parelm.predict(run, gold)), "utf-8")
    official = udeval.evaluate(*(udeval.load_conllu_file(str(file)) for file in (gold, found)))["LAS"].f1
    return 100 * abs(official - parelm.evaluate(run, gold).las)


def pooled_dialogue(trial: Trial) -> tuple[Trained, Path]:
    data = seen_tasks(trial, "domains", sorted(trial.bench.data.glob("sgd/domains/*")), DOMAINS)
    keys = QUICK | {"data.held_out_tasks": None, "data.support": None}
    return trial.shared("dialogue", builtin("dialogue", "pooled", "choosing"), data, keys), data


def unseen_domains(trial: Trial) -> Path:
    """Each has its support set, and then half of the other dialogues as the split that is scored."""
    folder = trial.folder(f"unseen-{trial.bench.split}")
    for domain in DOMAINS:
        rows = (trial.bench.data / f"sgd/domains/{domain}.jsonl").read_text("utf-8").splitlines()
        half = len(rows) // 2
        scored = rows[half + (trial.bench.split == "test") :: 2]
        support = random.Random(trial.seed).sample(rows[:half], min(DIALOGUES, half))
        trial.bench.written(folder / domain / "train.jsonl", support)
        trial.bench.written(folder / domain / "valid.jsonl", scored)
    return folder


def replying(trial: Trial) -> Iterator[Arm]:
    pooled, data = pooled_dialogue(trial)
    keys = {
        "data.held_out_tasks": str(unseen_domains(trial)),
        "data.support": None,
        "report.max_tokens": 20_000,
    }
    for arm, kind in (("dialogue", {}), ("plain", {"meta.kind": "multitask"})):
        recipe = builtin("dialogue", "episodes")
        model = trial.train(f"{arm}-{trial.bench.split}", recipe, data, keys | kind, start=pooled)
        domains = model.row["held_out_tasks"].values()
        for name, part in ((arm, "after"), (f"{arm} before", "before"), (f"{arm} retrieval", "retrieval")):
            for key in ("bleu",) if part == "retrieval" else ("bleu", "loss", "choice_accuracy"):
                yield f"{name}: {key}", fmean(domain[part][key] for domain in domains), model.steps


def dialogue(bench: Bench) -> None:
    scores = over_seeds(replying, bench)
    for control in ("dialogue before", "plain"):
        for key in ("loss", "choice_accuracy", "bleu"):
            bench.judge(*scores.beats(f"dialogue: {key}", f"{control}: {key}", higher=key != "loss"))
    bench.judge(*scores.beats("dialogue: bleu", "dialogue retrieval: bleu", higher=True))


def parsers(bench: Bench) -> None:
    scores = over_seeds(lambda trial: (arm for name in PARSERS for arm in parsing(name, trial)), bench)
    for name, (_, control) in PARSERS.items():
        if control is not None:
            bench.judge(*scores.beats(name, control, higher=True))
    for name in ("reptile", *LANGUAGES):
        if name in scores:
            bench.judge(*scores.beats(name, f"{name} before", higher=True, by=5))
    bench.at_most("points from the official scorer", official_gap(Trial(bench.seeds[0], bench)), 0.01)


CASES = {"meta-parser": Case(parsers, 40), "meta-dialogue": Case(dialogue, 21)}
