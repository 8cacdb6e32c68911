"""`lora` beside TRL's SFTTrainer with peft, and on a 1.7B model in 6 GB. Each run is a process of its own."""

import functools
import json
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from transformers import AutoTokenizer

import parelm
from parelm.data.readers.options import ReadOptions
from parelm.data.sources.splits import Split
from parelm.data.stores.writing import write_split
from parelm.runtimes.pytorch import TorchRuntime
from parelm.tasks.scorer import Scorer

from targets import arguments, at_least, at_most, finish

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CONTEXT, RANK, BATCH, LR = 512, 16, 8, 5e-4
TRAINED, HELD_OUT = 64, 24  # One epoch, so that both see the same conversations.


def conversations(data: Path) -> list[tuple[int, list[dict]]]:
    """Those that fit the context, with their lengths, in a fixed random order."""
    tokenizer, found = AutoTokenizer.from_pretrained(SMALL), []
    for path in sorted((data / "self-instruct").glob("*.jsonl")):
        for task in map(json.loads, path.read_text("utf-8").splitlines()):
            (instance,) = task["instances"]
            question = "\n\n".join(filter(None, (task["instruction"], instance["input"])))
            chat = [
                {"role": "user", "content": question},
                {"role": "assistant", "content": instance["output"]},
            ]
            if (length := len(tokenizer.apply_chat_template(chat)["input_ids"])) <= CONTEXT:
                found.append((length, chat))
    random.Random(0).shuffle(found)
    return found


def written(path: Path, chats: list[tuple[int, list[dict]]]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for _, chat in chats), "utf-8")
    return path


def measured(command: list, interrupt_at: Path | None = None) -> tuple[str, float]:
    """Its output, and its peak resident memory in GB, with mapped files. It is interrupted once a path exists."""
    peak, status = 0, 0 if interrupt_at is None else 130
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen([sys.executable, *map(str, command)], stdout=output)
        while process.poll() is None:
            # Unlike getrusage's, this peak does not start from the parent's memory.
            if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = int(found[1])
            if interrupt_at is not None and interrupt_at.exists():
                process.send_signal(signal.SIGINT)
                interrupt_at = None
            time.sleep(0.2)
        if process.returncode != status:
            raise SystemExit(f"{command} ended with status {process.returncode}")
        output.seek(0)
        return output.read(), peak * 1024 / 1e9


def lora(model: str, train: Path, valid: Path, out: Path, *overrides: str) -> list:
    places = ["--model", model, "--data", train, "--valid", valid, "--out", out, "--json"]
    settings = [f"data.context={CONTEXT}", "precision=fp32", "validation.every=100%"]
    brief = ["validation.max_tokens=64", "report.max_tokens=64"]
    return ["-m", "parelm", "train", "lora", *places, *settings, *brief, *overrides]


def answer_loss(model: str | Path, valid: Path) -> float:
    """One scorer for both adapters. It generates nothing."""
    bundle, split = parelm.load(model), Split((valid,), ReadOptions(layout="chats"))
    with tempfile.TemporaryDirectory() as scratch:
        store = write_split(Path(scratch) / "valid", split, bundle.tokenizer, CONTEXT)
        return Scorer(store, bundle.tokenizer, CONTEXT)(TorchRuntime(bundle)).loss


def beside_trl(data: Path, out: Path, checkpointing: bool) -> list[bool]:
    """Both with activation checkpointing, which is TRL's default, or both without, which here is parelm's."""
    chats, steps = conversations(data), TRAINED // BATCH
    train, valid = (
        written(out / "train.jsonl", chats[:TRAINED]),
        written(out / "valid.jsonl", chats[-HELD_OUT:]),
    )
    overrides = [f"steps={steps}", f"batch_size={BATCH}", f"optimizer.lr={LR}", f"methods.lora.rank={RANK}"]
    ours, adapter = out / f"ours-{checkpointing}", out / f"trl-{checkpointing}"
    overrides.append(f"activation_checkpointing={checkpointing}")
    output, memory = measured(lora(SMALL, train, valid, ours, *overrides))
    seconds, loss = json.loads(output)["stages"][0]["training"]["seconds"], answer_loss(ours, valid)
    settings = {"model": SMALL, "train": str(train), "out": str(adapter), "steps": steps, "batch_size": BATCH}
    settings |= {"lr": LR, "rank": RANK, "context": CONTEXT, "checkpointing": checkpointing}
    output, their_memory = measured([Path(__file__).parent / "peers/trl_lora.py", json.dumps(settings)])
    their_seconds, their_loss = json.loads(output.splitlines()[-1])["seconds"], answer_loss(adapter, valid)
    if checkpointing:
        print(f"Untrained: loss {answer_loss(SMALL, valid):.4f}")
    print(f"parelm: loss {loss:.4f}, {TRAINED / seconds:.2f} examples/s, {memory:.2f} GB")
    print(f"TRL: loss {their_loss:.4f}, {TRAINED / their_seconds:.2f} examples/s, {their_memory:.2f} GB")
    return [
        at_most("difference in validation loss", abs(loss / their_loss - 1), 0.02),
        at_least("times the examples a second", their_seconds / seconds, 1.5),
        at_most("share of the peak memory", memory / their_memory, 0.6),
    ]


def large(data: Path, out: Path) -> list[bool]:
    """On the longest conversations, which fill the context. A larger batch only takes more such passes."""
    chats = sorted(conversations(data), key=lambda chat: chat[0])
    train, valid = written(out / "long.jsonl", chats[-3:]), written(out / "short.jsonl", chats[:1])
    command = lora(LARGE, train, valid, out / "large", "steps=3", "batch_size=1", "checkpoint.every=1")
    _, first = measured(command, interrupt_at=out / "large/checkpoints/stage-001-step-000000001")
    output, second = measured(command)
    training = json.loads(output)["stages"][0]["training"]
    print(f"{training['tokens']} tokens in {training['steps']} steps and {training['seconds']:.0f} seconds")
    return [
        at_most("GB until it is interrupted", first, 6),
        at_most("GB from the resume to the report", second, 6),
    ]


def main() -> None:
    cases = {
        "trl": functools.partial(beside_trl, checkpointing=True),
        "trl-plain": functools.partial(beside_trl, checkpointing=False),
        "large": large,
    }
    args = arguments(__doc__, "lora", list(cases))
    finish(*[verdict for name in args.cases for verdict in cases[name](args.data, args.out)])


if __name__ == "__main__":
    main()
