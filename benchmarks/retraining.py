"""Ways to prune SmolLM2-135M to about 12M parameters and retrain it on dialogue, at equal minutes of training."""

import time

import parelm

from targets import arguments

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
MINUTES, FIRST_SHARE = 3.6, 0.35  # A plan of two stages gives the first that share.
SCORED_TOKENS, PRUNING_TOKENS = 8193, 6144
WHOLE = {"layers": 30, "heads": 9, "ffn": 1536, "width": 576}
FINAL = {"layers": 10, "heads": 4, "ffn": 1024, "width": 256}
DEEPER = FINAL | {"layers": 13, "ffn": 736}
HALFWAY = {"layers": 17, "heads": 6, "ffn": 1024, "width": 384}
OPTIMIZER = {"kind": "adamw", "lr": 0.017, "relative": True}


def cut(shape: dict, before: dict = WHOLE) -> dict:
    shares = {key: 1.0001 * (1 - shape[key] / before[key]) for key in shape}
    return {"kind": "structured", **shares, "tokens": PRUNING_TOKENS}


def stage(name: str, share: float, *methods: dict, **keys: object) -> dict:
    return {
        "name": name,
        "methods": list(methods),
        "minutes": share * MINUTES,
        "batch_size": 1,
        "optimizer": OPTIMIZER,
        "precondition": 16,
        "short_windows": 0.75,
        "fresh_starts": 0.5,
        "validation": {"every": "100%", "max_tokens": 513, "keep_best": False},
    } | keys


def plans() -> dict[str, list[dict]]:
    rest, held = 1 - FIRST_SHARE, {"kind": "constant"}
    # On the inputs of the FFN's last layer, a gate stands for a channel.
    gates = {"kind": "hard_concrete", "targets": ["*.down_proj"], "sparsity": 1 / 3, "end": "70%"}
    tuning = {"optimizer": OPTIMIZER | {"lr": 1e-3}, "precondition": 0}
    taught = {"kind": "distill", "teacher": "teacher", "weight": 0.5}
    four_bits = {"bits": 4, "embedding_bits": 4}
    rounding = {"name": "quantize", "methods": [{"kind": "gptq", **four_bits}], "steps": 0}
    return {
        "one-shot": [stage("prune", 1, cut(FINAL)), rounding],
        "deeper": [stage("prune", 1, cut(DEEPER))],
        "muon": [stage("prune", 1, cut(FINAL), optimizer=OPTIMIZER | {"kind": "muon"})],
        "stepwise": [
            stage("halfway", FIRST_SHARE, cut(HALFWAY), optimizer=OPTIMIZER | {"lr": 0.01}),
            stage("prune", rest, cut(FINAL, HALFWAY)),
        ],
        "gates": [
            stage("gated", FIRST_SHARE, cut(FINAL | {"ffn": WHOLE["ffn"]}), gates, schedule=held),
            stage("prune", rest),
        ],
        "teacher": [
            stage("teacher", FIRST_SHARE, **tuning),
            stage("prune", rest, cut(FINAL), objective=taught),
        ],
        "qat": [
            stage("prune", 0.8, cut(FINAL), schedule={"kind": "linear", "decay": "120%"}),
            stage(
                "quantize",
                0.2,
                {"kind": "qat", **four_bits},
                optimizer=OPTIMIZER | {"lr": 0.2 * OPTIMIZER["lr"]},
            ),
        ],
    }


def main() -> None:
    args = arguments(__doc__, "retraining", list(plans()))
    text = args.data / "sgd/text"
    data = {"path": str(text / "train.txt"), "valid": str(text / "valid.txt"), "context": 512}
    for name in args.cases:
        stages, began = plans()[name], time.perf_counter()
        stages[0]["model"] = SMOLLM
        recipe = {
            "data": data | {"tokenizer": {"kind": "model", "trim": 4600, "learn": 900}},
            "stages": stages,
            "report": {"max_tokens": SCORED_TOKENS, "speed": False, "other_text": False},
        }
        run = parelm.train(recipe, out=args.out / name)
        scores = ", ".join(
            f"{row['name']} {row['valid']['bits_per_byte']:.4f}" for row in run.report["stages"]
        )
        print(
            f"{name}: {scores} bits per byte, in {(time.perf_counter() - began) / 60:.1f} minutes", flush=True
        )


if __name__ == "__main__":
    main()
