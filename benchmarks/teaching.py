"""SNIPS by `distill`: a generative specialist, its calls in two servers, and a classifier that a teacher labels for.

`llama-server` and `ollama` must be on the PATH. `served` uses the run of `calls`.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import torch
from distilling import ALLOWANCE

import parelm

from targets import arguments, at_least, at_most, finish

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import servers

TEACHER, UNLABELED, SERVED = "HuggingFaceTB/SmolLM2-1.7B-Instruct", 700, 100
TASK = "Say which tool of a voice assistant a request needs."


def examples(path):
    """Each request with its call."""
    chats = (json.loads(line)["messages"] for line in path.read_text("utf-8").splitlines())
    return [(asked["content"], said["tool_calls"][0]["function"]) for asked, said in chats]


def distill(*flags):
    """The whole command's minutes."""
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "parelm", "distill", *map(str, flags)], check=True)
    return (time.perf_counter() - began) / 60


def our_calls(gguf, texts):
    found = (one.examples[0].get("tool_calls", []) for one in parelm.predict(gguf, texts, max_tokens=128))
    return [[call["function"] for call in calls] for calls in found]


def calls(data, out):
    deadline = 10 * ALLOWANCE
    flags = "--format", "gguf", "--size", "30MB", "--minutes", deadline
    minutes = distill("--data", data, *flags, "--out", out / "calls")
    gguf, test = out / "calls/model.gguf", examples(data / "test.jsonl")
    pairs = list(zip(our_calls(gguf, [text for text, _ in test]), (call for _, call in test), strict=True))
    seen = {
        value.lower() for _, call in examples(data / "train.jsonl") for value in call["arguments"].values()
    }
    copied = [
        bool(found) and found[0]["arguments"].get(key) == value
        for found, call in pairs
        for key, value in call["arguments"].items()
        if value.lower() not in seen
    ]
    return [
        at_most("MB", gguf.stat().st_size / 1e6, 30),
        at_most("minutes", minutes, deadline),
        at_least("exact calls", sum(found == [call] for found, call in pairs) / len(test), 0.75),
        at_least(
            f"right of the {len(copied)} values that training never showed", sum(copied) / len(copied), 0.75
        ),
    ]


def served(data, out):
    gguf, tools = out / "calls/model.gguf", json.loads((data / "tools.json").read_text("utf-8"))
    texts = [text for text, _ in examples(data / "test.jsonl")[:SERVED]]
    ours, verdicts = our_calls(gguf, texts), []
    with servers.llama_server(gguf) as url, servers.ollama(out / "ollama") as ollama:
        ollama.create("calls", out / "calls/dist/Modelfile")
        for name, root in {"llama-server": url, "Ollama": f"{ollama.url}/v1"}.items():
            same = 0
            for text, own in zip(texts, ours, strict=True):
                if (theirs := servers.calls(root, "calls", text, tools)) != own:
                    print(f"{text}\n  parelm: {own}\n  {name}: {theirs}")
                same += bool(own) and theirs == own
            verdicts.append(at_least(f"calls of {SERVED} that {name} gives too", same, 98))
    return verdicts


def taught(data, out):
    train, test, gguf = examples(data / "train.jsonl"), examples(data / "test.jsonl"), out / "teacher.gguf"
    (inputs := out / "inputs.txt").write_text("".join(f"{text}\n" for text, _ in train[:UNLABELED]), "utf-8")
    labels = [tool["function"]["name"] for tool in json.loads((data / "tools.json").read_text("utf-8"))]
    if not gguf.exists():
        parelm.export(TEACHER, gguf, weights="q8_0")
    with servers.llama_server(gguf, "-t", torch.get_num_threads(), "-c", 4096) as url:
        job = "--teacher", url, "--task", TASK, "--labels", ",".join(labels), "--unlabeled", inputs
        minutes = distill(*job, "--test", data / "test.jsonl", "--size", "2MB", "--out", out / "taught")
    found = parelm.predict(out / "taught/model.onnx", [text for text, _ in test])
    right = [one.examples[0]["label"] == call["name"] for one, (_, call) in zip(found, test, strict=True)]
    teacher = json.loads((out / "taught/report.json").read_text("utf-8"))["teacher"]["test"]["score"]
    print(f"It took {minutes:.1f} minutes. The teacher's accuracy is {teacher:.3f}.")
    return [at_least("the student's accuracy", sum(right) / len(right), max(0.8, round(teacher, 4)))]


def main():
    cases = {"calls": calls, "served": served, "taught": taught}
    args = arguments(__doc__, "teaching", list(cases))
    (out := args.out.absolute()).mkdir(parents=True, exist_ok=True)
    finish(*[verdict for name in args.cases for verdict in cases[name](args.data / "snips", out)])


if __name__ == "__main__":
    main()
