"""Each pruning method against one-shot pruning, and against a dense model with as many weights in its blocks.

The score is bits per byte on WikiText-2, of whose 11 MB a run reads a ninth, once. `calibrated` prunes half of a
pretrained model's weights instead, against magnitude pruning.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import parelm
from parelm.evaluation.speed import measure_speeds
from parelm.runtimes.opening import open_runtime

from harness import Bench, Case
from paired import Arm, Trained, Trial, builtin, over_seeds, paired

STEPS, RECOVERY_STEPS = 1200, 360
# For a new model and for recovery. A trained model's default rate would flatter the methods.
RATES = {"muon": (None, 4e-3), "adamw": (5e-3, 3e-3)}
LAYERS, HEADS, FFN_RATIO = 2, 2, 3
NARROW, WIDE = 64, 256
SPARSITIES, GATED_SPARSITY = (0.5, 0.7, 0.9), 0.7
RAMP = {"start": "10%", "end": "60%"}
GATES = {
    "gradual_gates, factorized": {"kind": "gradual_gates", "factorize": True} | RAMP,
    "gradual_gates": {"kind": "gradual_gates", "factorize": False} | RAMP,
    "hard_concrete": {"kind": "hard_concrete", "factorize": False},
    "hard_concrete, free": {"kind": "hard_concrete", "factorize": False, "floor": 0, "fix": "100%"},
}
PRETRAINED = "HuggingFaceTB/SmolLM2-135M"
ALGORITHMS = ("sparsegpt", "wanda")
AT_ONCE = {"kind": "gradual_magnitude", "end": 0}


def small_shape(width: int, sparsity: float) -> dict[str, int]:
    """Of about the same proportions. The FFN's width makes up the count."""
    kept = (1 - sparsity) * (4 + 3 * FFN_RATIO) * width**2
    narrow = 2 * HEADS * round(width * (1 - sparsity) ** 0.5 / (2 * HEADS))
    return {"width": narrow, "ffn_width": round((kept - 4 * narrow**2) / (3 * narrow))}


class Arms:
    """The runs of one seed at one width, with one optimizer."""

    def __init__(self, trial: Trial, width: int, optimizer: str = "muon") -> None:
        self._trial, self._width, self._optimizer = trial, width, optimizer

    def _train(self, name: str, stage: dict[str, Any], start: Trained | None = None) -> Trained:
        model = {"kind": "transformer", "layers": LAYERS, "heads": HEADS}
        model |= {"width": self._width, "ffn_width": FFN_RATIO * self._width} | stage.get("model", {})
        settings = {"name": "model", "steps": STEPS, "batch_size": 16, "prime": False}
        settings["optimizer"] = {"kind": self._optimizer, "lr": RATES[self._optimizer][start is not None]}
        settings["validation"] = {"every": "100%", "max_tokens": 4096}
        recipe = {
            "data": {"tokenizer": "byte", "context": 64},
            "stages": [settings | stage | {"model": model}],
            "report": {"max_tokens": 100_000},
        }
        data = self._trial.prepared("bytes", recipe, "wikitext-2")
        return self._trial.train(f"{self._width} {self._optimizer} {name}", recipe, data, start=start)

    def _scored(self, name: str, trained: Trained) -> Arm:
        return name, trained.row[self._trial.bench.split]["bits_per_byte"], trained.steps

    def from_scratch(self, name: str, *methods: dict, **shape: int) -> Arm:
        return self._scored(name, self._train(name, {"methods": list(methods), "model": shape}))

    def after_training(self, name: str, method: dict) -> Arm:
        dense = self._train("unpruned", {"steps": STEPS - RECOVERY_STEPS})
        return self._scored(name, self._train(name, {"methods": [method], "steps": RECOVERY_STEPS}, dense))

    def small(self, name: str, sparsity: float) -> Arm:
        return self.from_scratch(name, **small_shape(self._width, sparsity))


def magnitude(trial: Trial) -> Iterator[Arm]:
    arms = Arms(trial, NARROW)
    yield arms.from_scratch("dense")
    for sparsity in SPARSITIES:
        goal = {"sparsity": sparsity}
        yield arms.from_scratch(f"gradual {sparsity}", {"kind": "gradual_magnitude"} | RAMP | goal)
        yield arms.after_training(f"one-shot {sparsity}", AT_ONCE | goal)
        yield arms.small(f"small {sparsity}", sparsity)


def l0_projection(trial: Trial) -> Iterator[Arm]:
    for optimizer in RATES:
        arms, method = Arms(trial, NARROW, optimizer), {"kind": "l0_projection", "sparsity": 0.9}
        yield arms.from_scratch(f"l0 new, {optimizer}", method)
        yield arms.after_training(f"l0 trained, {optimizer}", method)
        yield arms.after_training(f"one-shot, {optimizer}", AT_ONCE | {"sparsity": 0.9})


def gates(trial: Trial) -> Iterator[Arm]:
    arms, goal = Arms(trial, WIDE), {"sparsity": GATED_SPARSITY}
    yield from (arms.from_scratch(name, method | goal) for name, method in GATES.items())
    yield arms.after_training("one-shot SVD", {"kind": "gradual_gates", "factorize": True, "end": 0} | goal)
    yield arms.small("small", GATED_SPARSITY)


def calibrated(trial: Trial) -> Iterator[Arm]:
    """The seed draws the calibration text, and nothing is trained."""
    data = trial.bench.data / "wikitext-2-raw"
    methods = {name: {"kind": "calibrated_pruning", "algorithm": name} for name in ALGORITHMS}
    for name, method in {"dense": None, "magnitude": AT_ONCE, **methods}.items():
        model = PRETRAINED
        if method is not None:
            stage = {
                "name": "model",
                "model": PRETRAINED,
                "methods": [method | {"sparsity": 0.5}],
                "steps": 0,
            }
            recipe = {
                "data": {"context": 512},
                "stages": [stage],
                "report": {"max_tokens": 128, "quick": True},
            }
            model = (trial.train if name in methods else trial.shared)(name, recipe, data).run.folder
        yield name, pretrained_score(model, data / f"{trial.bench.split}.txt"), 0


@functools.cache
def pretrained_score(model: str | Path, text: Path) -> float:
    return parelm.evaluate(model, text, context=512, max_tokens=4096).bits_per_byte


class Control(NamedTuple):
    """For a pruning recipe as it ships: dense training, pruning in one shot, and recovery, for as many steps in all."""

    data: str
    dense: dict[str, float]  # The length of its dense training.
    method: str
    lr: float  # Of Muon, in recovery.
    minutes: float


CONTROLS = {
    "l0-projection": Control("wikitext-2", {"steps": 700}, "gradual_magnitude", 4e-3, 8),
    "xl-agp": Control("wikitext-2", {"steps": 910}, "gradual_magnitude", 4e-3, 10),
    "flop-char": Control("enwik8-head", {"epochs": 2}, "gradual_gates", 2e-3, 40),
    "flop-word": Control("wikitext-2", {"epochs": 1}, "gradual_gates", 3e-3, 16),
}


def recipe_and_control(name: str, trial: Trial) -> Iterator[Arm]:
    """The seeds of a FLOP recipe share the dense run. enwik8's head has no test split, so its end is scored."""
    recipe, control, keys = (
        builtin(name),
        CONTROLS[name],
        {"report.max_tokens": 50_000, "validation.max_tokens": 4096},
    )
    data, train = (
        trial.prepared(name, recipe, control.data),
        trial.shared if name.startswith("flop") else trial.train,
    )
    pruned = trial.train("recipe", recipe, data, keys)
    dense = train("dense", recipe, data, keys | {"methods": []} | control.dense)
    at_once = {"kind": control.method, "sparsity": recipe["stages"][0]["methods"][0]["sparsity"], "end": 0}
    keys |= {
        "methods": [at_once],
        "steps": pruned.steps - dense.steps,
        "optimizer": {"kind": "muon", "lr": control.lr},
    }
    for arm, trained in {
        name: pruned,
        "one-shot": trial.train("one-shot", recipe, data, keys, start=dense),
    }.items():
        yield arm, trained.row.get(trial.bench.split, trained.row["valid"])["bits_per_byte"], trained.steps


def as_it_ships(name: str, bench: Bench) -> None:
    bench.judge(*over_seeds(functools.partial(recipe_and_control, name), bench).beats(name, "one-shot"))
    if name == "flop-char":
        folders = Trial(0, bench).folder("dense"), Trial(bench.seeds[0], bench).folder("recipe")
        whole, pruned = measure_speeds(list(map(open_runtime, folders)), rounds=21)
        bench.at_least("times as fast on a prompt", pruned.prompt.median / whole.prompt.median, 2)
        bench.at_least("times as fast in decoding", pruned.decode.median / whole.decode.median, 2)


CASES = {
    "magnitude": paired(
        magnitude,
        [
            (f"gradual {share}", f"{control} {share}")
            for share in SPARSITIES
            for control in ("one-shot", "small")
        ],
        10,
    ),
    "l0-projection": paired(
        l0_projection,
        [(f"l0 {model}, {kind}", f"one-shot, {kind}") for kind in RATES for model in ("new", "trained")],
        8,
    ),
    "gates": paired(
        gates,
        [
            *((name, control) for name in GATES for control in ("one-shot SVD", "small")),
            ("gradual_gates", "gradual_gates, factorized"),
            ("hard_concrete", "hard_concrete, free"),
        ],
        27,
    ),
    "calibrated-pruning": paired(calibrated, [(name, "magnitude") for name in ALGORITHMS], 12),
    **{
        f"recipe-{name}": Case(functools.partial(as_it_ships, name), control.minutes)
        for name, control in CONTROLS.items()
    },
}
