"""Runs the model in this folder, and prints a line of JSON for each text.

    pip install onnxruntime tokenizers
    python predict.py "a text" "another"      # Or a text on each line of standard input.

From Python: `from predict import predict`.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from tokenizers import Regex, Tokenizer, pre_tokenizers

FOLDER = Path(__file__).parent
SETTINGS = json.loads((FOLDER / "predict.json").read_text("utf-8"))
LABELS = SETTINGS["labels"]
NUMBERS = {label: number for number, label in enumerate(LABELS)}
# An extractor's tools and closed values.
GROUPED = {label: json.loads(label) for label in LABELS if SETTINGS["task"] == "calls" and label[0] == "{"}
SESSION = onnxruntime.InferenceSession(FOLDER / "onnx/model.onnx", providers=["CPUExecutionProvider"])
TOKENIZER = Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
TOKENIZER.no_padding()
INPUTS = [port.name for port in SESSION.get_inputs()]
SPLITTER = pre_tokenizers.Split(Regex(SETTINGS.get("words", " ")), "removed", invert=True)

Values = dict[str, Any]
Places = list[tuple[int, int]]  # Of words, in characters.


def predict(text: str, text_pair: str | None = None) -> Values:
    text = text.strip()
    if SETTINGS["task"] == "classes":
        encoding = TOKENIZER.encode(SETTINGS["space"] + text, text_pair and text_pair.strip())
        scores = log_softmax(run(encoding.ids, encoding.type_ids))
        return {"label": LABELS[best := scores.argmax()], "probability": float(np.exp(scores[best]))}
    places = [place for _, place in SPLITTER.pre_tokenize_str(text)]
    first, logits = read([text[start:end] for start, end in places])
    return (tag if SETTINGS["task"] == "tags" else extract)(text, places, first, logits)


def run(ids: list[int], types: list[int]) -> np.ndarray:
    given = {"input_ids": ids, "attention_mask": [1] * len(ids), "token_type_ids": types}
    return SESSION.run(None, {name: np.array([given[name]], np.int64) for name in INPUTS})[0][0]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def read(words: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The logits of the first position, and those of each word. A long text is read in overlapping windows."""
    encodings = TOKENIZER.encode_batch([SETTINGS["space"] + word for word in words], add_special_tokens=False)
    pieces = [encoding.ids or [SETTINGS["unknown"]] for encoding in encodings]
    before, after = SETTINGS["frame"]
    room, start = SETTINGS["context"] - len(before) - len(after), 0
    firsts, found = list[np.ndarray](), list[np.ndarray]()
    while not firsts or len(found) < len(words):
        while start < len(found) and sum(map(len, pieces[start : len(found) + 1])) > room:
            start += 1
        ids, starts = list[int](), list[int]()
        for word in pieces[start : start + room]:
            if starts and len(ids) + len(word) > room:
                break
            starts.append(len(before) + len(ids))
            ids += word[:room]
        logits, stop = run(ids := before + ids + after, [0] * len(ids)), start + len(starts)
        overlap = 0 if stop == len(words) else len(starts) // 4
        found += list(logits[starts[len(found) - start : max(len(found) + 1, stop - overlap // 2) - start]])
        firsts.append(logits[0])
        start = stop - overlap
    return firsts[0], np.array(found).reshape(-1, len(LABELS))


def best_spans(logits: np.ndarray, tags: list[str]) -> tuple[list[str], list[Values], float]:
    """Viterbi's path among those that are valid BIO: its tags, its spans and its log-probability."""
    scores = log_softmax(logits[:, [NUMBERS[tag] for tag in tags]])
    barriers = np.array(
        [[-np.inf if tag[:2] == "I-" and last[2:] != tag[2:] else 0 for tag in tags] for last in tags]
    )
    best, pointers = np.where(np.array(tags) == "O", 0, -np.inf), []
    for row in scores:
        pointers.append((best[:, None] + barriers).argmax(0))
        best = (best[:, None] + barriers).max(0) + row
    path, spans = [best.argmax()], []
    for pointer in reversed(pointers):
        path.append(pointer[path[-1]])
    path = path[-2::-1]
    for word, index in enumerate(path):
        if tags[index][:2] == "B-":
            spans.append({"kind": tags[index][2:], "first": word, "last": word, "score": scores[word, index]})
        elif tags[index] != "O":
            spans[-1]["last"] = word
    return [tags[index] for index in path], spans, best.max()


def tag(text: str, places: Places, first: np.ndarray, logits: np.ndarray) -> Values:
    labels, spans, score = best_spans(logits, LABELS)
    bounds = [(span["kind"], places[span["first"]][0], places[span["last"]][1]) for span in spans]
    return {
        "words": [text[start:end] for start, end in places],
        "labels": labels,
        "probability": float(np.exp(score)),
        "entities": [
            {"label": kind, "text": text[start:end], "start": start, "end": end}
            for kind, start, end in bounds
        ],
    }


def extract(text: str, places: Places, first: np.ndarray, logits: np.ndarray) -> Values:
    def choose(key: str, argument: str | None = None) -> tuple[Values, float]:
        options = [label for label, one in GROUPED.items() if key in one and one.get("argument") == argument]
        scores = log_softmax(first[[NUMBERS[label] for label in options]])
        return GROUPED[options[scores.argmax()]], scores.max()

    tool, total = choose("name")
    _, spans, score = best_spans(
        logits, ["O", *(f"{prefix}-{kind}" for kind in tool["spans"] for prefix in "BI")]
    )
    arguments, total = Values(), total + score
    # Of several spans for one value, the likeliest is written last.
    for span in sorted(spans, key=lambda span: 0 if "[] " in span["kind"] else span["score"]):
        kind, name = span["kind"].split(" ", 1)
        value: Any = text[places[span["first"]][0] : places[span["last"]][1]]
        if not kind.startswith("string"):
            if not re.fullmatch(SETTINGS["number"], value):
                continue
            value = (float if kind.startswith("float") or "." in value else int)(value.replace(",", ""))
        arguments[name] = [*arguments.get(name, []), value] if kind.endswith("[]") else value
    for name in tool["choices"]:
        choice, score = choose("argument", name)
        arguments, total = arguments | ({name: choice["value"]} if "value" in choice else {}), total + score
    return {
        "name": tool["name"],
        "arguments": tool["defaults"] | arguments,
        "probability": float(np.exp(total)),
    }


if __name__ == "__main__":
    lines = (line.decode("utf-8-sig") for line in sys.stdin.buffer)
    for line in filter(str.strip, sys.argv[1:] or lines):
        print(json.dumps({"text": line.strip()} | predict(line)))
