"""The recipes mlm, gmlp and electra on WikiText-2, and seq2seq on Tatoeba's English and German.

`transfer` fine-tunes ELECTRA's discriminator for two tasks, beside the same encoder after as many steps of masking.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import parelm
from parelm.data.stores.tokens import TokenStore

from paired import Arm, Trial, builtin, over_seeds, paired_arguments
from targets import at_least, finish, rows_of, timed

SENTENCE = "I would like to drink a cup of coffee."
# The recipe, its data and its score.
TASKS = {"tag": ("uner-english-ewt", "f1"), "classify": ("banking77", "accuracy")}
TUNING = {"epochs": 3, "optimizer.lr": 1e-3, "validation.every": "100%", "data.context": 64}


def unigram_entropy(run: parelm.Run) -> float:
    """In nats, of the test tokens' own frequencies, which no guess without context can beat."""
    counts = np.bincount(TokenStore(run.folder / "data/test").ids[:])
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())


def verdicts_of(name: str, data: Path, out: Path) -> list[bool]:
    with timed():
        folder = data / ("tatoeba-en-de" if name == "seq2seq" else "wikitext-2")
        run = parelm.train(name, {"report.max_tokens": "all"}, data=folder, out=out / name)
    scores = rows_of(run)[name]["test"]
    if name == "seq2seq":
        print(f"{SENTENCE} -> {parelm.generate(run, SENTENCE)}")
        return [at_least("seq2seq: BLEU", scores["bleu"], 15)]
    entropy = unigram_entropy(run)
    print(f"The unigram entropy is {entropy:.3f} nats.")
    if name != "electra":
        return [at_least(f"{name}: nats below it", entropy - scores["loss"], 1.5)]
    return [
        at_least("electra: the generator's nats below it", entropy - scores["generator_loss"], 1),
        at_least("electra: AUC", scores["auc"], 0.7),
    ]


def transfer(trial: Trial) -> Iterator[Arm]:
    data, keys = trial.args.data / "wikitext-2", {"report.max_tokens": 20_000}
    electra = trial.train("electra", "electra", data, keys)
    shape = parelm.load(electra.run).model.config.model_dump(
        include={"layers", "width", "heads", "positions"}
    )
    keys |= {"model": {"kind": "encoder", **shape}, "steps": builtin("electra")["stages"][0]["steps"]}
    for arm, start in {"electra": electra, "mlm": trial.train("mlm", "mlm", data, keys)}.items():
        for task, (folder, score) in TASKS.items():
            tuned = trial.train(f"{arm}-{task}", task, trial.args.data / folder, TUNING, start=start)
            yield f"{arm}: {task}", 100 * tuned.row[trial.args.split][score], tuned.steps


def main() -> None:
    args = paired_arguments(__doc__, "pretraining", ["mlm", "gmlp", "electra", "seq2seq", "transfer"])
    recipes = [name for name in args.cases if name != "transfer"]
    verdicts = [verdict for name in recipes for verdict in verdicts_of(name, args.data, args.out)]
    if "transfer" in args.cases:
        scores = over_seeds(transfer, args)
        verdicts += [scores.beats(f"electra: {task}", f"mlm: {task}", higher=True) for task in TASKS]
    finish(*verdicts)


if __name__ == "__main__":
    main()
