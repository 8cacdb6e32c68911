"""`shrink` within a laptop's memory, against llama.cpp's calibrated file of the same size. Each run is a process."""

import functools
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
import transformers

import parelm

from passages import divergences
from targets import arguments, at_most, finish

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CALIBRATION = "wikitext-2-raw/valid.txt"
TEXTS = {"WikiText": "wikitext-2-raw/test.txt", "Shakespeare": "tinyshakespeare/input.txt"}
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


class Case(NamedTuple):
    model: str
    size: int | None  # Bytes. Without it, those of llama.cpp's file.
    minutes: int
    gigabytes: float
    peer: list[str]  # What llama-quantize is told.
    shares: tuple[float, float]  # Of its KL divergence on each text.
    passages: int


SHORTEST = 1  # Minutes. No plan fits them, so the shortest runs.
CASES = {
    "135m": Case(SMALL, 78_000_000, 30, 1.5, ["--pure", "IQ4_NL"], (0.27, 0.42), 24),
    "iq4_xs": Case(LARGE, 940_000_000, 45, 5, ["IQ4_XS"], (0.58, 0.7), 8),
    "shortest": Case(LARGE, 940_000_000, SHORTEST, 5, ["IQ4_XS"], (1, 1), 8),
    "iq3_xs": Case(LARGE, None, 90, 5, ["IQ3_XS"], (0.6, 0.75), 8),
    "iq2_m": Case(LARGE, None, 90, 5, ["IQ2_M"], (0.6, 0.75), 8),
}


def measured(*command: object) -> tuple[float, float]:
    """The minutes of a parelm command, and its peak memory in GB, without the files that it maps."""
    began, peak = time.monotonic(), 0
    process = psutil.Popen([sys.executable, "-m", "parelm", *map(str, command)])
    while process.poll() is None:
        memory = process.memory_info()
        peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.05)
    if process.returncode:
        raise SystemExit(f"{command} ended with status {process.returncode}")
    return (time.monotonic() - began) / 60, peak / 1e9


def peers_file(original: Path, text: Path, options: list[str]) -> Path:
    """With an importance matrix from 8,192 tokens."""
    if shutil.which("llama-quantize") is None:
        raise SystemExit(
            "Put llama-imatrix and llama-quantize on the PATH. conda-forge's llama.cpp has them."
        )
    matrix, path = original.with_name("imatrix.gguf"), original.with_name(f"{options[-1]}.gguf")
    quietly = functools.partial(subprocess.run, check=True, capture_output=True)
    if not matrix.exists():
        quietly(["llama-imatrix", "-m", original, "-f", text, "-c", "512", "--chunks", "16", "-o", matrix])
    if not path.exists():
        quietly(["llama-quantize", "--imatrix", matrix, *options[:-1], original, path, options[-1]])
    return path


def beside_llama_cpp(name: str, data: Path, out: Path) -> list[bool]:
    case = CASES[name]
    if not (original := out / Path(case.model).name / "f16.gguf").exists():
        parelm.export(case.model, original)
    peer = peers_file(original, data / CALIBRATION, case.peer)
    budget = "--size", case.size or peer.stat().st_size, "--minutes", case.minutes
    minutes, gigabytes = measured(
        "shrink", case.model, "--data", data / CALIBRATION, *budget, "--out", out / name
    )
    verdicts = [at_most(f"{name}: GB", gigabytes, case.gigabytes)]
    if case.minutes != SHORTEST:
        verdicts.append(
            at_most(f"{name}: {minutes:.1f} minutes, off the budget by", abs(minutes / case.minutes - 1), 0.1)
        )
    for (title, text), share in zip(TEXTS.items(), case.shares, strict=True):
        ours, theirs = divergences([out / name / "model.gguf", peer], original, data / text, case.passages)
        verdicts.append(
            at_most(f"{name}: {title}, KL {ours:.4f} over llama.cpp's {theirs:.4f}", ours / theirs, share)
        )
    return verdicts


def random_llama(folder: Path, blocks: int) -> Path:
    """As wide as Llama 3.1 8B, with as many tokens."""
    if not folder.exists():
        config = transformers.LlamaConfig(**LLAMA_8B, vocab_size=128_256, num_hidden_layers=blocks)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL)
        tokenizer.add_tokens(
            [f"<|extra_{index}|>" for index in range(128_256 - len(tokenizer))], special_tokens=True
        )
        tokenizer.save_pretrained(folder)
    return folder


def wide(data: Path, out: Path) -> list[bool]:
    """The shortest plan, at 4.25 bits a weight."""
    found = {}
    for blocks in (2, 6):
        size = int((1_051e6 + 218e6 * blocks) * 4.25 / 8)
        model, run = random_llama(out / f"random-{blocks}", blocks), out / f"wide-{blocks}"
        found[blocks] = measured(
            "shrink", model, "--data", data / CALIBRATION, "--size", size, "--minutes", SHORTEST, "--out", run
        )
    (short, shallow), (long, deep) = found.values()
    print(f"{short:.1f} and {long:.1f} minutes, so 32 blocks would take {long + (long - short) / 4 * 26:.0f}")
    return [
        at_most("wide: GB", max(shallow, deep), 12),
        at_most("wide: difference in memory", abs(deep / shallow - 1), 0.1),
    ]


def main() -> None:
    args = arguments(__doc__, "large_models", [*CASES, "wide"])
    verdicts = []
    for name in args.cases:
        verdicts += (
            wide(args.data, args.out) if name == "wide" else beside_llama_cpp(name, args.data, args.out)
        )
    finish(*verdicts)


if __name__ == "__main__":
    main()
