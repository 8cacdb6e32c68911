"""Tiny labelled data of each layout, and tiny task models."""

import json
import random
import re

import torch

from parelm.data.collate import Collator
from parelm.data.labeled.matching import label_names
from parelm.data.labeled.scheme import InputsConfig, with_scheme
from parelm.data.readers.options import ReadOptions
from parelm.data.sources.splits import Split
from parelm.data.stores.writing import items_in, write_split
from parelm.models.io.folder import Bundle
from parelm.models.task_model import with_head
from parelm.recipes.schema import StageConfig

from support import tiny

PARSER = {"kind": "parser", "arc_width": 32, "label_width": 32}
HEADS = {
    "classes": {"kind": "classifier"},
    "tags": {"kind": "tagger"},
    "roles": {"kind": "role_tagger", "pair_width": 32},
    "trees": PARSER,
    "dialogues": {"kind": "dialogue"},
}
# Those whose targets are numbers.
VALUE_HEADS = {
    "label_sets": {"kind": "multi_label"},
    "numbers": {"kind": "regressor"},
    "embeddings": {"kind": "embedder"},
    "rankings": {"kind": "reranker"},
}
LAYOUTS = {head["kind"]: layout for layout, head in (HEADS | VALUE_HEADS).items()}
SUFFIXES = {"classes": ".csv", "tags": ".conll", "roles": ".bio", "trees": ".conllu", "dialogues": ".jsonl"}
SUFFIXES |= dict.fromkeys(VALUE_HEADS, ".jsonl")
BOTTLENECK = {"width": 32, "samples": 2, "positions": 4, "beta": 0.01, "gamma": 0.01}
_SUBJECTS = ["The cat", "A miller", "Zoë", "The old river"]
_VERBS = ["sees", "carries", "forgets"]
_THINGS = ["the bridge", "12 apples", "bread", "a small café"]


def clauses(count, seed=0):
    pick = random.Random(seed).choice
    return [(pick(_SUBJECTS).split(), pick(_VERBS), pick(_THINGS).split()) for _ in range(count)]


def _span(kind, words):
    return [f"{'I' if at else 'B'}-{kind}" for at in range(len(words))]


def _sentence(layout, subject, verb, thing, number):
    words, at = [*subject, verb, *thing, "."], len(subject) + 1
    if layout != "trees":
        kinds = ("ARG0", "B-V", "ARG1") if layout == "roles" else ("who", "O", "what")
        tags = [*_span(kinds[0], subject), kinds[1], *_span(kinds[2], thing), "O"]
        return "".join(f"{word}\t{tag}\n" for word, tag in zip(words, tags, strict=True)) + "\n"
    arcs = [("DET", len(subject), "det")] * (len(subject) - 1) + [("NOUN", at, "nsubj"), ("VERB", 0, "root")]
    arcs += [("DET", at + len(thing), "det")] * (len(thing) - 1) + [
        ("NOUN", at, "obj"),
        ("PUNCT", at, "punct"),
    ]
    rows = (
        f"{index}\t{word}\t_\t{tag}\t_\t_\t{head}\t{relation}\t_\t_\n"
        for index, (word, (tag, head, relation)) in enumerate(zip(words, arcs, strict=True), start=1)
    )
    return f"# sent_id = {number}\n# text = {' '.join(words)}\n{''.join(rows)}\n"


def _row(layout, subject, verb, thing):
    sentence = " ".join([*subject, verb, *thing])
    if layout == "label_sets":
        return {
            "text": sentence,
            "labels": [verb] * (verb != "sees") + ["food"] * (thing[-1] in ("apples", "bread")),
        }
    if layout == "numbers":
        return {"text": sentence, "score": _VERBS.index(verb) - 0.5}
    return {"query": f"{thing[-1]} {verb} {subject[-1]}?", "passage": sentence}


def text(layout, count=60, seed=0, domain="town"):
    found = clauses(count, seed)
    if layout == "classes":
        return "text,label\n" + "".join(f"{' '.join([*a, verb, *b])},{verb}\n" for a, verb, b in found)
    if layout in VALUE_HEADS:
        return "".join(json.dumps(_row(layout, *clause)) + "\n" for clause in found)
    if layout == "dialogues":
        turns = (
            [
                "Hello",
                f"Who {verb} {' '.join(b)}?",
                f"{' '.join(a)} {verb} it.",
                f"Thanks from the {domain}, {a[-1]}",
            ]
            for a, verb, b in found
        )
        rows = (
            {"id": f"{domain}-{number}", "domain": domain, "turns": said} for number, said in enumerate(turns)
        )
        return "".join(json.dumps(row) + "\n" for row in rows)
    return "".join(_sentence(layout, *clause, number) for number, clause in enumerate(found, start=1))


def write(layout, folder, count=60, seed=0, name="town"):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}{SUFFIXES[layout]}"
    path.write_text(text(layout, count, seed, name), "utf-8")
    return path


def write_tasks(layout, folder, count=30, names=("mill", "river", "town")):
    for seed, name in enumerate(names):
        write(layout, folder, count, seed, name)
    return folder


def body(layout):
    return tiny.MODEL if layout == "dialogues" else tiny.OWN["encoder"]


def recipe(layout, *later_stages, **first_stage):
    found = tiny.recipe(
        *later_stages, **{"model": body(layout), "head": (HEADS | VALUE_HEADS)[layout]} | first_stage
    )
    found["data"] = {"tokenizer": {"kind": "auto", "vocab_size": 320}, "context": 64}
    return found


def untrained(layout, folder, family=None, head=None, inputs=None, **settings):
    """A scrambled model, and a batch of rows of unequal length."""
    split = Split((write(layout, folder, 12),), ReadOptions(layout=layout))
    labels = ["value"] if layout == "numbers" else label_names(list(items_in(split)), layout)
    tokenizer = with_scheme(tiny.tokenizer(), layout, InputsConfig(**inputs or {}), labels)
    network = tiny.model(
        family or ("own" if layout == "dialogues" else "encoder"), tokenizer.vocab_size, **settings
    )
    config = StageConfig(name="any", steps=0, head=(HEADS | VALUE_HEADS)[layout] | (head or {})).head
    torch.manual_seed(0)
    model = tiny.scramble(with_head(network, config, tokenizer))
    store = write_split(folder / "store", split, tokenizer, 100)
    return Bundle(model, tokenizer, 100), Collator(layout, store, tokenizer).for_scoring(range(6), 100)


def with_right_answers(layout, content):
    """What `predict` prints for a labeled file, if the model makes no mistake."""
    if layout == "classes":
        return re.sub(r",(\w+)\n", r",\1,\1\n", content).replace("label,label", "label,predicted_label")
    return re.sub(r"(\t.+)\n", r"\1\1\n", content) if layout == "tags" else content
