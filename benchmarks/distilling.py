"""`distill` as a whole command, scored by the script that it ships, beside what a user would try first."""

import functools
import importlib.util
import json
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import onnxruntime
import torch
from seqeval.metrics import f1_score
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC

import parelm
from parelm.core.devices import has_fast_bf16

from harness import Bench, Case, in_turns
from inputs import LARGE_CHAT, downloaded, requests_and_calls, table_rows

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import servers

# The targets' minutes are for two cores with fast bf16.
ALLOWANCE = (1 if has_fast_bf16(torch.device("cpu")) else 3) * max(1, 2 / torch.get_num_threads())
SHOTS, TIMED_TEXTS, SERVED, UNLABELED = 10, 200, 100, 700
SCRATCH = {"kind": "encoder", "layers": 2, "width": 128, "heads": 4, "dropout": 0.1}
SCRATCH_EPOCHS = 12


def accuracy(script: ModuleType, test: Path) -> tuple[float, list[str]]:
    rows = table_rows(test)
    right = [script.predict(row["text"])["label"] == row["category"] for row in rows]
    return statistics.mean(right), [row["text"] for row in rows]


def exact_calls(script: ModuleType, test: Path) -> tuple[float, list[str]]:
    texts, wanted = zip(*requests_and_calls(test), strict=True)
    found = [{key: call[key] for key in ("name", "arguments")} for call in map(script.predict, texts)]
    return statistics.mean(ours == theirs for ours, theirs in zip(found, wanted, strict=True)), list(texts)


def entity_f1(script: ModuleType, test: Path) -> tuple[float, list[str]]:
    """On the data's own words."""
    blocks = test.read_text("utf-8").strip().split("\n\n")
    sentences = [
        list(zip(*(line.split("\t") for line in block.split("\n")), strict=True)) for block in blocks
    ]
    found = [script.best_spans(script.read(list(words))[1], script.LABELS)[0] for words, _ in sentences]
    return f1_score([list(tags) for _, tags in sentences], found), [" ".join(words) for words, _ in sentences]


class DataSet(NamedTuple):
    test: str
    head: str
    metric: str
    score: Callable[[ModuleType, Path], tuple[float, list[str]]]


BANKING = DataSet("banking77/test.csv", "classifier", "accuracy", accuracy)
SNIPS = DataSet("snips/test.jsonl", "extractor", "exact", exact_calls)
WNUT = DataSet("wnut17/test.conll", "tagger", "f1", entity_f1)


class Job(NamedTuple):
    title: str
    data: DataSet
    megabytes: int
    minutes: int
    target: float
    has_few_labels: bool = False
    milliseconds: float | None = None  # The most for a query.


def few_labels(rows: list[dict[str, str]]) -> tuple[list[dict[str, str]], list[dict[str, str]]]:
    """The first examples of each class after a shuffle, and the rest without their labels."""
    labeled, unlabeled, counts = [], [], Counter()
    for row in random.Random(0).sample(rows, len(rows)):
        counts[row["category"]] += 1
        if counts[row["category"]] <= SHOTS:
            labeled.append(row)
        else:
            unlabeled.append({"text": row["text"]})
    return labeled, unlabeled


def tf_idf(train: list[dict[str, str]], test: list[dict[str, str]]) -> dict[str, float]:
    """With every feature, which scores higher than the 10,000 that a report's baseline keeps."""
    began = time.perf_counter()
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    model = make_pipeline(make_union(words, characters), LinearSVC(C=0.5))
    model.fit([row["text"] for row in train], [row["category"] for row in train])
    minutes = (time.perf_counter() - began) / 60
    score = model.score([row["text"] for row in test], [row["category"] for row in test])
    return {"score": 100 * score, "minutes": minutes}


def script_of(dist: Path) -> ModuleType:
    """Its session is opened again, on one thread."""
    spec = importlib.util.spec_from_file_location("predict", dist / "predict.py")
    spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
    (options := onnxruntime.SessionOptions()).intra_op_num_threads = 1
    script.SESSION = onnxruntime.InferenceSession(dist / "onnx/model.onnx", options)
    return script


def beside_the_alternatives(job: Job, bench: Bench) -> None:
    test = bench.data / job.data.test
    data, unlabeled = test.parent, ()
    rows = table_rows(data / "train.csv") if job.data is BANKING else []
    if job.has_few_labels:
        rows, more = few_labels(rows)
        data = bench.written("few.jsonl", list(map(json.dumps, rows)))
        unlabeled = "--unlabeled", bench.written("more.jsonl", list(map(json.dumps, more)))
    limits = "--size", f"{job.megabytes}MB", "--minutes", ALLOWANCE * job.minutes
    run = bench.parelm("student", "distill", "--data", data, *unlabeled, *limits)
    script = script_of(dist := bench.out / "student/dist")
    score, texts = job.data.score(script, test)
    texts = texts[:: len(texts) // TIMED_TEXTS]
    (rounds,) = in_turns([lambda: list(map(script.predict, texts))], 5)
    megabytes = (dist / "onnx/model.onnx").stat().st_size / 1e6
    row = functools.partial(bench.row, "distilling", job=job.title)
    cells = {"megabytes": megabytes, "minutes": run.seconds / 60, "score": 100 * score}
    cells["milliseconds"] = 1000 * statistics.median(rounds) / len(texts)
    row(model="`distill`", **cells)

    def trained(folder: Path, stage: dict) -> dict[str, float]:
        found = getattr(parelm.evaluate(folder, test), job.data.metric)
        return {
            "megabytes": stage["bytes"] / 1e6,
            "minutes": stage["training"]["seconds"] / 60,
            "score": 100 * found,
        }

    (tuned,) = (stage for stage in bench.report("student")["stages"] if stage["name"] == "tune")
    row(
        model="MiniLM, fine-tuned",
        **bench.once("tuned", lambda: trained(bench.out / "student/stages/tune", tuned)),
    )
    if rows:
        row(model="TF-IDF and a linear SVM", **tf_idf(rows, table_rows(test)))
    stage = {"model": SCRATCH, "head": job.data.head, "epochs": SCRATCH_EPOCHS, "batch_size": 32}
    recipe = {"data": {"context": 128}, "stages": [stage], "report": {"speed": False}}
    scratch = parelm.train(recipe, data=data, out=bench.out / "scratch")
    row(model="A Transformer from scratch", **trained(scratch.folder, scratch.report["stages"][0]))
    bench.at_least("score", cells["score"], job.target)
    bench.at_most("MB", megabytes, job.megabytes)
    if job.milliseconds is not None:
        bench.at_most("ms a query", cells["milliseconds"], job.milliseconds)
    bench.at_most("minutes", cells["minutes"], ALLOWANCE * job.minutes)


def generated_calls(bench: Bench) -> None:
    """A generative specialist on SNIPS, and its calls in llama-server and Ollama, which must be on the PATH."""
    data, deadline, file = bench.data / "snips", 10 * ALLOWANCE, bench.out / "calls/model.gguf"
    run = bench.parelm(
        "calls", "distill", "--data", data, "--format", "gguf", "--size", "30MB", "--minutes", deadline
    )
    texts, wanted = zip(*requests_and_calls(data / "test.jsonl"), strict=True)
    answers = (one.examples[0].get("tool_calls", []) for one in parelm.predict(file, texts, max_tokens=128))
    found = [[call["function"] for call in calls] for calls in answers]
    trained = requests_and_calls(data / "train.jsonl")
    seen = {value.lower() for _, call in trained for value in call["arguments"].values()}
    copied = [
        bool(ours) and ours[0]["arguments"].get(key) == value
        for ours, call in zip(found, wanted, strict=True)
        for key, value in call["arguments"].items()
        if value.lower() not in seen
    ]
    exact = statistics.mean(ours == [call] for ours, call in zip(found, wanted, strict=True))
    bench.at_most("minutes", run.seconds / 60, deadline)
    bench.at_least("exact calls", exact, 0.75)
    bench.at_least(
        f"right of the {len(copied)} values that training never showed", statistics.mean(copied), 0.75
    )
    tools = json.loads((data / "tools.json").read_text("utf-8"))
    with servers.llama_server(file) as url, servers.ollama(bench.out / "ollama") as ollama:
        ollama.create("calls", bench.out / "calls/dist/Modelfile")
        for name, root in {"llama-server": url, "Ollama": f"{ollama.url}/v1"}.items():
            pairs = zip(texts[:SERVED], found, strict=False)
            same = sum(bool(own) and servers.calls(root, "calls", text, tools) == own for text, own in pairs)
            bench.at_least(f"calls of {SERVED} that {name} gives too", same, 98)


def from_a_teacher(bench: Bench) -> None:
    """A 1.7B model labels SNIPS's requests with the seven tools' names."""
    data, teacher = bench.data / "snips", bench.out / "teacher.gguf"
    inputs = bench.written(
        "inputs.txt", [text for text, _ in requests_and_calls(data / "train.jsonl")[:UNLABELED]]
    )
    labels = ",".join(
        tool["function"]["name"] for tool in json.loads((data / "tools.json").read_text("utf-8"))
    )
    bench.parelm(teacher.name, "export", downloaded(LARGE_CHAT), "--weights", "q8_0")
    job = (
        "--teacher",
        teacher,
        "--task",
        "Say which tool of a voice assistant a request needs.",
        "--labels",
        labels,
    )
    bench.parelm(
        "student", "distill", *job, "--unlabeled", inputs, "--test", data / "test.jsonl", "--size", "2MB"
    )
    script, test = script_of(bench.out / "student/dist"), requests_and_calls(data / "test.jsonl")
    score = statistics.mean(script.predict(text)["label"] == call["name"] for text, call in test)
    teachers = bench.report("student")["teacher"]["test"]["score"]
    bench.at_least("the student's accuracy, against its teacher's", score, max(0.8, teachers))


def contest(minutes: float, job: Job, is_headline: bool = True) -> Case:
    return Case(functools.partial(beside_the_alternatives, job), minutes, is_headline)


CASES = {
    "distill-banking": contest(9, Job("BANKING77, accuracy", BANKING, 2, 4, 92.5, milliseconds=0.3)),
    "distill-few-labels": contest(6, Job("The same, from ten labels a class", BANKING, 2, 3, 84, True)),
    "distill-snips": contest(10, Job("SNIPS, exact tool calls", SNIPS, 4, 5, 88)),
    "distill-wnut": contest(6, Job("WNUT 2017, entity F1", WNUT, 8, 5, 42)),
    "distill-banking-6mb": contest(8, Job("BANKING77, accuracy", BANKING, 6, 5, 93.3), is_headline=False),
    "generated-calls": Case(generated_calls, 16, cores=2),
    "teacher": Case(from_a_teacher, 20),
}
