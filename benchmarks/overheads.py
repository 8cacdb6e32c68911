"""What a training step or a generated token costs, beside a bare loop, the library under it or the machine's peak."""

import ctypes
import functools
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import parelm
from parelm.compression.base import MethodSetting
from parelm.compression.stack import start_methods
from parelm.core.allocator import reuse_memory
from parelm.core.files import remove
from parelm.data.stores.tokens import TokenStore
from parelm.data.streams import ShuffledWindows
from parelm.inference.generate import Sampling
from parelm.layers.sru.layer import SRULayer
from parelm.models.base import MODELS, LanguageModel
from parelm.models.io.folder import Bundle
from parelm.objectives.base import ObjectiveSetting
from parelm.objectives.cross_entropy import Labels, label_loss
from parelm.runtimes.opening import open_runtime
from parelm.tasks.registry import task_named
from parelm.training.config import TrainingConfig
from parelm.training.loop import Trainer, main_group
from parelm.training.precision import Precision

from harness import Bench, Case, in_turns, median_ratio, python

CPU = torch.device("cpu")
LM = {"kind": "transformer", "layers": 4, "width": 192, "heads": 4}  # The `lm` recipe's.
WIDE = {"kind": "transformer", "layers": 4, "width": 512, "heads": 8}
LARGE_VOCABULARY = {"kind": "transformer", "layers": 4, "width": 256, "heads": 4}
PROMPT, TOKENS = "The history of the river begins", 64


def shards_of(bench: Bench) -> parelm.Prepared:
    remove(bench.out / "shards")
    return parelm.prepare("lm", data=bench.data / "wikitext-2-raw/valid.txt", out=bench.out / "shards")


def stepper(
    model: LanguageModel,
    ids: Any,
    context: int = 256,
    precision: Any = "auto",
    objective_setting: Callable[..., ObjectiveSetting] | None = None,
    **settings: Any,
) -> Callable[[], object]:
    """Each call takes one step of the loop."""
    config = TrainingConfig(**{"steps": 1000, "batch_size": 8} | settings)
    stream = ShuffledWindows(ids, context, config.batch_size, seed=0)
    stream.read_ahead(model.device)
    clock = config.clock(stream.batches_per_epoch)
    methods = start_methods(model, config.methods, MethodSetting(clock))
    objective = Labels() if objective_setting is None else config.objective.build(objective_setting(clock))
    trainer = Trainer(
        config, model, objective, methods, stream, clock, Precision(precision, model.device), False
    )
    return functools.partial(next, trainer.steps())


def built(shape: dict[str, Any], vocab_size: int = 4096) -> LanguageModel:
    torch.manual_seed(0)
    return MODELS.parse(shape).build(vocab_size)


def repeated(work: Callable[[], object], times: int) -> Callable[[], object]:
    return lambda: [work() for _ in range(times)]


def methods(bench: Bench) -> None:
    """Each round of ten steps has an update of the masks."""
    shards = shards_of(bench)
    train, teacher = shards.stores["train"], Bundle(built(LM | {"layers": 1}), shards.tokenizer, 256)

    def taught(clock: Any) -> ObjectiveSetting:
        return ObjectiveSetting(clock, CPU, shards.tokenizer, train, 256, lambda _: teacher, bench.out)

    cases = {
        "gradual pruning": (1.05, {"methods": [{"kind": "gradual_magnitude", "sparsity": 0.9, "every": 10}]}),
        "4-bit simulation": (1.15, {"methods": [{"kind": "qat", "bits": 4}]}),
        "a teacher cache": (
            1.15,
            {"objective": {"kind": "distill_top_k", "teacher": "any"}, "objective_setting": taught},
        ),
    }
    steppers = [
        stepper(built(LM), train.ids, **settings)
        for settings in ({}, *(changes for _, changes in cases.values()))
    ]
    single = in_turns(steppers, rounds=50, warm_up=2)
    plain, *others = (
        [sum(step_seconds[start : start + 10]) / 10 for start in range(0, 50, 10)] for step_seconds in single
    )
    for (name, (target, _)), seconds in zip(cases.items(), others, strict=True):
        bench.at_most(f"a step with {name}, over a plain one", median_ratio(seconds, plain), target)


def bare_loop(train: TokenStore) -> Iterator[None]:
    """The same model, loss and optimizers, and nothing else."""
    model, precision = built(LM), Precision("auto", CPU)
    optimizers = main_group(TrainingConfig(steps=1), model, False, {}).optimizers
    for windows in itertools.cycle(
        torch.from_numpy(train.ids[:].astype("int64")).unfold(0, 257, 256)[:96].split(8)
    ):
        with precision.autocast():
            loss = label_loss(model, model(windows[:, :-1]), windows[:, 1:])
        (loss / windows[:, 1:].numel()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        yield


def loop(bench: Bench) -> None:
    """A callback runs a bare step after each real one. Each round of 50 steps has a checkpoint."""
    shards, marks = shards_of(bench), []
    bare = bare_loop(shards.stores["train"])

    def take_turn(_: parelm.Progress) -> None:
        began = time.perf_counter()
        next(bare)
        marks.append((began, time.perf_counter()))

    overrides = {
        "steps": 153,
        "checkpoint.every": 50,
        "validation.every": "100%",
        "report": {"speed": False, "max_tokens": 256},
    }
    remove(bench.out / "run")
    parelm.train("lm", overrides, data=shards, out=bench.out / "run", callbacks=[take_turn])
    steps = [(now[0] - before[1], now[1] - now[0]) for before, now in itertools.pairwise(marks[1:-1])]
    ours, theirs = (
        [statistics.fmean(step_seconds[start : start + 50]) for start in (0, 50, 100)]
        for step_seconds in zip(*steps, strict=True)
    )
    bench.at_most("the loop with logs and checkpoints, over a bare one", median_ratio(ours, theirs), 1.03)


def operations(model: LanguageModel, tokens: int, context: int) -> float:
    """Of the products in both passes. Attention is causal, so it counts half, and Muon's do not count."""
    matrices = sum(parameter.numel() for parameter in model.parameters() if parameter.ndim > 1)
    return 6 * tokens * (matrices + model.config.layers * context * model.width)


def peak(bench: Bench) -> None:
    model, ids, rows = built(WIDE), shards_of(bench).stores["train"].ids, 32
    left, right, product = torch.randn(3, 3072, 3072)
    step, multiply = in_turns(
        [
            stepper(model, ids, precision="fp32", batch_size=rows),
            repeated(lambda: torch.mm(left, right, out=product), 2),
        ],
        4,
    )
    ours, theirs = (
        [operations(model, rows * 256, 256) / taken for taken in step],
        [4 * 3072**3 / taken for taken in multiply],
    )
    bench.at_least("training at width 512, as a share of matmul throughput", median_ratio(ours, theirs), 0.7)


def time_large_vocabulary(side: str) -> None:
    """In a process of its own, for the sake of the memory. Both sides use fused AdamW."""
    model, ids = built(LARGE_VOCABULARY, 49_152), torch.randint(49_152, (8 * 512 + 1,))
    if side == "parelm":
        reuse_memory()
        step = stepper(model, ids.numpy(), context=512, precision="fp32", optimizer="adamw")
    else:
        from transformers import AutoConfig, AutoModelForCausalLM

        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**model.huggingface_layout().config, use_cache=False)
        )
        optimizer, rows = torch.optim.AdamW(model.parameters(), fused=True), ids[:-1].view(8, 512)

        def step() -> None:
            model(input_ids=rows, labels=rows).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    print(json.dumps(statistics.fmean(in_turns([step], 2)[0])))


def vocabulary(bench: Bench) -> None:
    rounds = [(python(__file__, "parelm"), python(__file__, "transformers")) for _ in range(3)]
    speed = statistics.median(float(theirs.output) / float(ours.output) for ours, theirs in rounds)
    memory = statistics.median(ours.gigabytes / theirs.gigabytes for ours, theirs in rounds)
    bench.at_least("a step with 49,152 tokens, times as fast as transformers", speed, 1.3)
    bench.at_most("its peak memory, as a share", memory, 0.4)


def sru(bench: Bench) -> None:
    """A forward and backward pass, 512 wide, of 128 steps and 32 rows. Each layer gets its own best layout."""
    rows = torch.randn(32, 128, 512, requires_grad=True)
    steps = rows.detach().transpose(0, 1).contiguous().requires_grad_()
    layers = (SRULayer(512, 512), rows), (torch.nn.LSTM(512, 512), steps)
    ours, theirs = in_turns(
        [lambda layer=layer, x=x: layer(x)[0].sum().backward() for layer, x in layers], 20, 3
    )
    bench.at_least("an SRU layer, times as fast as an LSTM", median_ratio(theirs, ours), 2)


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


def decoding(bench: Bench) -> None:
    """With the default sampling, and the text detokenized. Both sides have loaded the file already."""
    bundle = parelm.load("distilbert/distilgpt2")
    for kind, bare in (("gguf", bare_llama), ("onnx", bare_onnx)):
        remove(path := bench.out / f"model.{kind}")
        runtime = open_runtime(parelm.export(bundle, path, format=kind, weights="q8_0").path)

        def pieces(seed: int, runtime=runtime) -> list[str]:
            return list(
                task_named(runtime.task).answer(runtime, PROMPT, Sampling(max_tokens=TOKENS, seed=seed))
            )

        seed = next(
            seed for seed in range(100) if len(pieces(seed)) == TOKENS
        )  # One that does not end early.
        contenders = [functools.partial(pieces, seed), bare(path, bundle.tokenizer.encode(PROMPT))]
        ours, theirs = in_turns(contenders, 15, rest=0.3)
        bench.at_least(
            f"`generate` on {kind.upper()}, as a share of the bare throughput",
            median_ratio(theirs, ours),
            0.9,
        )


CASES = {
    f"overhead-{measure.__name__}": Case(measure, 2)
    for measure in (methods, loop, peak, vocabulary, sru, decoding)
}

if __name__ == "__main__":
    time_large_vocabulary(sys.argv[1])
