"""The benchmarks' models and data, read without parelm's own readers."""

import csv
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
SMOLLM_CHAT, MEDIUM_CHAT, LARGE_CHAT = (
    f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")
)
_SENTENCES_OF_EACH, _HELD_OUT_ONE_IN = 3000, 12


def downloaded(model: str) -> Path:
    """So that no timing includes a download."""
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.jinja", "model*.safetensors"]))


def lines_of(path: Path) -> list[str]:
    return path.read_text("utf-8").strip().split("\n")


def table_rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def requests_and_calls(path: Path) -> list[tuple[str, dict[str, Any]]]:
    chats = (json.loads(line)["messages"] for line in lines_of(path))
    return [(asked["content"], said["tool_calls"][0]["function"]) for asked, said in chats]


def tagged_sentences(path: Path) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    """Each of Universal NER's as its text, and its words with their tags."""
    for block in path.read_text("utf-8").strip().split("\n\n"):
        rows = [line.split("\t") for line in block.splitlines() if not line.startswith("#")]
        yield re.search(r"^# text = (.*)", block, re.MULTILINE)[1], [(row[1], row[2]) for row in rows]


def english_sentences(data: Path) -> tuple[list[str], list[str]]:
    """Equally many from four kinds of text, parted by a hash into those to shrink on and those to score."""
    ewt = [data / f"uner-english-ewt/{split}.iob2" for split in ("dev", "test")]
    wikitext = lines_of(data / "wikitext-2-raw/valid.txt")
    sources = [
        [text for path in ewt for text, _ in tagged_sentences(path)],
        [part for line in wikitext for part in re.split(r"(?<= \.) ", line)],
        [line.partition("\t")[0] for line in lines_of(data / "tatoeba-en-de/train.tsv")],
        [line.partition(": ")[2] for line in lines_of(data / "sgd/text/train.txt")],
    ]
    train, held_out = [], []
    for source in sources:
        texts = {text.strip() for text in source if 4 <= len(text.split()) <= 50 and "=" not in text}
        chosen = sorted(texts, key=lambda text: zlib.crc32(text.encode()))[:_SENTENCES_OF_EACH]
        for number, text in enumerate(chosen):
            (train if number % _HELD_OUT_ONE_IN else held_out).append(text)
    seen = set(train)
    return train, [text for text in held_out if text not in seen]


def xquad(data: Path) -> tuple[list[str], list[tuple[str, int]]]:
    """The passages, and each question with its passage's number."""
    articles = json.loads((data / "xquad/xquad.en.json").read_text("utf-8"))["data"]
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    questions = [
        (asked["question"], at) for at, paragraph in enumerate(paragraphs) for asked in paragraph["qas"]
    ]
    return [" ".join(paragraph["context"].split()) for paragraph in paragraphs], questions


def instruction_chats(data: Path) -> list[list[dict[str, str]]]:
    chats = []
    for path in sorted((data / "self-instruct").glob("*.jsonl")):
        for task in map(json.loads, lines_of(path)):
            (instance,) = task["instances"]
            question = "\n\n".join(filter(None, (task["instruction"], instance["input"])))
            answer = instance["output"]
            chats.append([{"role": "user", "content": question}, {"role": "assistant", "content": answer}])
    return chats
