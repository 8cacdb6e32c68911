"""The recipes mlm, gmlp and electra on WikiText-2, and seq2seq on Tatoeba's English and German."""

from pathlib import Path

import numpy as np

import parelm
from parelm.data.stores.tokens import TokenStore

from targets import arguments, at_least, finish, rows_of, timed

SENTENCE = "I would like to drink a cup of coffee."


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


def main() -> None:
    args = arguments(__doc__, "pretraining", ["mlm", "gmlp", "electra", "seq2seq"])
    finish(*[verdict for name in args.cases for verdict in verdicts_of(name, args.data, args.out)])


if __name__ == "__main__":
    main()
