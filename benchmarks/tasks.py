"""The recipes classify (and `shrink` of it), srl and tag, each on its public data."""

import csv
import statistics
import time
from pathlib import Path

import torch
import transformers
from seqeval.metrics import f1_score

import parelm
from parelm.data.labeled.scheme import Example
from parelm.runtimes.opening import open_runtime
from parelm.tasks.registry import task_named

from targets import arguments, at_least, at_most, finish, rows_of, timed

QUERIES, ROUNDS = 200, 5


def speed_ratios(original: parelm.Run, file: Path, queries: list[str]) -> list[float]:
    """From text to label, a query at a time. The original runs in plain transformers, with nothing of ours."""
    bundle, runtime = parelm.load(original), open_runtime(file)
    encoder, labels = bundle.model.body.bert, bundle.model.head.labels
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bundle.tokenizer.backend)

    @torch.inference_mode()
    def in_pytorch(query: str) -> None:
        int(labels(encoder(**tokenizer(query, return_tensors="pt")).last_hidden_state.mean(1)).argmax())

    def seconds(answer) -> float:
        began = time.perf_counter()
        for query in queries:
            answer(query)
        return (time.perf_counter() - began) / len(queries)

    answers = in_pytorch, lambda query: task_named("classes").infer(runtime, [Example("", [query])])
    _, *rounds = ([seconds(answer) for answer in answers] for _ in range(1 + ROUNDS))
    before, after = (1000 * statistics.median(timings) for timings in zip(*rounds, strict=True))
    ratios = [slow / fast for slow, fast in rounds]
    print(
        f"A query takes {before:.2f} ms, then {after:.2f} ms: {min(ratios):.2f} to {max(ratios):.2f} times as fast."
    )
    return ratios


def classify(run: parelm.Run, data: Path) -> list[bool]:
    original = rows_of(run)["classify"]
    with timed():
        small = parelm.shrink(
            run, data=data, size=original["bytes"] // 6, minutes=4, out=run.folder.with_name("shrunk")
        )
    file, accuracy = small.folder / "model.onnx", 100 * original["test"]["accuracy"]
    size, kept = rows_of(small)["model.onnx"]["bytes"], 100 * parelm.evaluate(file, data).accuracy
    with (data / "test.csv").open(encoding="utf-8", newline="") as rows:
        texts = [row["text"] for row in csv.DictReader(rows)]
    ratios = speed_ratios(run, file, texts[:: len(texts) // QUERIES])
    return [
        at_least("classify: accuracy", accuracy, 90),
        at_least("shrunk: times smaller", original["bytes"] / size, 6),
        at_most("shrunk: points lost", accuracy - kept, 1.5),
        at_least("shrunk: times as fast", statistics.median(ratios), 3),
    ]


def srl(run: parelm.Run, data: Path) -> list[bool]:
    return [at_least("srl: F1", 100 * rows_of(run)["srl"]["test"]["f1"], 65)]


def tag(run: parelm.Run, data: Path) -> list[bool]:
    blocks = (data / "test.conll").read_text("utf-8").strip().split("\n\n")
    gold = [[line.split("\t")[1] for line in block.split("\n")] for block in blocks]
    found = [prediction.examples[0]["labels"] for prediction in parelm.predict(run, data)]
    gap = abs(rows_of(run)["tag"]["test"]["f1"] - f1_score(gold, found))
    return [at_most("tag: points from seqeval", 100 * gap, 0.01)]


def tag_with_roberta(run: parelm.Run, data: Path) -> list[bool]:
    return [at_least("tag-roberta: F1", 100 * rows_of(run)["tag"]["test"]["f1"], 50)]


CASES = {
    "classify": (classify, "banking77"),
    "srl": (srl, "up-english-ewt"),
    "tag": (tag, "wnut17"),
    "tag-roberta": (tag_with_roberta, "wnut17"),
}
# Freezing the lowest third saves a quarter of the time.
ROBERTA = {
    "model": "FacebookAI/roberta-base",
    "methods": [{"kind": "freeze", "targets": ["*.embeddings", "*.layer.[0-3]"]}],
    "epochs": 1.5,
    "optimizer.kind": "adamw",
    "optimizer.lr": 1e-4,
    "validation.every": "100%",
}
VARIANTS = {"tag-roberta": ("tag", ROBERTA)}


def main() -> None:
    args, verdicts = arguments(__doc__, "tasks", list(CASES)), []
    for name in args.cases:
        judge, folder = CASES[name]
        with timed():
            run = parelm.train(*VARIANTS.get(name, [name]), data=args.data / folder, out=args.out / name)
        verdicts += judge(run, args.data / folder)
    finish(*verdicts)


if __name__ == "__main__":
    main()
