"""SmolLM2-135M in 20 MB for one domain, beside the original fine-tuned and a model from scratch, in equal time."""

import json
from pathlib import Path

import llama_cpp
from transformers import AutoConfig

import parelm
from parelm.evaluation.speed import measure_speeds
from parelm.runtimes.llamacpp import LlamaRuntime

from passages import bits_per_byte
from targets import arguments, at_least, at_most, finish, rows_of, timed

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
MINUTES = 25
CUT_SHAPE = {"num_hidden_layers": 11, "intermediate_size": 448}  # What `shrink` keeps, on two cores.


def control(name: str, data: Path) -> dict:
    """It trains for all the minutes that `shrink` had for everything, and stays in float16."""
    if name == "fine-tuned":
        model, trim, lr = SMOLLM, None, 4e-4
    else:
        settings = AutoConfig.from_pretrained(SMOLLM).to_dict() | CUT_SHAPE | {"initializer_range": 0.02}
        del settings["vocab_size"]
        model, trim, lr = {"kind": "huggingface", "config": json.loads(json.dumps(settings))}, "used", 1e-3
    stage = {
        "name": name,
        "model": model,
        "optimizer": {"kind": "adamw", "lr": lr},
        "minutes": MINUTES,
        "batch_size": 2,
        "fresh_starts": 0.5,
        "validation": {"every": "100%", "max_tokens": 1025},
    }
    tokenizer = {"kind": "model", "source": SMOLLM, "trim": trim}
    return {
        "data": {"path": str(data.resolve()), "context": 512, "tokenizer": tokenizer},
        "stages": [stage],
        "export": "gguf",
        "checkpoint": {"minutes": None},
        "report": {"max_tokens": 1025, "speed": False},
    }


def stock_q4_0(out: Path) -> Path:
    whole, quantized = out / "original-f16.gguf", out / "original-q4_0.gguf"
    if not whole.exists():
        parelm.export(SMOLLM, whole)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    if llama_cpp.llama_model_quantize(bytes(whole), bytes(quantized), settings):
        raise SystemExit("llama.cpp could not quantize the original")
    return quantized


def specialized(data: Path, out: Path) -> list[bool]:
    with timed():
        run = parelm.shrink(
            SMOLLM, data=data, size="20MB", specialize=True, minutes=MINUTES, out=out / "specialized"
        )
    rows_of(run)
    file = run.folder / "model.gguf"
    ours, theirs = measure_speeds([LlamaRuntime(file), LlamaRuntime(stock_q4_0(out))], rounds=9)
    print(f"Decoding: {ours.decode.median:.0f} tokens/s, and the original in Q4_0 {theirs.decode.median:.0f}")
    return [
        at_most("MB", file.stat().st_size / 1e6, 20),
        at_most("bits per byte", bits_per_byte(file, data / "test.txt"), 0.80),
        at_least("times as fast as Q4_0 in decoding", ours.decode.median / theirs.decode.median, 3),
    ]


def main() -> None:
    args = arguments(__doc__, "specialize", ["specialized", "fine-tuned", "scratch"])
    data, verdicts = args.data / "sgd/text", []
    for name in args.cases:
        if name == "specialized":
            verdicts += specialized(data, args.out)
            continue
        run = parelm.train(control(name, data), out=args.out / name)
        rows_of(run)
        file = run.folder / "model.gguf"
        score = bits_per_byte(file, data / "test.txt")
        print(f"{name}: {file.stat().st_size / 1e6:.1f} MB, {score:.4f} bits per byte")
    finish(*verdicts)


if __name__ == "__main__":
    main()
