"""The built-in recipes on their public data, and the smaller methods against their controls."""

import functools
import json
import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import parelm
from parelm.recipes.builtins import builtin_names
from parelm.recipes.loading import load_recipe
from parelm.runtimes.opening import open_runtime

from harness import Bench, Case
from inputs import SMOLLM
from paired import Arm, Trial, builtin, paired

DATA = {
    "shakespeare-char": "tinyshakespeare",
    "flop-char": "enwik8-head",
    "seq2seq": "tatoeba-en-de",
    "chat": "self-instruct",
    "lora": "self-instruct",
    "classify": "banking77",
    "tag": "wnut17",
    "srl": "up-english-ewt",
    "meta-parser": "ud/meta-train",
    "dialogue": "sgd/domains",
}
WITHOUT_DATA = ("multi-label", "regress", "embed", "rerank")  # None of the data sets has their fields.
QUIET = {"validation": {"every": "100%", "max_tokens": 4096}}


class Goal(NamedTuple):
    metric: str
    least: float
    minutes: float


# A masked model's accuracy is 5% if it always guesses the commonest token.
GOALS = {
    "mlm": Goal("accuracy", 0.3, 4),
    "gmlp": Goal("accuracy", 0.3, 4),
    "electra": Goal("auc", 0.7, 4),
    "seq2seq": Goal("bleu", 15, 12),
    "classify": Goal("accuracy", 0.9, 6),
    "tag": Goal("f1", 0.4, 7),
    "srl": Goal("f1", 0.65, 9),
}


def rows_of(bench: Bench, name: str) -> dict[str, dict[str, Any]]:
    """Of the recipe as it ships, scored on whole splits."""
    bench.parelm(
        name, "train", name, "report.max_tokens=all", "--data", bench.data / DATA.get(name, "wikitext-2")
    )
    report = bench.report(name)
    return {row["name"]: row for row in (*report["stages"], *report["exports"])}


def to_its_goal(name: str, bench: Bench) -> None:
    goal = GOALS[name]
    bench.at_least(goal.metric, rows_of(bench, name)[name]["test"][goal.metric], goal.least)


def every_recipe(bench: Bench) -> None:
    """Each laptop-sized one for 20 steps a stage, and then `eval` of it."""
    for name in builtin_names():
        if name.endswith("-full") or name in WITHOUT_DATA:
            continue
        data = "--data", bench.data / DATA.get(name, "wikitext-2")
        bench.parelm(name, "train", name, *data, "--steps", 20)
        scoring = "-m", "parelm", "eval", bench.out / name, *data, "--max-tokens", 2000, "--json"
        loss = json.loads(bench.run(f"eval {name}", sys.executable, *scoring).output)["loss"]
        steps = {stage["training"]["steps"] for stage in bench.report(name)["stages"]}
        bench.judge(
            steps - {0} == {20} and loss is not None and math.isfinite(loss), f"{name}: a loss of {loss}"
        )


def micronet(bench: Bench) -> None:
    rows = rows_of(bench, "micronet")
    perplexity = {name: row["test"]["perplexity"] for name, row in rows.items()}
    bench.at_least(
        "share of perplexity that the cache saves", 1 - perplexity["cache"] / perplexity["adaptive"], 0.12
    )
    bench.at_least(
        "times smaller than the student", rows["distilled"]["bytes"] / rows["quantized"]["bytes"], 6
    )
    bench.at_most("rise in perplexity over it", perplexity["quantized"] / perplexity["distilled"] - 1, 0.05)


def compress(bench: Bench) -> None:
    """Beside a student with no teacher, and one that has the pruned shape from the start."""
    rows, folder = rows_of(bench, "compress"), bench.out / "compress"
    recipe = load_recipe(folder / "recipe.yaml").model_dump(mode="json")
    _, stage, pruning, _ = recipe["stages"]
    narrow = {
        "model": stage["model"] | {"ffn_width": parelm.load(folder).model.config.ffn_width},
        "objective": stage["objective"] | {"teacher": str(folder / "stages/teacher")},
        "steps": stage["steps"] + pruning["steps"],
    }
    for name, changes in {"no-teacher": {"objective": "causal"}, "narrow": narrow}.items():
        control = parelm.train(recipe | {"stages": [stage | changes], "export": []}, out=bench.out / name)
        rows[name] = control.report["stages"][0]
    bits = {name: row["test"]["bits_per_byte"] for name, row in rows.items()}
    bench.row("compress", **bits)
    bench.at_least(
        "times smaller than the teacher", rows["teacher"]["bytes"] / rows["model.gguf"]["bytes"], 10
    )
    bench.at_least("times as fast in decoding", bench.report("compress")["overall"]["decode_ratio"], 10)
    bench.at_most("rise in bits per byte over the teacher", bits["model.gguf"] / bits["teacher"] - 1, 0.12)
    bench.at_most("and over the float student", bits["model.gguf"] / bits["student"] - 1, 0.05)


def neural_cache(bench: Bench) -> None:
    """Perplexity in short windows with and without it."""
    score = functools.partial(parelm.evaluate, parelm.load(SMOLLM), context=512, max_tokens=4096)
    for text in ("wikitext-2-raw/test.txt", "sgd/text/test.txt"):
        plain = score(bench.data / text, separate_windows=True).perplexity
        bench.at_most(
            f"{text}: perplexity with a cache", score(bench.data / text, cache=2000).perplexity, plain
        )


def positions(bench: Bench) -> None:
    """Each encoding, trained at one length and scored at four times it."""
    bench.parelm("shards", "prepare", "--data", bench.data / "wikitext-2")
    shards, rises = bench.out / "shards", {}
    for scheme in ("alibi", "t5", "shaw", "rotary", "sinusoidal", "none"):
        model = {"kind": "transformer", "layers": 2, "width": 128, "heads": 4, "positions": scheme}
        # Only rotary positions could be primed.
        keys = QUIET | {"model": model, "data.context": 64, "prime": False, "steps": 500, "batch_size": 32}
        run = parelm.train("lm", keys | {"report.quick": True}, data=shards, out=bench.out / scheme)
        short, long = (
            parelm.evaluate(run, shards, context=size, max_tokens=100_000).perplexity for size in (64, 256)
        )
        bench.row("positions", scheme=scheme, short=short, long=long)
        rises[scheme] = long / short - 1
    bench.at_most("ALiBi's rise in perplexity", rises["alibi"], 0.02)


def priming(trial: Trial) -> Iterator[Arm]:
    keys = QUIET | {"model": {"kind": "transformer", "layers": 3, "width": 128, "heads": 4}, "steps": 400}
    keys |= {"data.tokenizer.vocab_size": 1024, "data.context": 128, "report.max_tokens": 100_000}
    for text in ("wikitext-2", "sgd/text"):
        for arm in ("primed", "random"):
            trained = trial.train(
                f"{text}-{arm}", "lm", trial.bench.data / text, keys | {"prime": arm == "primed"}
            )
            yield f"{text}, {arm}", trained.row[trial.bench.split]["loss"], trained.steps


def hebbian(trial: Trial) -> Iterator[Arm]:
    """MicroNet's word model with no cache, in nats a word: over all, and over the softmax's last cluster."""
    recipe, windows = builtin("micronet"), 192
    stage, context = recipe["stages"][0] | QUIET | {"epochs": None, "steps": 680}, recipe["data"]["context"]
    text = (trial.bench.data / f"wikitext-2/{trial.bench.split}.txt").read_text("utf-8")
    for arm, methods in (("hebbian", ["hebbian"]), ("plain", [])):
        own = recipe | {"stages": [stage | {"methods": methods}], "report": {"max_tokens": 4096}}
        trained = trial.train(arm, own, trial.prepared("words", own, "wikitext-2"))
        runtime = open_runtime(trained.run.folder)
        rows = torch.tensor(runtime.codec.encode(text)[: windows * context]).view(windows, context)
        nats = torch.cat([runtime.losses(batch[:, :-1], batch[:, 1:])[0] for batch in rows.split(8)])
        yield f"{arm}, all", float(nats.mean()), trained.steps
        yield f"{arm}, rare", float(nats[rows[:, 1:] >= stage["model"]["cutoffs"][-1]].mean()), trained.steps


def electra_transfer(trial: Trial) -> Iterator[Arm]:
    """ELECTRA's discriminator, fine-tuned for two tasks, beside the same encoder after as many steps of masking."""
    data, keys = trial.bench.data / "wikitext-2", {"report.max_tokens": 20_000}
    electra = trial.train("electra", "electra", data, keys)
    shape = parelm.load(electra.run).model.config.model_dump(
        include={"layers", "width", "heads", "positions"}
    )
    keys |= {"model": {"kind": "encoder", **shape}, "steps": builtin("electra")["stages"][0]["steps"]}
    tuning = {"epochs": 3, "optimizer.lr": 1e-3, "validation.every": "100%", "data.context": 64}
    for arm, start in {"electra": electra, "mlm": trial.train("mlm", "mlm", data, keys)}.items():
        for task, folder, score in (("tag", "uner-english-ewt", "f1"), ("classify", "banking77", "accuracy")):
            tuned = trial.train(f"{arm}-{task}", task, trial.bench.data / folder, tuning, start=start)
            yield f"{arm}: {task}", 100 * tuned.row[trial.bench.split][score], tuned.steps


CASES = {
    **{
        f"recipe-{name}": Case(functools.partial(to_its_goal, name), goal.minutes)
        for name, goal in GOALS.items()
    },
    "recipe-micronet": Case(micronet, 30),
    "recipe-compress": Case(compress, 18),
    "every-recipe": Case(every_recipe, 10),
    "neural-cache": Case(neural_cache, 1),
    "positions": Case(positions, 5),
    "priming": paired(
        priming, [(f"{text}, primed", f"{text}, random") for text in ("wikitext-2", "sgd/text")], 4
    ),
    "hebbian": paired(hebbian, [(f"hebbian, {words}", f"plain, {words}") for words in ("all", "rare")], 8),
    "electra-transfer": paired(
        electra_transfer,
        [(f"electra: {task}", f"mlm: {task}") for task in ("tag", "classify")],
        18,
        higher=True,
    ),
}
