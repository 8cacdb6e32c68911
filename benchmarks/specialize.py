"""SmolLM2-135M in 20 MB for one domain, beside the original fine-tuned and a model from scratch, in equal time."""

from pathlib import Path

import llama_cpp

import parelm
from parelm.evaluation.llamacpp import LlamaRuntime
from parelm.evaluation.speed import measure_speeds
from parelm.recipes.loading import load_recipe

from passages import bits_per_byte
from targets import arguments, at_least, at_most, finish, rows_of, timed

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
MINUTES = 25
QUICK_REPORT = {"max_tokens": 1025, "speed": False}


def controls(run: parelm.Run) -> dict[str, dict]:
    """Each trains for all the minutes that `shrink` had for everything, and stays in float16."""
    planned = load_recipe(run.folder / "recipe.yaml").model_dump(mode="json")
    shape = parelm.load(run).model.config.config
    same_shape = {"kind": "huggingface", "config": shape | {"initializer_range": 0.02}}
    training = {
        "minutes": MINUTES,
        "batch_size": 2,
        "fresh_starts": 0.5,
        "validation": {"every": "100%", "max_tokens": 1025},
    }
    tokenizer = {"kind": "model", "source": str(run.folder)}
    stages = {
        "fine-tuned": ({"kind": "model"}, {"model": SMOLLM, "optimizer": {"kind": "adamw", "lr": 4e-4}}),
        "scratch": (tokenizer, {"model": same_shape, "optimizer": {"kind": "adamw", "lr": 1e-3}}),
    }
    return {
        name: {
            "data": planned["data"] | {"tokenizer": words},
            "stages": [{"name": name, **stage, **training}],
            "export": "gguf",
            "checkpoint": {"minutes": None},
            "report": QUICK_REPORT,
        }
        for name, (words, stage) in stages.items()
    }


def stock_q4_0(out: Path) -> Path:
    whole, rounded = out / "original-f16.gguf", out / "original-q4_0.gguf"
    if not whole.exists():
        parelm.export(SMOLLM, whole)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    if llama_cpp.llama_model_quantize(bytes(whole), bytes(rounded), settings):
        raise SystemExit("llama.cpp could not quantize the original")
    return rounded


def main() -> None:
    args = arguments(__doc__, "specialize", ["specialized", "fine-tuned", "scratch"])
    data, out = args.data / "sgd/text", args.out / "specialized"
    with timed():
        run = parelm.shrink(SMOLLM, data=data, size="20MB", specialize=True, minutes=MINUTES, out=out)
    rows_of(run)
    file, verdicts = out / "model.gguf", []
    if "specialized" in args.cases:
        ours, theirs = measure_speeds([LlamaRuntime(file), LlamaRuntime(stock_q4_0(args.out))], rounds=9)
        print(
            f"Decoding: {ours.decode.median:.0f} tokens/s, and the original in Q4_0 {theirs.decode.median:.0f}"
        )
        verdicts += [
            at_most("MB", file.stat().st_size / 1e6, 20),
            at_most("bits per byte", bits_per_byte(file, data / "test.txt"), 0.80),
            at_least("times as fast as Q4_0 in decoding", ours.decode.median / theirs.decode.median, 3),
        ]
    for name, recipe in controls(run).items():
        if name in args.cases:
            file = parelm.train(recipe, out=args.out / name).folder / "model.gguf"
            score = bits_per_byte(file, data / "test.txt")
            print(f"{name}: {file.stat().st_size / 1e6:.1f} MB, {score:.4f} bits per byte")
    finish(*verdicts)


if __name__ == "__main__":
    main()
