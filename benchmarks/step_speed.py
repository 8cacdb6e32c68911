"""What one training step costs: beside transformers, a bare loop and the machine's peak, and with each method."""

import functools
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import parelm
from parelm.compression.base import MethodSetting
from parelm.compression.stack import start_methods
from parelm.core.allocator import reuse_memory
from parelm.core.devices import choose_device
from parelm.data.stores.tokens import TokenStore
from parelm.data.streams import ShuffledWindows
from parelm.models.base import MODELS, LanguageModel
from parelm.models.io.folder import Bundle
from parelm.objectives.base import ObjectiveSetting
from parelm.objectives.cross_entropy import Labels, label_loss
from parelm.training.compiling import compiling
from parelm.training.config import TrainingConfig
from parelm.training.loop import Trainer, main_group
from parelm.training.precision import Precision

from timing import Row, Setting, against, in_turns, ratios, whole_process

CPU = torch.device("cpu")
LM = {"kind": "transformer", "layers": 4, "width": 192, "heads": 4}  # The `lm` recipe's.
WIDE = {"kind": "transformer", "layers": 4, "width": 512, "heads": 8}
LARGE_VOCABULARY = {"kind": "transformer", "layers": 4, "width": 256, "heads": 4}


def shards_of(setting: Setting) -> parelm.Prepared:
    return parelm.prepare("lm", data=setting.data / "wikitext-2-raw/valid.txt", out=setting.out / "shards")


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


def methods(setting: Setting) -> list[Row]:
    """Each round of ten steps has an update of the masks."""
    shards = shards_of(setting)
    train, teacher = shards.stores["train"], Bundle(built(LM | {"layers": 1}), shards.tokenizer, 256)

    def taught(clock: Any) -> ObjectiveSetting:
        return ObjectiveSetting(clock, CPU, shards.tokenizer, train, 256, lambda _: teacher, setting.out)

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
    return [
        Row(
            f"A step with {name}, over a plain one",
            ratios(seconds, plain),
            target,
            False,
            against(seconds, plain, "ms", 1000),
        )
        for (name, (target, _)), seconds in zip(cases.items(), others, strict=True)
    ]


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


def loop(setting: Setting) -> list[Row]:
    """A callback runs a bare step after each real one. Each round of 50 steps has a checkpoint."""
    shards, marks = shards_of(setting), []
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
    parelm.train("lm", overrides, data=shards, out=setting.out / "run", callbacks=[take_turn])
    steps = [(now[0] - before[1], now[1] - now[0]) for before, now in itertools.pairwise(marks[1:-1])]
    ours, theirs = (
        [statistics.fmean(step_seconds[start : start + 50]) for start in (0, 50, 100)]
        for step_seconds in zip(*steps, strict=True)
    )
    return [
        Row(
            "The loop with logs and checkpoints, over a bare one",
            ratios(ours, theirs),
            1.03,
            False,
            against(ours, theirs, "ms", 1000),
        )
    ]


def operations(model: LanguageModel, tokens: int, context: int) -> float:
    """Of the products in both passes. Attention is causal, so it counts half, and Muon's do not count."""
    matrices = sum(parameter.numel() for parameter in model.parameters() if parameter.ndim > 1)
    return 6 * tokens * (matrices + model.config.layers * context * model.width)


def peak(setting: Setting) -> list[Row]:
    model, ids, rows = built(WIDE), shards_of(setting).stores["train"].ids, 32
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
    detail = f"{against(ours, theirs, 'GFLOP/s', 1e-9)}, with {rows} rows of 256"
    return [
        Row("Training at width 512, as a share of matmul throughput", ratios(ours, theirs), 0.7, True, detail)
    ]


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


def vocabulary(setting: Setting) -> list[Row]:
    ours, theirs = zip(
        *([whole_process(__file__, side) for side in ("parelm", "transformers")] for _ in range(3)),
        strict=True,
    )
    seconds, sizes = (
        [[measure(contender) for contender in side] for side in (ours, theirs)]
        for measure in (lambda run: float(run.output), lambda run: run.peak_bytes)
    )
    return [
        Row(
            "A step with 49,152 tokens, times as fast as transformers",
            ratios(*seconds[::-1]),
            1.3,
            True,
            against(*seconds),
        ),
        Row("Its peak memory, as a share", ratios(*sizes), 0.4, False, against(*sizes, "GB", 1e-9)),
    ]


def gpu(setting: Setting) -> list[Row]:
    if not torch.cuda.is_available():
        print("Skipping the GPU's rows, as there is none.")
        return []
    device, ids = choose_device("cuda"), torch.randint(4096, (1 << 20,)).numpy()  # Speed needs no real text.
    models = [built(WIDE | {"layers": 12}).to(device) for _ in range(3)]
    steppers = [
        stepper(model, ids, 1024, precision, batch_size=32)
        for model, precision in zip(models, ("fp32", "auto", "auto"), strict=True)
    ]
    with compiling(models[2], device):
        plain, mixed, compiled = in_turns(
            [lambda step=step: [repeated(step, 10)(), torch.cuda.synchronize()] for step in steppers], 5
        )
    return [
        Row(
            "On a GPU, bf16, times as fast as float32",
            ratios(plain, mixed),
            1,
            True,
            against(mixed, plain, "ms", 100),
        ),
        Row(
            "Compiled, times as fast again",
            ratios(mixed, compiled),
            1,
            True,
            against(compiled, mixed, "ms", 100),
        ),
    ]


if __name__ == "__main__":
    time_large_vocabulary(sys.argv[1])
