"""`distill` as a whole command, scored on test data by the script that it ships, with a query's time on one thread."""

import csv
import importlib.util
import json
import random
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from typing import NamedTuple

import onnxruntime
import torch
from seqeval.metrics import f1_score

from parelm.core.devices import has_fast_bf16

from targets import arguments, at_least, at_most, finish

# The minutes are for two cores with fast bf16.
ALLOWANCE = (1 if has_fast_bf16(torch.device("cpu")) else 3) * max(1, 2 / torch.get_num_threads())
SHOTS = 10


class Case(NamedTuple):
    data: str
    megabytes: int
    minutes: int
    score: float
    milliseconds: float | None = None


CASES = {
    "banking-2": Case("banking77", 2, 4, 92.5, 0.3),
    "banking-6": Case("banking77", 6, 5, 93.3),
    "banking-few": Case("banking77", 2, 3, 84),
    "snips": Case("snips", 4, 5, 88),
    "wnut": Case("wnut17", 8, 5, 42),
}


def rows_in(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def few_shots(folder, out):
    """The first examples of each class after a shuffle, and the rest without their labels."""
    random.Random(0).shuffle(rows := rows_in(folder / "train.csv"))
    labeled, unlabeled, counts = [], [], defaultdict(int)
    for row in rows:
        counts[row["category"]] += 1
        labeled.append(row) if counts[row["category"]] <= SHOTS else unlabeled.append({"text": row["text"]})
    for name, part in (("few", labeled), ("more", unlabeled)):
        (out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part), "utf-8")
    return "--data", out / "few.jsonl", "--unlabeled", out / "more.jsonl", "--test", folder / "test.csv"


def script_of(dist):
    """Its session is opened again, on one thread."""
    spec = importlib.util.spec_from_file_location("predict", dist / "predict.py")
    spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
    (options := onnxruntime.SessionOptions()).intra_op_num_threads = 1
    script.SESSION = onnxruntime.InferenceSession(dist / "onnx/model.onnx", options)
    return script


def accuracy(script, folder):
    rows = rows_in(folder / "test.csv")
    right = [script.predict(row["text"])["label"] == row["category"] for row in rows]
    return statistics.mean(right), [row["text"] for row in rows]


def exact_calls(script, folder):
    chats = [json.loads(line)["messages"] for line in (folder / "test.jsonl").read_text("utf-8").splitlines()]
    texts, wanted = (
        [user["content"] for user, _ in chats],
        [one["tool_calls"][0]["function"] for _, one in chats],
    )
    found = [{key: call[key] for key in ("name", "arguments")} for call in map(script.predict, texts)]
    return statistics.mean(ours == theirs for ours, theirs in zip(found, wanted, strict=True)), texts


def entity_f1(script, folder):
    """On the data's own words."""
    blocks = (folder / "test.conll").read_text("utf-8").strip().split("\n\n")
    sentences = [
        list(zip(*(line.split("\t") for line in block.split("\n")), strict=True)) for block in blocks
    ]
    found = [script.best_spans(script.read(list(words))[1], script.LABELS)[0] for words, _ in sentences]
    return f1_score([list(tags) for _, tags in sentences], found), [" ".join(words) for words, _ in sentences]


def milliseconds(script, texts):
    """In ONNX Runtime, and from the text to the answer: the median of five rounds each."""
    ids = [encoding.ids for encoding in script.TOKENIZER.encode_batch(texts)]
    works = {
        "graph": lambda at: script.run(ids[at], [0] * len(ids[at])),
        "whole": lambda at: script.predict(texts[at]),
    }
    rounds = defaultdict(list)
    for name, work in [*works.items()] * 5:
        began = time.perf_counter()
        for at in range(len(texts)):
            work(at)
        rounds[name].append(1000 * (time.perf_counter() - began) / len(texts))
    return map(statistics.median, rounds.values())


def verdicts(name, data, out):
    case, run = CASES[name], out / name
    out.mkdir(parents=True, exist_ok=True)
    flags = few_shots(data / case.data, out) if name == "banking-few" else ("--data", data / case.data)
    flags += "--size", f"{case.megabytes}MB", "--minutes", ALLOWANCE * case.minutes, "--out", run
    began = time.monotonic()
    subprocess.run([sys.executable, "-m", "parelm", "distill", *map(str, flags)], check=True)
    minutes, script = (time.monotonic() - began) / 60, script_of(run / "dist")
    measure = {"banking77": accuracy, "snips": exact_calls, "wnut17": entity_f1}[case.data]
    score, texts = measure(script, data / case.data)
    graph, whole = milliseconds(script, texts[:: len(texts) // 200])
    print(f"{name}: {graph:.3f} ms in the graph, and {whole:.3f} from the text to the answer")
    return [
        at_least(f"{name}: score", 100 * score, case.score),
        at_most(f"{name}: MB", (run / "dist/onnx/model.onnx").stat().st_size / 1e6, case.megabytes),
        at_most(f"{name}: minutes", minutes, ALLOWANCE * case.minutes),
        *([at_most(f"{name}: ms a query", whole, case.milliseconds)] if case.milliseconds else []),
    ]


if __name__ == "__main__":
    args = arguments(__doc__, "distilling", list(CASES))
    finish(*(verdict for name in args.cases for verdict in verdicts(name, args.data, args.out)))
