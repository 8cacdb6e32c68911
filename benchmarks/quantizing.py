"""`shrink` beside llama.cpp's own three steps, as whole commands on the same core: time, memory and KL divergence."""

import functools
import json
import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
import torch

import parelm
from parelm.core.devices import has_fast_bf16
from parelm.core.files import remove, size_on_disk
from parelm.data.collate import evenly
from parelm.evaluation.speed import measure_speeds
from parelm.runtimes.llamacpp import LlamaRuntime
from parelm.runtimes.onnx import OnnxRuntime

from harness import Bench, Case, Finished
from inputs import LARGE_CHAT, MEDIUM_CHAT, SMOLLM, downloaded, lines_of
from passages import PASSAGES, Predictions
from random_models import Shape, write_llama

CALIBRATION = "wikitext-2-raw/valid.txt"
TEXTS = {"wikitext": "wikitext-2-raw/test.txt", "shakespeare": "tinyshakespeare/input.txt"}
TIME_ALLOWANCE = 1.0 if has_fast_bf16(torch.device("cpu")) else 1.5
PURE_IQ4_NL = "--pure", "IQ4_NL"
# Llama 3.2's and 3.1's.
SHAPES = {
    "1B": Shape(16, 2048, 8192, 32, 8, 128_256),
    "3B": Shape(28, 3072, 8192, 24, 8, 128_256),
    "8B": Shape(32, 4096, 14_336, 32, 8, 128_256, is_tied=False),
}
DEPTHS = 1, 3


class Ours(NamedTuple):
    """One run of `shrink` and its targets."""

    flags: tuple[str, ...] = ()
    time: float | None = None  # The most, as a multiple of llama.cpp's.
    shares: tuple[float, ...] = ()  # The most, of its KL divergence on each text.
    gigabytes: float | None = None
    has_data: bool = True


class Model(NamedTuple):
    name: str
    runs: dict[
        tuple[str, ...], list[Ours]
    ]  # By what llama-quantize is told. Our files get the size of that one.
    passages: int = PASSAGES
    opening: str = ""


def converter() -> tuple[object, ...]:
    if "LLAMA_CPP" not in os.environ or shutil.which("llama-imatrix") is None:
        raise SystemExit("This needs llama.cpp's converter and tools. Run it through scripts/benchmark.")
    return sys.executable, Path(os.environ["LLAMA_CPP"], "convert_hf_to_gguf.py")


def peers_file(bench: Bench, model: str, options: tuple[str, ...]) -> tuple[Path, Finished]:
    """Its time is that of all three steps. The importance matrix is from 1,024 tokens."""
    f16, matrix, file = (bench.out / f"{name}.gguf" for name in ("f16", "imatrix", options[-1]))
    threads, text = torch.get_num_threads(), bench.data / CALIBRATION
    gathering = "-t", threads, "-m", f16, "-f", text, "-c", 512, "--chunks", 2, "--no-ppl", "-o", matrix
    quantizing = "--imatrix", matrix, *options[:-1], f16, file, options[-1], threads
    steps = [
        bench.run("convert", *converter(), downloaded(model), "--outtype", "f16", "--outfile", f16),
        bench.run("imatrix", "llama-imatrix", *gathering),
        bench.run(options[-1], "llama-quantize", *quantizing),
    ]
    return file, Finished("", sum(step.seconds for step in steps), max(step.gigabytes for step in steps))


def scores_of(bench: Bench, files: list[Path], count: int = PASSAGES, opening: str = "") -> list[dict]:
    """Each file's KL divergence from the F16 file on each text, and its bits per byte on WikiText."""

    def on_text(text: Path) -> list[tuple[float, float]]:
        original = Predictions(f16 := bench.out / "f16.gguf", text, count, opening)
        found = (original if file == f16 else Predictions(file, text, count, opening) for file in files)
        return [(predictions.divergence_from(original), predictions.bits_per_byte) for predictions in found]

    wikitext, shakespeare = (
        bench.once(f"scores on {name}", functools.partial(on_text, bench.data / text))
        for name, text in TEXTS.items()
    )
    return [
        {"wikitext": first, "shakespeare": second, "bits_per_byte": bits}
        for (first, bits), (second, _) in zip(wikitext, shakespeare, strict=True)
    ]


def beside_llama_cpp(model: Model, bench: Bench) -> None:
    made, contests = {bench.out / "f16.gguf": ("F16", None)}, []
    for options, runs in model.runs.items():
        peer, theirs = peers_file(bench, model.name, options)
        made[peer] = f"llama.cpp, {' '.join(options).removeprefix('--')}", theirs
        for number, ours in enumerate(runs):
            name, data = (
                f"{options[-1]}-{number}",
                ("--data", bench.data / CALIBRATION) if ours.has_data else (),
            )
            flags = *data, "--size", peer.stat().st_size, *ours.flags
            title = f"`{' '.join(('shrink', *ours.flags))}`{'' if ours.has_data else ', no data'}"
            file = bench.out / name / "model.gguf"
            made[file] = title, bench.parelm(name, "shrink", downloaded(model.name), *flags)
            contests.append((ours, file, peer))
    rows = dict(zip(made, scores_of(bench, list(made), model.passages, model.opening), strict=True))
    for file, (title, run) in made.items():
        rows[file] |= {"model": Path(model.name).name, "file": title, "megabytes": file.stat().st_size / 1e6}
        rows[file] |= {} if run is None else {"seconds": run.seconds, "gigabytes": run.gigabytes}
        bench.row("quantizing", **rows[file])
    for ours, file, peer in contests:
        limits = {"seconds": ours.time and TIME_ALLOWANCE * ours.time} | dict(
            zip(TEXTS, ours.shares, strict=False)
        )
        title = f"{rows[file]['file']} at {rows[file]['megabytes']:.0f} MB"
        for key, limit in limits.items():
            if limit is not None:
                bench.at_most(f"{title}, {key} over llama.cpp's", rows[file][key] / rows[peer][key], limit)
        if ours.gigabytes is not None:
            bench.at_most(f"{title}, GB", rows[file]["gigabytes"], ours.gigabytes)


def at_scale(name: str, bench: Bench) -> None:
    """Random weights at a real width and two depths. Each block takes as long, and memory holds one at a time."""
    shape, runs = SHAPES[name], []
    for depth in DEPTHS:
        model = bench.out / f"random-{depth}"

        def measure(depth: int = depth, model: Path = model) -> Finished:
            write_llama(model, shape._replace(layers=depth), "cpu")
            size = int(size_on_disk(model / "model.safetensors") * 4.5 / 16)
            flags = "--data", bench.data / CALIBRATION, "--size", size, "--quick"
            return bench.parelm(f"run-{depth}", "shrink", model, *flags)

        runs.append(Finished(*bench.once(f"depth {depth}", measure)))
        remove(model)
        remove(bench.out / f"run-{depth}")
    shallow, deep = runs
    block = (deep.seconds - shallow.seconds) / (DEPTHS[1] - DEPTHS[0])
    minutes = (deep.seconds + block * (shape.layers - DEPTHS[1])) / 60
    gigabytes = max(shallow.gigabytes, deep.gigabytes)
    cells = {"shallow": shallow.seconds, "deep": deep.seconds, "minutes": minutes, "gigabytes": gigabytes}
    bench.row("scale", model=name, blocks=shape.layers, **cells)
    bench.at_most("GB", gigabytes, 12)
    bench.at_most("difference in memory between the depths", abs(deep.gigabytes / shallow.gigabytes - 1), 0.1)


def usual_run(bench: Bench, *flags: object, name: str = "usual", model: Path | None = None) -> Finished:
    return bench.parelm(
        name, "shrink", model or downloaded(SMOLLM), "--data", bench.data / CALIBRATION, *flags
    )


def two_cores(bench: Bench) -> None:
    two = usual_run(bench)
    os.environ["OMP_NUM_THREADS"] = "1"
    bench.at_least("times as fast on two cores", usual_run(bench, name="one").seconds / two.seconds, 1.7)


def max_loss(bench: Bench) -> None:
    limited = usual_run(bench, "--test", bench.data / TEXTS["wikitext"], "--max-loss", "3%", name="limited")
    before, after = (
        bench.report("limited")[part][0]["test"]["perplexity"] for part in ("originals", "exports")
    )
    bench.at_most("time over the default's", limited.seconds / usual_run(bench).seconds, 2)
    bench.at_most("rise in test perplexity", after / before - 1, 0.03)


def from_source(bench: Bench) -> None:
    """`--source-gguf` on a Llama under the name of a family that has no file here, and computes the same."""
    size, unlisted = peers_file(bench, SMOLLM, PURE_IQ4_NL)[0].stat().st_size, bench.out / "unlisted"
    config = shutil.copytree(downloaded(SMOLLM), unlisted, dirs_exist_ok=True) / "config.json"
    settings = json.loads(config.read_text("utf-8"))
    settings |= {"model_type": "seed_oss", "architectures": ["SeedOssForCausalLM"], "head_dim": 64}
    config.write_text(json.dumps(settings), "utf-8")
    run = usual_run(
        bench, "--size", size, "--source-gguf", bench.out / "f16.gguf", name="source", model=unlisted
    )
    usual_run(bench, "--size", size)
    ours, usual = scores_of(bench, [bench.out / name / "model.gguf" for name in ("source", "usual")])
    bench.at_most("GB", run.gigabytes, 1.5)
    for text in TEXTS:
        bench.at_most(f"KL on {text}, over a listed family's", ours[text] / usual[text], 1.25)


def for_speed(bench: Bench) -> None:
    """`--prefer speed` in 85 MB, against llama.cpp's Q4_0 of 92."""
    usual_run(bench, "--size", "85MB", "--prefer", "speed")
    files = [bench.out / "usual/model.gguf", peers_file(bench, SMOLLM, ("Q4_0",))[0]]
    ours, theirs = (speed.decode.median for speed in measure_speeds(list(map(LlamaRuntime, files)), rounds=9))
    bench.at_least("decoding speed over Q4_0's", ours / theirs, 1)
    ours, theirs = scores_of(bench, files)
    bench.at_most("KL over Q4_0's", ours["wikitext"] / theirs["wikitext"], 0.5)


def calibration_tokens(bench: Bench) -> None:
    """The curve from which the default is chosen, so it reads no test text."""
    for model in (SMOLLM, "EleutherAI/pythia-160m", "distilbert/distilgpt2"):
        recipe = parelm.shrink(model, data=bench.data / CALIBRATION, dry_run=True).recipe
        recipe["report"] |= {"max_tokens": 65, "speed": False, "other_text": False}
        text, f16 = bench.data / "novel/excerpt.txt", bench.out / f"{Path(model).name}.gguf"
        original = Predictions(f16 if f16.exists() else Path(parelm.export(model, f16).path), text, 8)
        for tokens in (2048, 4096, 8192, 16_384, 32_768):
            halves = {"methods.0.tokens": tokens // 2, "methods.0.written_tokens": tokens // 2}
            file = parelm.train(recipe, halves, out=bench.out / f"{f16.stem}-{tokens}").folder / "model.gguf"
            bench.row(
                "tokens", model=model, tokens=tokens, kl=Predictions(file, text, 8).divergence_from(original)
            )


def arc_easy(bench: Bench) -> None:
    """The original through parelm's model for lm-evaluation-harness, beside the harness's own."""
    import lm_eval.tasks

    import parelm.harness  # noqa: F401

    lines = lines_of(bench.data / "arc-easy/test.jsonl")
    path, accuracy = bench.written("questions.jsonl", [lines[at] for at in evenly(range(len(lines)), 80)]), {}
    task = {
        "task": "arc",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(path)}, "cache_dir": str(bench.out)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "{{query}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}],
    }
    for kind, options in {"parelm": {}, "hf": {"dtype": "float32"}}.items():
        manager = lm_eval.tasks.TaskManager(include_defaults=False)
        found = lm_eval.simple_evaluate(
            kind,
            {"pretrained": SMOLLM} | options,
            [task],
            device="cpu",
            bootstrap_iters=0,
            task_manager=manager,
        )
        accuracy[kind] = 100 * found["results"]["arc"]["acc,none"]
    bench.at_most("points off `hf`", abs(accuracy["parelm"] - accuracy["hf"]), 0.3)


class BuilderRuntime(OnnxRuntime):
    """The file of ONNX Runtime's model builder, fed as ours is, with the tokenizer of ours."""

    def __init__(self, path: Path, ours: OnnxRuntime) -> None:
        vars(self).update(vars(ours))
        self._session = onnxruntime.InferenceSession(path, ours._session.get_session_options())
        names = [port.name for port in self._session.get_inputs() if port.name.startswith("past")]
        self._empty = {name: np.zeros((1, 3, 0, 64), np.float32) for name in names}
        self._outputs = ["logits", *(name.replace("past_key_values", "present") for name in names)]

    def _run(self, ids: list[int], state: dict, kept: int) -> tuple[torch.Tensor, dict]:
        length = next(iter(state.values())).shape[2] + len(ids)
        inputs = {"input_ids": np.array([ids], np.int64), "attention_mask": np.ones((1, length), np.int64)}
        logits, *present = self._session.run(self._outputs, inputs | state)
        return torch.from_numpy(logits[0, -kept:]), dict(zip(self._empty, present, strict=True))


def beside_onnx_builder(bench: Bench) -> None:
    """The builder is not a dependency: pip install onnxruntime-genai onnx_ir"""
    builder = (
        sys.executable,
        "-m",
        "onnxruntime_genai.models.builder",
        "-m",
        SMOLLM,
        "-p",
        "int4",
        "-e",
        "cpu",
    )
    options = (
        "shared_embeddings=true",
        "op_types_to_quantize=MatMul/Gather",
        "accuracy_level=4",
        "hf_token=false",
    )
    places = "-o", bench.out / "builder", "-c", bench.out / "downloads"
    bench.run("builder", *builder, *places, "--extra_options", *options)
    usual_run(bench, "--size", "87MB", "--format", "onnx")
    file, text = bench.out / "usual/model.onnx", bench.data / TEXTS["wikitext"]
    scores = parelm.evaluate(file, text, context=512, max_tokens=4096, separate_windows=True)
    runtimes = [runtime := OnnxRuntime(file), BuilderRuntime(bench.out / "builder/model.onnx", runtime)]
    ours, theirs = measure_speeds(runtimes, rounds=11)
    bench.at_most("perplexity", scores.perplexity, 23.5)
    bench.at_least("decoding speed over the builder's file", ours.decode.median / theirs.decode.median, 0.9)


def contest(minutes: float, model: Model, is_headline: bool = True) -> Case:
    return Case(functools.partial(beside_llama_cpp, model), minutes, is_headline)


QUICK = ("--quick",)
SMALL_RUNS = [Ours(QUICK, 3, (0.45, 0.55), 1.3), Ours((), 10, (0.35, 0.42), 1.5), Ours(has_data=False)]
LARGE_RUNS = [Ours(QUICK, 3, (0.75, 0.9), 2.6), Ours((), 10, (0.6, 0.8), 3.8)]
CASES = {
    "quantize-135m": contest(12, Model(SMOLLM, {("Q4_K_M",): [Ours()], PURE_IQ4_NL: SMALL_RUNS})),
    "quantize-360m": contest(4, Model(MEDIUM_CHAT, {("Q4_K_M",): [Ours(QUICK)]}, passages=8)),
    # It is erratic after its end-of-text token.
    "quantize-granite": contest(
        6, Model("ibm-granite/granite-4.0-350m", {("Q4_K_M",): [Ours((), 10, (0.5,), 3)]}, 8, opening="\n")
    ),
    "quantize-1.7b": contest(34, Model(LARGE_CHAT, {("IQ4_XS",): LARGE_RUNS}, passages=8)),
    "quantize-1.7b-iq2": contest(
        27, Model(LARGE_CHAT, {("IQ2_M",): [Ours((), 5, (0.65, 0.85), 3.8)]}, passages=8), is_headline=False
    ),
    "quantize-pythia": contest(
        4, Model("EleutherAI/pythia-160m", {("IQ4_XS",): [Ours(shares=(0.6,))]}), False
    ),
    **{
        f"scale-{name.lower()}": Case(functools.partial(at_scale, name), minutes, is_headline=True)
        for name, minutes in zip(SHAPES, (4, 7, 15), strict=True)
    },
    "two-cores": Case(two_cores, 4, cores=2),
    "max-loss": Case(max_loss, 6),
    "source-gguf": Case(from_source, 6),
    "prefer-speed": Case(for_speed, 4),
    "calibration-tokens": Case(calibration_tokens, 40),
    "arc-easy": Case(arc_easy, 2),
    "onnx-builder": Case(beside_onnx_builder, 5),
}
