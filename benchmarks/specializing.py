"""SmolLM2-135M made small for one kind of text, beside the original fine-tuned and a new model, in equal time."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from parelm.evaluation.speed import measure_speeds
from parelm.runtimes.llamacpp import LlamaRuntime

from harness import Bench, Case
from inputs import SMOLLM, downloaded
from passages import Predictions
from quantizing import peers_file

MEGABYTES = 9
SCRATCH = {"kind": "transformer", "layers": 8, "width": 256, "heads": 4}  # It fits in 9 MB at 8 bits.
OTHER_TEXT = "wikitext-2-raw/test.txt"
_UNTRAINED_MINUTES = 0.5  # Of a control's time, for loading, exporting and its report.


def controls(minutes: float) -> dict[str, dict[str, Any]]:
    """The original is exported in float16. The new model is primed, trained with Muon and quantized."""
    stage = {"minutes": minutes - _UNTRAINED_MINUTES, "batch_size": 2, "fresh_starts": 0.5}
    tuning = {"model": str(downloaded(SMOLLM)), "optimizer": {"lr": 4e-4}}
    tuning["validation"] = {"every": "100%", "max_tokens": 1025}
    learning = {"model": SCRATCH, "short_windows": 0.75, "validation": {"every": "10%", "max_tokens": 8193}}
    quantizing = {"methods": [{"kind": "gptq", "size": "8.8MB"}], "steps": 0, "fresh_starts": 0.5}
    plans = {"The original, fine-tuned": [stage | tuning], "From scratch": [stage | learning, quantizing]}
    report = {"max_tokens": 1025, "speed": False, "other_text": False}
    return {
        name: {"data": {"context": 512}, "stages": stages, "export": "gguf", "report": report}
        for name, stages in plans.items()
    }


def dialogues(bench: Bench) -> tuple[tuple[object, ...], Path]:
    folder = bench.data / "sgd/text"
    return ("--data", folder / "train.txt", "--valid", folder / "valid.txt"), folder / "test.txt"


def shakespeare(bench: Bench) -> tuple[tuple[object, ...], Path]:
    """Its last tenth, which has other plays, is the test."""
    text = (bench.data / "tinyshakespeare/input.txt").read_text("utf-8")
    end = round(0.9 * len(text))
    return ("--data", bench.written("plays.txt", [text[:end]])), bench.written("end.txt", [text[end:]])


def beside_the_alternatives(
    title: str, split: Callable, minutes: float, most_bits: float | None, bench: Bench
) -> None:
    data, test = split(bench)
    limits = "--size", f"{MEGABYTES}MB", "--minutes", minutes
    run = bench.parelm("specialist", "shrink", downloaded(SMOLLM), "--specialize", *data, *limits)
    made = {"`shrink --specialize`": (bench.out / "specialist/model.gguf", run)}
    for number, (name, recipe) in enumerate(controls(minutes).items()):
        run = bench.parelm(
            f"control-{number}", "train", bench.written("recipe.yaml", [json.dumps(recipe)]), *data
        )
        made[name] = bench.out / f"control-{number}/model.gguf", run
    made["The original, llama.cpp's Q4_0"] = peers_file(bench, SMOLLM, ("Q4_0",))
    runtimes, text = [LlamaRuntime(file) for file, _ in made.values()], test.read_text("utf-8")
    # In bytes of the text, since the tokenizers differ.
    speeds = [
        speed.decode.median / len(runtime.codec.encode(text))
        for speed, runtime in zip(measure_speeds(runtimes, rounds=5), runtimes, strict=True)
    ]
    for (name, (file, run)), speed in zip(made.items(), speeds, strict=True):
        cells = {
            "megabytes": file.stat().st_size / 1e6,
            "minutes": run.seconds / 60,
            "speed": speed / speeds[-1],
        }
        cells["bits_per_byte"] = Predictions(file, test).bits_per_byte
        cells["other"] = Predictions(file, bench.data / OTHER_TEXT, 8).bits_per_byte
        bench.row("specializing", text=title, model=name, **cells)
    ours, *_, original = bench.rows
    bench.at_most("MB", ours["megabytes"], MEGABYTES)
    bench.at_most("bits per byte", ours["bits_per_byte"], most_bits or original["bits_per_byte"])
    bench.at_least("decoding speed over Q4_0's", ours["speed"], 8)


CASES = {
    "specialize-dialogue": Case(
        functools.partial(beside_the_alternatives, "Schema-Guided Dialogue", dialogues, 6, 0.70), 20, True
    ),
    "specialize-plays": Case(
        functools.partial(beside_the_alternatives, "Tiny Shakespeare", shakespeare, 3, None), 11, True
    ),
}
