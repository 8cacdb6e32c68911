"""How soon a whole `parelm train` reaches the loss of a whole peer."""

import json
import math
from pathlib import Path

import parelm
from parelm.recipes.loading import load_recipe

from timing import Row, Setting, against, command, ratios, whole_process

PEERS = Path(__file__).with_name("peers")
SHAKESPEARE_LOSS, MOST_PARAMETERS = 1.88, 810_000
SHAKESPEARE_RUNS = {  # The arguments, and the target.
    "at nanoGPT's size": (["shakespeare-char-full", "--steps", 200], 2),
    "at a seventh of its size": (["shakespeare-char"], 5),
}
PEER_SECONDS, LEARNING_RATES, TUNING_STEPS = 15 * 60, (1e-3, 2e-3, 4e-3), 300
TRIED_SPEEDUPS = (3.3, 2.7, 2.2, 1.8, 1.5, 1.0)  # Of training alone, in turn, until one reaches the loss.


def shakespeare(setting: Setting) -> list[Row]:
    text = setting.data / "tinyshakespeare/input.txt"
    peers, ours = [], {name: [] for name in SHAKESPEARE_RUNS}
    for seed in range(setting.rounds):
        peers.append(whole_process(PEERS / "plain_gpt2.py", text, seed))
        for name, (arguments, _) in SHAKESPEARE_RUNS.items():
            out = setting.out / f"{arguments[0]}-{seed}"
            run = command("train", *arguments, "--data", text, "--out", out, "--seed", seed, "--json")
            (stage,) = json.loads(run.output)["stages"]
            valid, tenth = stage["valid"], len(text.read_text("utf-8")) // 10
            assert stage["parameters"] <= MOST_PARAMETERS
            assert (valid["context"], valid["tokens"] >= tenth) == (64, True)
            ours[name].append((run.seconds if valid["loss"] <= SHAKESPEARE_LOSS else math.inf, valid["loss"]))
    rows, theirs = [], [peer.seconds for peer in peers]
    for name, (_, target) in SHAKESPEARE_RUNS.items():
        seconds, losses = zip(*ours[name], strict=True)
        pairs = (f"{loss:.3f} and {float(peer.output):.3f}" for loss, peer in zip(losses, peers, strict=True))
        detail = f"{against(seconds, theirs)}; losses {', '.join(pairs)}"
        rows.append(Row(f"To 1.88 {name}, times sooner", ratios(theirs, seconds), target, True, detail))
    return rows


def wikitext(setting: Setting) -> list[Row]:
    splits = {name: setting.data / f"wikitext-2/{name}.txt" for name in ("train", "valid")}
    shards = parelm.prepare("lm", data=splits["train"], valid=splits["valid"], out=setting.out / "shards")
    shape = load_recipe("lm").stages[0].model.build(shards.tokenizer.vocab_size).huggingface_layout().config
    shape = {key: value for key, value in shape.items() if key not in ("model_type", "rope_theta")}

    def peer(lr: float, steps: int) -> dict[str, float]:
        run = whole_process(
            PEERS / "trainer_llama.py", shards.folder, json.dumps(shape | {"use_cache": False}), lr, steps
        )
        found = json.loads(run.output.splitlines()[-1]) | {"seconds": run.seconds}
        print(f"The peer at {lr:g} for {steps} steps: {found}", flush=True)
        return found

    trials = {lr: peer(lr, TUNING_STEPS) for lr in LEARNING_RATES}
    lr = min(LEARNING_RATES, key=lambda tried: trials[tried]["loss"])
    goal = peer(lr, round(PEER_SECONDS / min(trial["step_seconds"] for trial in trials.values())))
    for speedup in TRIED_SPEEDUPS:
        length, data = (
            f"minutes={goal['seconds'] / speedup / 60}",
            ["--data", splits["train"], "--valid", splits["valid"]],
        )
        run = command(
            "train",
            "lm",
            length,
            "report.max_tokens=all",
            *data,
            "--out",
            setting.out / str(speedup),
            "--json",
        )
        loss = json.loads(run.output)["stages"][0]["valid"]["loss"]
        print(f"parelm in {run.seconds:.0f} s: {loss:.4f}", flush=True)
        if loss <= goal["loss"]:
            break
    detail = f"{loss:.3f} in {run.seconds:.0f} s against {goal['loss']:.3f} in {goal['seconds']:.0f}"
    return [
        Row(
            "`lm` to the Trainer's loss, times sooner",
            [goal["seconds"] / run.seconds * (loss <= goal["loss"])],
            3,
            True,
            detail,
        )
    ]
