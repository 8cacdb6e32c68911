"""SmolLM2-135M-Instruct in 10 MB, answering BANKING77's queries with their category, in llama.cpp and its server."""

import csv
import json
import shutil
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import llama_cpp
import torch

import parelm

from targets import arguments, at_least, at_most, finish, rows_of, timed

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEGABYTES, MINUTES, THREADS = 10, 25, torch.get_num_threads()
SAMPLING = {"temperature": 0, "max_tokens": 32}
SERVER_SHARE = 5  # The server answers every fifth query.


def examples(path: Path) -> list[tuple[list[dict], str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return [([{"role": "user", "content": row["text"]}], row["category"]) for row in csv.DictReader(file)]


def outcome(reply: dict) -> list[str]:
    (choice,) = reply["choices"]
    return [choice["message"]["content"], choice["finish_reason"]]


def specialized(data: Path, out: Path) -> list[bool]:
    out.mkdir(parents=True, exist_ok=True)
    with (out / "train.jsonl").open("w", encoding="utf-8") as file:
        for question, category in examples(data / "train.csv"):
            print(
                json.dumps({"messages": [*question, {"role": "assistant", "content": category}]}), file=file
            )
    with timed():
        run = parelm.shrink(
            SMOLLM,
            data=out / "train.jsonl",
            size=f"{MEGABYTES}MB",
            specialize=True,
            minutes=MINUTES,
            out=out / "run",
        )
    rows_of(run)
    path, test = run.folder / "model.gguf", examples(data / "test.csv")
    model = llama_cpp.Llama(str(path), n_ctx=512, n_threads=THREADS, n_threads_batch=THREADS, verbose=False)
    answers = [outcome(model.create_chat_completion(question, **SAMPLING)) for question, _ in test]
    (out / "answers.json").write_text(json.dumps(answers))
    right = sum(answer == [category, "stop"] for answer, (_, category) in zip(answers, test, strict=True))
    return [
        at_most("MB", path.stat().st_size / 1e6, MEGABYTES),
        at_least(f"share of {len(test):,} test answers that are exact and stop", right / len(test), 0.85),
    ]


@contextmanager
def serving(path: Path) -> Iterator[str]:
    if (program := shutil.which("llama-server")) is None:
        raise SystemExit("Put llama-server on the PATH. conda-forge's llama.cpp has it.")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--host", "127.0.0.1", "--port", str(port), "-t", str(THREADS), "-c", "512", "-np", "1"]
    with subprocess.Popen([program, "-m", path, *options], stderr=subprocess.DEVNULL) as server:
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def ask(address: str, question: list[dict]) -> list[str]:
    body = json.dumps({"messages": question, **SAMPLING}).encode()
    request = urllib.request.Request(
        f"{address}/v1/chat/completions", body, {"Content-Type": "application/json"}
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(100):
        try:
            with opener.open(request) as reply:
                return outcome(json.load(reply))
        except OSError:  # It is still loading.
            time.sleep(0.2)
    raise SystemExit("llama-server did not answer.")


def served(data: Path, out: Path) -> list[bool]:
    """After `specialized`, whose answers it compares with."""
    test, earlier = (
        examples(data / "test.csv")[::SERVER_SHARE],
        json.loads((out / "answers.json").read_text()),
    )
    with serving(out / "run/model.gguf") as address:
        answers = [ask(address, question) for question, _ in test]
    differing = [pair for pair in zip(earlier[::SERVER_SHARE], answers, strict=True) if pair[0] != pair[1]]
    for library, server in differing:
        print(f"llama-cpp-python: {library}; llama-server: {server}")
    return [
        at_least(f"share of {len(test)} answers that llama-server repeats", 1 - len(differing) / len(test), 1)
    ]


def main() -> None:
    cases = {"specialized": specialized, "served": served}
    args = arguments(__doc__, "chat_specialist", list(cases))
    finish(*[verdict for name in args.cases for verdict in cases[name](args.data / "banking77", args.out)])


if __name__ == "__main__":
    main()
