"""`shrink` beside llama.cpp's own three steps, as whole commands on the same cores: time, memory and KL divergence.

`llama-imatrix` and `llama-quantize` must be on the PATH, built for this processor, and LLAMA_CPP must name llama.cpp's
source folder, which has its converter.
"""

import functools
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
import transformers
from huggingface_hub import snapshot_download

import parelm
from parelm.core.devices import has_fast_bf16

from passages import divergences
from targets import arguments, at_least, at_most, finish

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CALIBRATION = "wikitext-2-raw/valid.txt"
TEXTS = {"WikiText": "wikitext-2-raw/test.txt", "Shakespeare": "tinyshakespeare/input.txt"}
TIME_ALLOWANCE = 1.0 if has_fast_bf16(torch.device("cpu")) else 1.5
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


class Case(NamedTuple):
    model: str
    peer: tuple[str, ...]  # What llama-quantize is told. Our file gets the size of that one.
    flags: tuple[str, ...]
    time: float  # The most, as a multiple of llama.cpp's.
    shares: tuple[float, ...]  # The most, of its KL divergence on each text.
    gigabytes: float
    passages: int | None = 24  # With none, `compare` scores it.


CASES = {
    "135m-quick": Case(SMALL, ("--pure", "IQ4_NL"), ("--quick",), 3, (0.45, 0.55), 1.3),
    "135m": Case(SMALL, ("--pure", "IQ4_NL"), (), 10, (0.35, 0.42), 1.5),
    # It is erratic after its end-of-text token, with which each passage begins.
    "granite": Case("ibm-granite/granite-4.0-350m", ("Q4_K_M",), (), 10, (0.5,), 3, None),
    "1.7b-quick": Case(LARGE, ("IQ4_XS",), ("--quick",), 3, (0.75, 0.9), 2.6, 8),
    "1.7b": Case(LARGE, ("IQ4_XS",), (), 10, (0.6, 0.8), 3.8, 8),
    "1.7b-iq2": Case(LARGE, ("IQ2_M",), (), 5, (0.65, 0.85), 3.8, 8),
}


def measured(*command: object, threads: int | None = None) -> tuple[float, float]:
    """The seconds of a command, and its peak memory in GB, without the files that it maps."""
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    began, peak = time.monotonic(), 0
    process = psutil.Popen(list(map(str, command)), env=environment, stdout=sys.stderr)
    while process.poll() is None:
        memory = process.memory_info()
        peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.1)
    if process.returncode:
        raise SystemExit(f"{command} ended with status {process.returncode}")
    return time.monotonic() - began, peak / 1e9


def shrink(model: Path, out: Path, *flags: object, threads: int | None = None) -> tuple[float, float]:
    shutil.rmtree(out, ignore_errors=True)  # A finished run would take no time.
    return measured(sys.executable, "-m", "parelm", "shrink", model, *flags, "--out", out, threads=threads)


def downloaded(model: str) -> Path:
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.jinja", "model*.safetensors"]))


def quietly_timed(*command: object) -> float:
    began = time.monotonic()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return time.monotonic() - began


@functools.cache
def converted(model: str, text: Path, out: Path) -> tuple[Path, Path, float]:
    """llama.cpp's F16 file, its importance matrix from 1,024 tokens, and the seconds of both."""
    if shutil.which("llama-quantize") is None or "LLAMA_CPP" not in os.environ:
        raise SystemExit(__doc__)
    (folder := out / Path(model).name).mkdir(parents=True, exist_ok=True)
    f16, matrix, threads = folder / "f16.gguf", folder / "imatrix.gguf", torch.get_num_threads()
    converter = Path(os.environ["LLAMA_CPP"], "convert_hf_to_gguf.py")
    seconds = quietly_timed(
        sys.executable, converter, downloaded(model), "--outtype", "f16", "--outfile", f16
    )
    gathering = "-t", threads, "-m", f16, "-f", text, "-c", 512, "--chunks", 2, "--no-ppl", "-o", matrix
    return f16, matrix, seconds + quietly_timed("llama-imatrix", *gathering)


@functools.cache
def peers_file(model: str, options: tuple[str, ...], text: Path, out: Path) -> tuple[Path, Path, float]:
    """llama.cpp's F16 file, its quantized one, and the seconds of all three steps."""
    f16, matrix, seconds = converted(model, text, out)
    file = f16.with_name(f"{options[-1]}.gguf")
    quantizing = "--imatrix", matrix, *options[:-1], f16, file, options[-1], torch.get_num_threads()
    return f16, file, seconds + quietly_timed("llama-quantize", *quantizing)


@functools.cache
def peers_divergence(file: Path, f16: Path, text: Path, passages: int) -> float:
    return divergences([file], f16, text, passages)[0]


@functools.cache
def timed_case(name: str, data: Path, out: Path, threads: int | None = None) -> tuple[float, float]:
    case, text = CASES[name], data / CALIBRATION
    size = peers_file(case.model, case.peer, text, out)[1].stat().st_size
    run = out / f"{name}{threads or ''}"
    return shrink(downloaded(case.model), run, "--data", text, "--size", size, *case.flags, threads=threads)


def beside_llama_cpp(name: str, data: Path, out: Path) -> list[bool]:
    case = CASES[name]
    f16, peer, theirs = peers_file(case.model, case.peer, data / CALIBRATION, out)
    seconds, gigabytes = timed_case(name, data, out)
    title = f"{name}, {peer.stat().st_size / 1e6:.1f} MB"
    verdicts = [
        at_most(
            f"{title}: {seconds:.0f} s over {theirs:.0f} s", seconds / theirs, TIME_ALLOWANCE * case.time
        ),
        at_most(f"{title}: GB", gigabytes, case.gigabytes),
    ]
    for (kind, text), share in zip(TEXTS.items(), case.shares, strict=False):
        file = out / name / "model.gguf"
        if case.passages is None:
            rows = parelm.compare(f16, file, peer, data=data / text, speed=False).models[1:]
            ours, other = (row["divergence"]["nats"] for row in rows)
        else:
            (ours,) = divergences([file], f16, data / text, case.passages)
            other = peers_divergence(peer, f16, data / text, case.passages)
        verdicts.append(at_most(f"{title}: {kind}, KL {ours:.4f} over {other:.4f}", ours / other, share))
    return verdicts


def two_cores(data: Path, out: Path) -> list[bool]:
    one, two = (timed_case("135m", data, out, *threads)[0] for threads in ([1], []))
    return [at_least(f"cores: {one:.0f} s on one, over {two:.0f} s on all", one / two, 1.7)]


def max_loss(data: Path, out: Path) -> list[bool]:
    usual, _ = timed_case("135m", data, out)
    flags = "--data", data / CALIBRATION, "--test", data / TEXTS["WikiText"], "--max-loss", "3%"
    seconds, _ = shrink(downloaded(SMALL), out / "max-loss", *flags)
    report = json.loads((out / "max-loss/report.json").read_text("utf-8"))
    before, after = report["originals"][0], report["exports"][0]
    rise = after["test"]["perplexity"] / before["test"]["perplexity"] - 1
    return [
        at_most(f"max-loss: {seconds:.0f} s over the default's {usual:.0f} s", seconds / usual, 2),
        at_most(f"max-loss, {after['bytes'] / 1e6:.1f} MB: the rise in test perplexity", rise, 0.03),
    ]


def unlisted(model: Path, folder: Path) -> Path:
    """The same Llama under the name of a family that has no file here, and computes the same."""
    if not folder.exists():
        config = shutil.copytree(model, folder) / "config.json"
        renamed = {"model_type": "seed_oss", "architectures": ["SeedOssForCausalLM"]}
        settings = json.loads(config.read_text("utf-8")) | renamed
        settings["head_dim"] = settings["hidden_size"] // settings["num_attention_heads"]
        config.write_text(json.dumps(settings), "utf-8")
    return folder


def from_source(data: Path, out: Path) -> list[bool]:
    """`--source-gguf` with the family hidden, beside the usual run."""
    case, text = CASES["135m"], data / CALIBRATION
    f16, peer, _ = peers_file(case.model, case.peer, text, out)
    flags = "--source-gguf", f16, "--data", text, "--size", peer.stat().st_size
    measures = {
        "source": shrink(unlisted(downloaded(case.model), out / "unlisted"), out / "source", *flags),
        "135m": timed_case("135m", data, out),
    }
    for name, (seconds, gigabytes) in measures.items():
        print(f"{name}: {seconds:.0f} s, {gigabytes:.1f} GB")
    verdicts = [at_most("source: GB", measures["source"][1], case.gigabytes)]
    for kind, scored in TEXTS.items():
        files = [*(out / name / "model.gguf" for name in measures), peer]
        ours, usual, theirs = divergences(files, f16, data / scored)
        title = f"source: {kind}, KL {ours:.4f} over the usual {usual:.4f}, where llama.cpp's is {theirs:.4f}"
        verdicts.append(at_most(title, ours / usual, 1.25))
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
    """`--quick`, at 4.25 bits a weight."""
    found = {}
    for blocks in (2, 6):
        size = int((1_051e6 + 218e6 * blocks) * 4.25 / 8)
        model, run = random_llama(out / f"random-{blocks}", blocks), out / f"wide-{blocks}"
        found[blocks] = shrink(model, run, "--data", data / CALIBRATION, "--size", size, "--quick")
    (short, shallow), (long, deep) = found.values()
    print(f"{short:.0f} and {long:.0f} s, so 32 blocks would take {long + (long - short) / 4 * 26:.0f}")
    return [
        at_most("wide: GB", max(shallow, deep), 12),
        at_most("wide: difference in memory", abs(deep / shallow - 1), 0.1),
    ]


def main() -> None:
    others = {"cores": two_cores, "max-loss": max_loss, "source": from_source, "wide": wide}
    args = arguments(__doc__, "quantizing", [*CASES, *others])
    verdicts = []
    for name in args.cases:
        verdicts += others.get(name, functools.partial(beside_llama_cpp, name))(args.data, args.out)
    finish(*verdicts)


if __name__ == "__main__":
    main()
