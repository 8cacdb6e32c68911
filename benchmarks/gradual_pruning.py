"""Pruning and gating during one training run, against one-shot pruning and a dense model of the final size.

The score is bits per byte on WikiText-2, of whose 11 MB a run reads a ninth, once.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch

import parelm

from paired import Trained, Trial, over_seeds, paired_arguments
from targets import finish

SPARSITIES = (0.5, 0.7, 0.9)
STEPS, RECOVERY_STEPS = 1200, 360
RECOVERY = {
    "optimizer": {"kind": "muon", "lr": 4e-3}
}  # A trained model's default rate would flatter the methods.
LAYERS, WIDTH, FFN_WIDTH, HEADS = 2, 64, 192, 2
GRADUAL = {
    "magnitude": {"kind": "gradual_magnitude", "start": "10%", "end": "60%"},
    "gradual_gates": {"kind": "gradual_gates", "start": "10%", "end": "60%"},
    "hard_concrete": {"kind": "hard_concrete", "start": "10%", "end": "60%", "initial_drop": 0.01}
    | {"temperature": 0.3, "optimizer": {"lr": 0.1}},
}
_BY_SVD = {"kind": "gradual_gates", "factorize": True, "end": 0}
ONE_SHOT = {
    "magnitude": {"kind": "gradual_magnitude", "end": 0},
    "gradual_gates": _BY_SVD,
    "hard_concrete": _BY_SVD,
}


def recipe(steps: int, method: dict | None = None, width: int = WIDTH, ffn_width: int = FFN_WIDTH) -> dict:
    model = {"kind": "transformer", "layers": LAYERS, "width": width, "ffn_width": ffn_width, "heads": HEADS}
    stage: dict[str, Any] = {
        "name": "model",
        "model": model,
        "steps": steps,
        "batch_size": 16,
        "prime": False,
    }
    return {
        "data": {"tokenizer": "byte", "context": 64},
        "stages": [
            stage
            | {"methods": [method] if method else [], "validation": {"every": "100%", "max_tokens": 4096}}
        ],
        "report": {"max_tokens": 100_000},
    }


def nonzero_parameters(trained: Trained) -> int:
    return sum(int(torch.count_nonzero(tensor)) for tensor in parelm.load(trained.run).model.parameters())


def dense_shape(parameters: float, vocab_size: int) -> dict[str, int]:
    """Of the same depth and about the same proportions. The FFN's width makes up the count."""

    def ffn_width(width: int) -> int:
        return round(((parameters - vocab_size * width) / LAYERS - 4 * width**2) / (3 * width))

    widths = range(2 * HEADS, WIDTH + 1, 2 * HEADS)
    width = min(widths, key=lambda width: abs(ffn_width(width) / width - FFN_WIDTH / WIDTH))
    return {"width": width, "ffn_width": ffn_width(width)}


def experiment(methods: list[str], trial: Trial) -> Iterator[tuple[str, float, int]]:
    train = functools.partial(trial.train, data=trial.prepared("bytes", recipe(STEPS), "wikitext-2"))

    def scored(arm: str, trained: Trained) -> tuple[str, float, int]:
        print(f"{arm} has {nonzero_parameters(trained):,} parameters")
        return arm, trained.row[trial.args.split]["bits_per_byte"], trained.steps

    yield scored("dense", train("dense", recipe(STEPS)))
    unpruned = train("unpruned", recipe(STEPS - RECOVERY_STEPS))
    vocab_size = parelm.load(unpruned.run).model.vocab_size
    for sparsity in SPARSITIES:
        kept = vocab_size * WIDTH + (1 - sparsity) * LAYERS * WIDTH * (4 * WIDTH + 3 * FFN_WIDTH)
        small = recipe(STEPS, **dense_shape(kept, vocab_size))
        yield scored(f"small {sparsity}", train(f"small-{sparsity}", small))
        for name in methods:
            gradual, at_once = (table[name] | {"sparsity": sparsity} for table in (GRADUAL, ONE_SHOT))
            yield scored(f"{name} {sparsity}", train(f"{name}-{sparsity}", recipe(STEPS, gradual)))
            recovered = train(
                f"one-shot-{at_once['kind']}-{sparsity}",
                recipe(RECOVERY_STEPS, at_once),
                overrides=RECOVERY,
                start=unpruned,
            )
            yield scored(f"one-shot {name} {sparsity}", recovered)


def main() -> None:
    args = paired_arguments(__doc__, "gradual-pruning", list(GRADUAL))
    scores, verdicts = over_seeds(functools.partial(experiment, args.cases), args), []
    for name in args.cases:
        for sparsity in SPARSITIES:
            for control in (f"one-shot {name}", "small"):
                verdicts.append(scores.beats(f"{name} {sparsity}", f"{control} {sparsity}"))
    finish(*verdicts)


if __name__ == "__main__":
    main()
