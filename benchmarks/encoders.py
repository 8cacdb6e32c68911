"""Four fine-tuned encoders from the hub, shrunk on plain texts, beside ONNX Runtime's dynamic int8 of each.

Every score is taken here, with plain ONNX Runtime and `tokenizers`, on data that `shrink` was not given.
"""

import argparse
import functools
import json
import logging
import os
import re
import statistics
import time
import warnings
import zlib
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import tokenizers
import torch
import transformers
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_by_fusion
from seqeval.metrics import f1_score

import parelm
from parelm.core.allocator import reuse_memory
from parelm.data.labeled.queries import Bm25

from targets import at_least, at_most, finish, rows_of, timed

# For each: the model, transformers' class for it, the size in MB, and the least speed over int8.
CASES = {
    "tagger": ("dslim/bert-base-NER", "AutoModelForTokenClassification", 40, 1.5),
    "classifier": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
        25,
        1.6,
    ),
    "embedder": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", 14, 1.0),
    "reranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", "AutoModelForSequenceClassification", 14, 0.9),
}
SENTENCES_OF_EACH, HELD_OUT_ONE_IN = 3000, 12
RERANKED_ONE_IN, CANDIDATES = 5, 5
TIMED_TEXTS, TURNS = 30, 5


def tagged_sentences(path):
    """Each as its text, and its words with their tags."""
    for block in path.read_text("utf-8").strip().split("\n\n"):
        rows = [line.split("\t") for line in block.splitlines() if not line.startswith("#")]
        yield re.search(r"^# text = (.*)", block, re.MULTILINE)[1], [(row[1], row[2]) for row in rows]


def english_sentences(data):
    """Equally many from four kinds of text, parted by a hash into those to shrink on and those to score."""

    def lines(name):
        return (data / name).read_text("utf-8").splitlines()

    sources = [
        [text for text, _ in tagged_sentences(data / "uner-english-ewt/dev.iob2")]
        + [text for text, _ in tagged_sentences(data / "uner-english-ewt/test.iob2")],
        [part for line in lines("wikitext-2-raw/valid.txt") for part in re.split(r"(?<= \.) ", line)],
        [line.partition("\t")[0] for line in lines("tatoeba-en-de/train.tsv")],
        [line.partition(": ")[2] for line in lines("sgd/text/train.txt")],
    ]
    train, held_out = [], []
    for source in sources:
        texts = {text.strip() for text in source if 4 <= len(text.split()) <= 50 and "=" not in text}
        for number, text in enumerate(
            sorted(texts, key=lambda text: zlib.crc32(text.encode()))[:SENTENCES_OF_EACH]
        ):
            (train if number % HELD_OUT_ONE_IN else held_out).append(text)
    return train, [text for text in held_out if text not in set(train)]


def xquad(data):
    """The passages, and each question with its passage's number."""
    articles = json.loads((data / "xquad/xquad.en.json").read_text("utf-8"))["data"]
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    questions = [
        (asked["question"], at) for at, paragraph in enumerate(paragraphs) for asked in paragraph["qas"]
    ]
    return [" ".join(paragraph["context"].split()) for paragraph in paragraphs], questions


def shrinking_texts(case, data):
    if case == "tagger":
        return [text for text, _ in tagged_sentences(data / "uner-english-ewt/dev.iob2")]
    return english_sentences(data)[0] if case == "classifier" else xquad(data)[0]


class File:
    """As a server would run it: one text at a time."""

    def __init__(self, path, tokenizer):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.spin_duration_us", "5000")
        self.session, self.tokenizer = onnxruntime.InferenceSession(path, options), tokenizer
        self.names = [port.name for port in self.session.get_inputs()]

    def __call__(self, text, split=False):
        found = self.tokenizer.encode(*(text if isinstance(text, tuple) else [text]), is_pretokenized=split)
        given = {
            "input_ids": found.ids,
            "attention_mask": found.attention_mask,
            "token_type_ids": found.type_ids,
        }
        output = self.session.run(None, {name: np.array([given[name]]) for name in self.names})[0][0]
        return output[[found.word_ids.index(word) for word in range(len(text))]] if split else output


class _Plain(torch.nn.Module):
    def __init__(self, network, names):
        super().__init__()
        self.network, self.names = network, names

    def forward(self, *inputs):
        return self.network(**dict(zip(self.names, inputs, strict=True)))[0]


def write_peers(name, loader, folder):
    """The original in floats, and in int8 with and without the fusions of ONNX Runtime's optimizer."""
    if (folder / "fused-int8.onnx").exists():
        return
    network = getattr(transformers, loader).from_pretrained(name, attn_implementation="eager").eval()
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        ["one", "one and two"], padding=True, return_tensors="pt"
    )
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _Plain(network, list(inputs)).eval(),
            tuple(inputs.values()),
            folder / "float.onnx",
            input_names=list(inputs),
            dynamic_axes={key: {0: "rows", 1: "length"} for key in inputs},
            dynamo=False,
        )
    shape = network.config.num_attention_heads, network.config.hidden_size
    fused = optimize_by_fusion(onnx.load(folder / "float.onnx"), "bert", *shape).model
    fused.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    options = {"per_channel": True, "weight_type": QuantType.QInt8, "extra_options": {"DefaultTensorType": 1}}
    quantize_dynamic(folder / "float.onnx", folder / "int8.onnx", **options)
    quantize_dynamic(fused, folder / "fused-int8.onnx", **options)


def entity_f1(file, data, labels):
    """The data has no MISC, so that counts as no entity."""
    sentences = [rows for _, rows in tagged_sentences(data / "uner-english-ewt/test.iob2")]
    found = [
        [labels[index] for index in file([word for word, _ in rows], True).argmax(1)] for rows in sentences
    ]
    found = [["O" if tag.endswith("MISC") else tag for tag in tags] for tags in found]
    return 100 * f1_score([[tag for _, tag in rows] for rows in sentences], found)


def classes(file, data):
    return [int(file(text).argmax()) for text in english_sentences(data)[1]]


def recall_at_1(file, data):
    passages, questions = xquad(data)
    sides = [
        np.array([file(text).mean(0) for text in texts])
        for texts in ([text for text, _ in questions], passages)
    ]
    queries, documents = (side / np.linalg.norm(side, axis=1, keepdims=True) for side in sides)
    return 100 * float(np.mean((queries @ documents.T).argmax(1) == [at for _, at in questions]))


def reranked_pairs(data):
    """For some of the questions: its own passage, and then the others that BM25 ranks highest."""
    passages, questions = xquad(data)
    index = Bm25(passages)
    for question, at in questions[::RERANKED_ONE_IN]:
        wrong = [passage for passage in index.ranked(question) if passage != passages[at]]
        yield [(question, passage) for passage in (passages[at], *wrong[: CANDIDATES - 1])]


def mrr(file, data):
    scores = np.array([[file(pair).item() for pair in pairs] for pairs in reranked_pairs(data)])
    return float(np.mean(1 / (scores >= scores[:, :1]).sum(1)))


def timed_texts(case, data):
    if case == "tagger":
        texts = [text for text, _ in tagged_sentences(data / "uner-english-ewt/test.iob2")]
    elif case == "classifier":
        texts = english_sentences(data)[1]
    else:
        texts = (
            [text for text, _ in xquad(data)[1]]
            if case == "embedder"
            else [p[0] for p in reranked_pairs(data)]
        )
    return texts[:: len(texts) // TIMED_TEXTS]


def milliseconds(files, texts):
    """For each file, a text's time in each turn."""
    turns = {name: [] for name in files}
    for _ in range(1 + TURNS):
        for name, file in files.items():
            began = time.perf_counter()
            for text in texts:
                file(text)
            turns[name].append(1000 * (time.perf_counter() - began) / len(texts))
    return {name: times[1:] for name, times in turns.items()}


def verdicts(case, options):
    name, loader, size, speedup = CASES[case]
    data, folder, size = options.data, options.out / case, options.megabytes or size
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "texts.txt").write_text("".join(f"{text}\n" for text in shrinking_texts(case, data)), "utf-8")
    with timed():
        run = parelm.shrink(
            name,
            data=folder / "texts.txt",
            size=f"{size}MB",
            out=folder / f"{size:g}MB-{options.prefer}-{options.minutes}",
            minutes=options.minutes,
            prefer=options.prefer,
        )
    rows_of(run)
    write_peers(name, loader, folder)
    dist = run.folder / "dist"
    tokenizer = tokenizers.Tokenizer.from_file(str(dist / "tokenizer.json"))
    labels = {
        int(index): label
        for index, label in json.loads((dist / "config.json").read_text())["id2label"].items()
    }
    measure = {
        "tagger": functools.partial(entity_f1, labels=labels),
        "classifier": classes,
        "embedder": recall_at_1,
        "reranker": mrr,
    }[case]
    if not (kept := folder / "original.json").exists():
        kept.write_text(json.dumps(measure(File(folder / "float.onnx", tokenizer), data)))
    ours = File(dist / "onnx/model.onnx", tokenizer)
    original, found = json.loads(kept.read_text()), measure(ours, data)
    if case == "classifier":
        quality = at_least(f"{case}: the original's label", float(np.mean(np.equal(original, found))), 0.92)
    else:
        least = 0.99 * original if case == "reranker" else original - (2 if case == "tagger" else 1)
        quality = at_least(f"{case}: score, where the original has {original:.3f}", found, round(least, 3))
    peers = {peer: File(folder / f"{peer}.onnx", tokenizer) for peer in ("int8", "fused-int8")}
    times = milliseconds(peers | {"ours": ours}, timed_texts(case, data))
    peer = min(peers, key=lambda peer: statistics.median(times[peer]))
    ratios = [theirs / own for theirs, own in zip(times[peer], times["ours"], strict=True)]
    own, theirs = statistics.median(times["ours"]), statistics.median(times[peer])
    print(f"{case}: {own:.1f} ms a text, {min(ratios):.2f} to {max(ratios):.2f} times as fast as {peer}")
    print(f"{peer} takes {theirs:.1f} ms and {(folder / f'{peer}.onnx').stat().st_size / 1e6:.1f} MB")
    return (
        quality,
        at_most(f"{case}: MB", (dist / "onnx/model.onnx").stat().st_size / 1e6, size),
        at_least(f"{case}: speed over int8", statistics.median(ratios), speedup),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("PARELM_DATA"), help="the data sets' folder"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("runs/encoders"), help="finished runs in it are reused"
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--minutes", type=float, help="by default, shrink is given none")
    parser.add_argument("--megabytes", type=float, help="another size than the one that the targets are for")
    parser.add_argument("--prefer", choices=("quality", "speed"), default="quality")
    options = parser.parse_args()
    if options.data is None:
        parser.error("give --data, or set PARELM_DATA")
    reuse_memory()
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    logging.getLogger("parelm").setLevel(logging.INFO)
    finish(*(verdict for case in options.cases for verdict in verdicts(case, options)))


if __name__ == "__main__":
    main()
