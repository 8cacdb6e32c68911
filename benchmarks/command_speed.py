"""What the other commands cost beside the libraries under them, and how that grows."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import parelm
from parelm.inference.generate import Sampling
from parelm.models.base import MODELS
from parelm.runtimes.opening import open_runtime
from parelm.tasks.registry import task_named

from timing import Finished, Row, Setting, against, command, in_turns, ratios, whole_process

MODEL, PROMPT, TOKENS = "distilbert/distilgpt2", "The history of the river begins", 64


def bare_llama(path: Path, ids: list[int]) -> Callable[[], None]:
    """Greedy, through llama.cpp's own interface."""
    import llama_cpp

    threads = torch.get_num_threads()
    model = llama_cpp.Llama(str(path), n_threads=threads, n_threads_batch=threads, verbose=False)

    def run() -> None:
        model.reset()
        unread = ids
        for _ in range(TOKENS):
            model.eval(unread)
            logits = ctypes.cast(
                llama_cpp.llama_get_logits_ith(model.ctx, -1), ctypes.POINTER(ctypes.c_float)
            )
            unread = [int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())]

    return run


def bare_onnx(path: Path, ids: list[int]) -> Callable[[], None]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    empty = {
        past.name: np.zeros(
            [size if isinstance(size, int) else 0 for size in past.shape],
            past.type[7:-1].replace("float", "float32"),
        )
        for past in session.get_inputs()
        if past.name.startswith("past.")
    }
    outputs = ["logits", *(name.replace("past.", "present.") for name in empty)]

    def run() -> None:
        unread, past = ids, empty
        for _ in range(TOKENS):
            logits, *present = session.run(
                outputs, {"input_ids": np.array([unread]), "logits_to_keep": np.array([1])} | past
            )
            unread, past = [int(logits.argmax())], dict(zip(empty, present, strict=True))

    return run


def generate(setting: Setting) -> list[Row]:
    """With the default sampling, and the text detokenized. Both sides have loaded the file already."""
    rows, bundle = [], parelm.load(MODEL)
    for kind, bare in (("gguf", bare_llama), ("onnx", bare_onnx)):
        path = Path(parelm.export(bundle, setting.out / f"model.{kind}", format=kind, weights="q8_0").path)
        runtime = open_runtime(path)

        def pieces(seed: int, runtime=runtime) -> list[str]:
            return list(
                task_named(runtime.task).answer(runtime, PROMPT, Sampling(max_tokens=TOKENS, seed=seed))
            )

        # One that does not end early.
        seed = next(seed for seed in range(100) if len(pieces(seed)) == TOKENS)
        ours, theirs = in_turns(
            [functools.partial(pieces, seed), bare(path, bundle.tokenizer.encode(PROMPT))], 15, rest=0.3
        )
        detail = against(ours, theirs, "ms a token", 1000 / TOKENS)
        rows.append(
            Row(
                f"`generate` on {kind.upper()}, as a share of the bare throughput",
                ratios(theirs, ours),
                0.9,
                True,
                detail,
            )
        )
    return rows


def corpus(setting: Setting, megabytes: int) -> Path:
    """WikiText, over and over."""
    text = (setting.data / "wikitext-2/train.txt").read_bytes() * (1 + megabytes // 10)
    path = setting.out / f"{megabytes}.txt"
    path.write_bytes(text[: text.rindex(b"\n", 0, megabytes * 10**6) + 1])
    return path


def prepare(setting: Setting) -> list[Row]:
    """Our whole process, with a model's tokenizer, against the encoding alone of lines that are in memory already."""
    tokenizer = parelm.prepare(data=corpus(setting, 2), out=setting.out / "small").tokenizer
    model = parelm.Bundle(
        MODELS.parse({"kind": "transformer", "layers": 1}).build(tokenizer.vocab_size), tokenizer, 64
    )
    path, folder, outs = corpus(setting, 100), model.save(setting.out / "model"), iter(range(99))
    lines = path.read_text("utf-8").splitlines(keepends=True)

    def encode() -> None:
        for start in range(0, len(lines), 2000):
            tokenizer.backend.encode_batch_fast(lines[start : start + 2000], add_special_tokens=False)

    ours, theirs = in_turns(
        [
            lambda: command(
                "prepare", "--data", path, "--model", folder, "--out", setting.out / str(next(outs))
            ),
            encode,
        ],
        setting.rounds,
        warm_up=0,
    )
    return [
        Row(
            "`prepare` on 100 MB, as a share of the tokenizer's throughput",
            ratios(theirs, ours),
            0.8,
            True,
            against(ours, theirs),
        )
    ]


def start(setting: Setting) -> list[Row]:
    *ours, torch_alone = in_turns(
        [lambda: command("--help"), lambda: command("recipes"), lambda: whole_process("-c", "import torch")],
        7,
    )
    return [
        Row(
            f"`parelm {name}`, as a share of importing torch",
            ratios(seconds, torch_alone),
            1 / 3,
            False,
            against(seconds, torch_alone),
        )
        for name, seconds in zip(("--help", "recipes"), ours, strict=True)
    ]


def _grown(
    work: str, small: Finished, large: Finished, time_limit: float | None, memory_limit: float | None
) -> list[Row]:
    measures = (
        ("time", "seconds", time_limit, "s", 1),
        ("peak memory", "peak_bytes", memory_limit, "GB", 1e-9),
    )
    return [
        Row(f"{work}: {name}", ratios(*sides), limit, False, against(*sides, unit, scale))
        for name, key, limit, unit, scale in measures
        for sides in [([getattr(large, key)], [getattr(small, key)])]
        if limit is not None
    ]


def growth(setting: Setting) -> list[Row]:
    """Whole processes, so each includes its start."""
    out, quick = setting.out, ["report.speed=false", "report.max_tokens=2000", "validation.max_tokens=2000"]
    prepared = [
        command("prepare", "--data", corpus(setting, size), "--out", out / f"shards-{size}")
        for size in (3, 30)
    ]
    trained = [
        command(
            "train", "lm", "steps=10", *quick, "--data", out / f"shards-{size}", "--out", out / f"run-{size}"
        )
        for size in (3, 30)
    ]
    rows = _grown("`prepare`, 10 times the corpus", *prepared, 11, None) + _grown(
        "`train`, 10 times the corpus", *trained, None, 1.2
    )

    tokenizer = parelm.load(out / "run-3").tokenizer
    for layers in (2, 8):
        model = MODELS.parse({"kind": "transformer", "layers": layers, "width": 256}).build(
            tokenizer.vocab_size
        )
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.02 if parameter.ndim > 1 else 1)
        parelm.Bundle(model, tokenizer, 256).save(out / f"layers-{layers}")
    text = (setting.data / "wikitext-2/valid.txt").read_text("utf-8")

    def evaluated(layers: int, scale: int) -> Finished:
        return command(
            "eval", out / f"layers-{layers}", "--data", out / "3.txt", "--max-tokens", 25_000 * scale
        )

    def shrunk(layers: int, scale: int) -> Finished:
        (path := out / f"text-{scale}.txt").write_text(text[: 5000 * scale], "utf-8")
        return command(
            "shrink",
            out / f"layers-{layers}",
            "--data",
            path,
            "--size",
            "22%",
            "--out",
            out / f"shrunk-{layers}-{scale}",
        )

    sizes = [(out / f"layers-{layers}/model.safetensors").stat().st_size for layers in (2, 8)]
    more = round(sizes[1] / sizes[0], 1)
    for name, run in (("eval", evaluated), ("shrink", shrunk)):
        small = run(2, 1)
        rows += _grown(f"`{name}`, 4 times the tokens", small, run(2, 4), 4, 4)
        rows += _grown(f"`{name}`, {more} times the parameters", small, run(8, 1), more, more)
    return rows
