"""Every command and its Python function, on a small and a large input that no setting was tuned on, beside a peer."""

import functools
import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from parelm.core.files import checksum, remove

from harness import PEERS, Bench, Case, finished, python
from inputs import LARGE_CHAT, MEDIUM_CHAT, SMOLLM_CHAT, downloaded, lines_of, xquad
from quantizing import converter

GPT2 = "openai-community/gpt2"
PROMPT, QUESTION = "The history of the river begins", "Tell me the story of a river, at length."
GREEDY = {"max_tokens": 64, "temperature": 0}
FUNCTIONS = {"eval": "evaluate", "inspect": None, "bench": None, "recipes": None, "demo": None}
# The first use of a name imports the package, which `start_up` times by itself.
CALLING = """
import collections.abc, json, sys, time, parelm
name, arguments, options = json.loads(sys.argv[1])
function = getattr(parelm, name)
began = time.perf_counter()
if isinstance(result := function(*arguments, **options), collections.abc.Iterator):
    list(result)
print(time.perf_counter() - began)
"""


class Job(NamedTuple):
    command: str
    title: str
    arguments: tuple[object, ...]
    options: dict[str, Any]
    peer: str = ""
    peers_command: tuple[object, ...] = ()

    def flags(self) -> Iterator[object]:
        for key, value in self.options.items():
            yield from [f"--{key.replace('_', '-')}"] + ([] if value is True else [value])


def time_job(bench: Bench, job: Job) -> None:
    function = FUNCTIONS.get(job.command, job.command)

    def afresh(*command: object):
        if "out" in job.options:
            remove(job.options["out"])
        return finished(*command)

    def measure() -> dict[str, float]:
        for folder in (argument for argument in job.arguments if isinstance(argument, Path)):
            for weights in folder.glob("*.safetensors"):
                checksum(weights)  # Else whichever goes first would wait for the disk.
        whole = afresh(sys.executable, "-m", "parelm", job.command, *job.arguments, *job.flags())
        cells = {"seconds": whole.seconds, "gigabytes": whole.gigabytes}
        if function is not None:
            call = json.dumps([function, job.arguments, job.options], default=str)
            cells["python"] = float(afresh(sys.executable, "-c", CALLING, call).output.split()[-1])
        return cells | ({"peers_seconds": finished(*job.peers_command).seconds} if job.peer else {})

    cells = bench.once(f"{job.command}: {job.title}", measure)
    bench.row("commands", command=job.command, input=job.title, peer=job.peer, **cells)


def script(name: str, *arguments: object) -> tuple[object, ...]:
    return sys.executable, PEERS / "one_job.py", name, *arguments


def model_jobs(bench: Bench) -> Iterator[Job]:
    """Those on one model. The files that `export` writes are what the later ones read."""
    text, questions = bench.data / "novel/excerpt.txt", [text for text, _ in xquad(bench.data)[1]]
    for size, name, prompts in (("135M", SMOLLM_CHAT, 4), ("360M", MEDIUM_CHAT, 32)):
        model, file = downloaded(name), bench.out / f"{size}.gguf"
        converting = *converter(), model, "--outtype", "q8_0", "--outfile", bench.out / "peer.gguf"
        options = {"weights": "q8_0", "out": file}
        yield Job("export", f"{size} to GGUF, Q8_0", (model,), options, "llama.cpp's converter", converting)
        library, title = "llama-cpp-python", f"{size} in GGUF, 64 tokens"
        options, peer = {"prompt": PROMPT} | GREEDY, script("generate_gguf", file, PROMPT)
        yield Job("generate", title, (file,), options, library, peer)
        yield Job(
            "chat",
            title,
            (file,),
            {"prompt": QUESTION} | GREEDY,
            library,
            script("chat_gguf", file, QUESTION),
        )
        asked = bench.written(f"questions-{prompts}.txt", questions[:prompts])
        options, peer = {"data": asked, "max_tokens": 16}, script("answer_gguf", file, asked)
        yield Job("predict", f"{size} in GGUF, {prompts} prompts", (file,), options, library, peer)
        yield Job("bench", f"{size} in GGUF", (file,), {})
        tokens = 1024 if size == "135M" else 2048
        options = {"data": text, "max_tokens": tokens, "context": 512}
        peer = script("score", model, text, tokens)
        yield Job("eval", f"{size}, {tokens:,} tokens", (model,), options, "transformers", peer)
        options = {"data": text, "max_tokens": tokens}
        yield Job("compare", f"{size} with its GGUF, {tokens:,} tokens", (model, file), options)
        options, peer = {"prompt": PROMPT} | GREEDY, script("generate", model, PROMPT)
        yield Job("generate", f"{size} in PyTorch, 64 tokens", (model,), options, "transformers", peer)
    for size, model in (("135M", downloaded(SMOLLM_CHAT)), ("1.7B", downloaded(LARGE_CHAT))):
        yield Job("inspect", size, (model,), {}, "safetensors", script("list_tensors", model))


def domain_examples(data: Path) -> list[dict[str, str]]:
    """The first turn of each dialogue, labeled with its domain."""
    paths = sorted((data / "sgd/domains").glob("*.jsonl"))
    dialogues = [json.loads(line) for path in paths for line in lines_of(path)]
    rows = [
        {"text": dialogue["turns"][0]["utterance"], "label": dialogue["domain"]} for dialogue in dialogues
    ]
    random.Random(0).shuffle(rows)
    return rows


def making_jobs(bench: Bench) -> Iterator[Job]:
    """Those that train, and those that feed or use their results."""
    out, gpt2, rows = bench.out, downloaded(GPT2), domain_examples(bench.data)
    yield Job("recipes", "", (), {})
    for count in (200, 1000):
        examples = bench.written(f"{count}.jsonl", list(map(json.dumps, rows[:count])))
        options = {"data": examples, "size": "2MB", "out": out / "router"}
        yield Job("distill", f"{count:,} labeled texts", (), options)
    pairs = lines_of(bench.data / "tatoeba-en-de/train.tsv")
    sentences = [line.partition("\t")[0] for line in pairs]
    for count in (100, 30_000):
        texts = bench.written(f"texts-{count}.txt", sentences[:count])
        title, peer = f"2 MB classifier, {count:,} texts", script("classify", out / "router/dist", texts)
        yield Job("predict", title, (out / "router/model.onnx",), {"data": texts}, "ONNX Runtime", peer)
    for title, lines in (("0.2 MB", pairs[::10]), ("22 MB", pairs * 10)):
        corpus = bench.written(f"corpus-{len(lines)}.txt", [line.replace("\t", " ") for line in lines])
        options, peer = (
            {"data": corpus, "model": gpt2, "out": out / "shards"},
            script("tokenize", gpt2, corpus),
        )
        yield Job("prepare", f"{title} of text", (), options, "tokenizers", peer)
        yield Job(
            "train",
            f"`lm`, 20 steps, {title} of text",
            ("lm",),
            {"data": corpus, "steps": 20, "out": out / "lm"},
        )
    text = bench.data / "novel/excerpt.txt"
    for title, model in (("2.6M", out / "lm"), ("GPT-2, 124M", gpt2)):
        yield Job(
            "shrink", f"{title}, `--quick`", (model,), {"data": text, "quick": True, "out": out / "small"}
        )
    yield Job("adapt", "2.6M, 40 kB of text", (out / "lm",), {"data": text, "out": out / "adapted"})
    options = {"data": out / "200.jsonl", "out": out / "adapted"}
    yield Job("adapt", "2 MB classifier, 200 texts", (out / "router",), options)
    yield Job("demo", "", (), {"out": out / "demo"})


def timed(jobs, bench: Bench) -> None:
    for job in jobs(bench):
        time_job(bench, job)


def start_up(bench: Bench) -> None:
    lines = {"import": "import parelm; parelm.shrink", "torch": "import torch"}
    seconds = {name: min(python("-c", line).seconds for _ in range(3)) for name, line in lines.items()}
    helping = min(python("-m", "parelm", "--help").seconds for _ in range(3))
    bench.row("commands", command="--help", input="", seconds=helping)
    cells = {"python": seconds["import"], "peer": "`import torch`", "peers_seconds": seconds["torch"]}
    bench.row("commands", command="import parelm", input="With the first use of a function", **cells)
    bench.at_most("`parelm --help`, over importing torch", helping / seconds["torch"], 1 / 3)


CASES = {
    "start-up": Case(start_up, 0.3, is_headline=True),
    "commands-using": Case(functools.partial(timed, model_jobs), 8, is_headline=True),
    "commands-making": Case(functools.partial(timed, making_jobs), 12, is_headline=True),
}
