"""`train` as a whole command, beside the trainers that a user would try first, and on two processes."""

import functools
import itertools
import json
import random
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoTokenizer

import parelm
from parelm.data.readers.options import ReadOptions
from parelm.data.sources.splits import Split
from parelm.data.stores.writing import write_split
from parelm.recipes.loading import load_recipe
from parelm.runtimes.pytorch import TorchRuntime
from parelm.tasks.scorer import Scorer

from harness import PEERS, Bench, Case, Finished, median_ratio
from inputs import LARGE_CHAT, SMOLLM_CHAT, downloaded, instruction_chats
from paired import Scores

LEARNING_RATES = 1e-3, 2e-3, 4e-3
CONTEXT, RANK, BATCH, LR = 512, 16, 8, 5e-4
TRAINED, HELD_OUT = 64, 24  # One epoch, so that both trainers see the same conversations.


def add_row(bench: Bench, job: str, trainer: str, run: Finished, loss: float) -> None:
    bench.row("training", job=job, trainer=trainer, loss=loss, seconds=run.seconds, gigabytes=run.gigabytes)


def nanogpt(bench: Bench) -> None:
    text, job = bench.data / "tinyshakespeare/input.txt", "Tiny Shakespeare, 0.8M parameters"
    peer = bench.run("peer", sys.executable, PEERS / "plain_gpt2.py", text, 0)
    run = bench.parelm("ours", "train", "shakespeare-char-full", "--steps", 200, "--data", text)
    (stage,) = bench.report("ours")["stages"]
    assert stage["parameters"] <= 810_000
    assert stage["valid"]["context"] == 64
    assert stage["valid"]["tokens"] >= len(text.read_text("utf-8")) // 10
    add_row(bench, job, "`train shakespeare-char-full --steps 200`", run, stage["valid"]["loss"])
    add_row(bench, job, "GPT-2 at nanoGPT's CPU setting", peer, float(peer.output))
    bench.at_most("loss", stage["valid"]["loss"], 1.88)
    bench.at_least("times sooner", peer.seconds / run.seconds, 2)


def trainer(minutes: float, tuning_steps: int, bench: Bench) -> None:
    """The peer gets tokenized text and the best of three learning rates. parelm trains for a third of its time."""
    train, valid = (bench.data / f"wikitext-2/{name}.txt" for name in ("train", "valid"))
    data, job = ("--data", train, "--valid", valid), "WikiText-2, 2.6M parameters"
    bench.parelm("shards", "prepare", *data)
    shape = load_recipe("lm").stages[0].model.build(4096).huggingface_layout().config
    shape = {key: value for key, value in shape.items() if key not in ("model_type", "rope_theta")}
    command = (
        sys.executable,
        PEERS / "trainer_llama.py",
        bench.out / "shards",
        json.dumps(shape | {"use_cache": False}),
    )

    def peer(lr: float, steps: int) -> tuple[Finished, dict[str, float]]:
        run = bench.run(f"peer at {lr} for {steps}", *command, lr, steps)
        return run, json.loads(run.output.splitlines()[-1])

    trials = {lr: peer(lr, tuning_steps)[1] for lr in LEARNING_RATES}
    steps = round(60 * minutes / min(trial["step_seconds"] for trial in trials.values()))
    theirs, goal = peer(min(trials, key=lambda lr: trials[lr]["loss"]), steps)
    run = bench.parelm("ours", "train", "lm", f"minutes={minutes / 3}", "report.max_tokens=all", *data)
    loss = bench.report("ours")["stages"][0]["valid"]["loss"]
    add_row(bench, job, "`train lm`", run, loss)
    add_row(bench, job, "transformers' Trainer", theirs, goal["loss"])
    bench.at_most("loss, against the Trainer's", loss, goal["loss"])
    bench.at_least("times sooner", theirs.seconds / run.seconds, 3)


def fitting_chats(bench: Bench) -> list[str]:
    """Self-Instruct's that fit the context, as JSON lines, from the shortest to the longest."""
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM_CHAT)
    chats = [
        (len(tokenizer.apply_chat_template(chat)["input_ids"]), chat)
        for chat in instruction_chats(bench.data)
    ]
    chats.sort(key=lambda chat: chat[0])
    return [json.dumps({"messages": chat}) for length, chat in chats if length <= CONTEXT]


def tuned(bench: Bench, model: str, train: Path, valid: Path, *overrides: str) -> Finished:
    settings = f"data.context={CONTEXT}", "precision=fp32", "validation.every=100%"
    brief, places = ("validation.max_tokens=64", "report.max_tokens=64"), ("--data", train, "--valid", valid)
    return bench.parelm(
        "ours", "train", "lora", "--model", downloaded(model), *places, *settings, *brief, *overrides
    )


def answer_loss(model: Path, valid: Path) -> float:
    """One scorer for both adapters. It generates nothing."""
    bundle, split = parelm.load(model), Split((valid,), ReadOptions(layout="chats"))
    with tempfile.TemporaryDirectory() as scratch:
        store = write_split(Path(scratch) / "valid", split, bundle.tokenizer, CONTEXT)
        return Scorer(store, bundle.tokenizer, CONTEXT)(TorchRuntime(bundle)).loss


def trl(checkpointing: bool, bench: Bench) -> None:
    """Both with activation checkpointing, which is TRL's default, or both without, which here is parelm's."""
    random.Random(0).shuffle(chats := fitting_chats(bench))
    train, valid = (
        bench.written("train.jsonl", chats[:TRAINED]),
        bench.written("valid.jsonl", chats[-HELD_OUT:]),
    )
    steps, job = TRAINED // BATCH, "LoRA on SmolLM2-135M-Instruct"
    overrides = f"steps={steps}", f"batch_size={BATCH}", f"optimizer.lr={LR}", f"methods.lora.rank={RANK}"
    ours = tuned(bench, SMOLLM_CHAT, train, valid, *overrides, f"activation_checkpointing={checkpointing}")
    settings = {"model": SMOLLM_CHAT, "train": str(train), "out": str(bench.out / "trl"), "steps": steps}
    settings |= {
        "batch_size": BATCH,
        "lr": LR,
        "rank": RANK,
        "context": CONTEXT,
        "checkpointing": checkpointing,
    }
    theirs = bench.run("trl", sys.executable, PEERS / "trl_lora.py", json.dumps(settings))
    loss, their_loss = (answer_loss(bench.out / name, valid) for name in ("ours", "trl"))
    add_row(bench, job, "`train lora`", ours, loss)
    add_row(bench, job, "TRL's SFTTrainer, with peft", theirs, their_loss)
    seconds = bench.report("ours")["stages"][0]["training"]["seconds"]
    bench.at_most("difference in validation loss", abs(loss / their_loss - 1), 0.02)
    bench.at_least(
        "times the examples a second", json.loads(theirs.output.splitlines()[-1])["seconds"] / seconds, 1.5
    )
    bench.at_most("share of the peak memory", ours.gigabytes / theirs.gigabytes, 0.6)


def large_lora(bench: Bench) -> None:
    """On the longest conversations. A larger batch only takes more such passes."""
    chats = fitting_chats(bench)
    train, valid = bench.written("long.jsonl", chats[-3:]), bench.written("short.jsonl", chats[:1])
    run = tuned(bench, LARGE_CHAT, train, valid, "steps=3", "batch_size=1")
    mapped = (downloaded(LARGE_CHAT) / "model.safetensors").stat().st_size / 1e9
    bench.at_most("GB, with the base's mapped file", run.gigabytes + mapped, 6)


def two_processes(bench: Bench) -> None:
    """Tokens a second with one thread and 16 rows for each process, and then the loss on both cores in equal time."""
    bench.parelm("shards", "prepare", "--data", bench.data / "wikitext-2")
    ways, rates, scores = {"one": ("ddp", 1), "hogwild": ("hogwild", 2), "ddp": ("ddp", 2)}, {}, Scores()
    quiet = {
        "validation": {"every": "100%", "max_tokens": 4096},
        "report": {"max_tokens": 32_768, "speed": False},
    }
    for seed, (name, (kind, processes)) in itertools.product(bench.seeds, ways.items()):
        keys = quiet | {"parallel": {"kind": kind, "processes": processes}}
        run = functools.partial(parelm.train, "hogwild", data=bench.out / "shards", seed=seed)
        torch.set_num_threads(processes)
        steps = {"steps": 50 if kind == "hogwild" else 100, "batch_size": 16 * processes, "precision": "fp32"}
        work = run(keys | steps, out=bench.out / f"{name}-{seed}").report["stages"][0]["training"]
        rates.setdefault(name, []).append(work["tokens"] / work["seconds"])
        torch.set_num_threads(2)
        (row,) = run(keys | {"minutes": 0.25}, out=bench.out / f"timed-{name}-{seed}").report["stages"]
        scores.add(name, seed, row[bench.split]["loss"], steps=0)  # The time is equal, and the steps are not.
    for name in ("hogwild", "ddp"):
        bench.at_least(f"{name}: times one process", median_ratio(rates[name], rates["one"]), 1.6)
    for control in ("one", "ddp"):
        bench.judge(*scores.beats("hogwild", control))


CASES = {
    "nanogpt": Case(nanogpt, 2, is_headline=True),
    "trainer": Case(functools.partial(trainer, 3, 60), 6, is_headline=True),
    "trl": Case(functools.partial(trl, True), 5, is_headline=True),
    "trainer-long": Case(functools.partial(trainer, 15, 300), 25),
    "trl-plain": Case(functools.partial(trl, False), 4),
    "lora-1.7b": Case(large_lora, 5),
    "two-processes": Case(two_processes, 7, cores=2),
}
