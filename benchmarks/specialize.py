"""SmolLM2-135M made small for one domain, beside the original fine-tuned and a model from scratch, in equal time."""

from pathlib import Path

import llama_cpp

import parelm
from parelm.evaluation.speed import measure_speeds
from parelm.runtimes.llamacpp import LlamaRuntime

from passages import bits_per_byte
from targets import arguments, at_least, at_most, finish, rows_of, timed

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
MINUTES = 30
# By megabytes: the most bits per byte, and the least speeds in decoding and in prompts, beside the original in Q4_0.
DIALOGUE_TARGETS = {9: (0.70, 8, 6), 20: (0.65, 3, 1)}
NO_WORSE_THAN_Q4_0 = 1.09, 1, 1
SHAKESPEARE_MEGABYTES, SHAKESPEARE_HELD_OUT = 27, 0.1
PLOTTED_MINUTES = {3: 20, 9: 10, 20: MINUTES, 40: MINUTES}  # By megabytes.
SHORT_CHARACTERS, SHORT_TEST = 60_000, slice(100_000, 130_000)
SCRATCH = {"kind": "transformer", "layers": 8, "width": 256, "heads": 4}  # It fits in 9 MB at 8 bits.


def control(name: str, data: Path) -> dict:
    """The original stays in float16. The new model is primed, trained with Muon and quantized."""
    stage = {"name": name, "minutes": MINUTES - 2, "batch_size": 2, "fresh_starts": 0.5}
    if name == "fine-tuned":
        tokenizer = {"kind": "model"}
        validation = {"every": "100%", "max_tokens": 1025}
        stages = [stage | {"model": SMOLLM, "optimizer": {"lr": 4e-4}, "validation": validation}]
    else:
        tokenizer = {"kind": "bpe", "vocab_size": 4096}
        validation = {"every": "10%", "max_tokens": 8193}
        stages = [
            stage | {"model": SCRATCH, "short_windows": 0.75, "validation": validation},
            {
                "name": "quantize",
                "methods": [{"kind": "gptq", "size": "8.8MB"}],
                "steps": 0,
                "fresh_starts": 0.5,
            },
        ]
    return {
        "data": {"path": str(data.resolve()), "context": 512, "tokenizer": tokenizer},
        "stages": stages,
        "export": "gguf",
        "report": {"max_tokens": validation["max_tokens"], "speed": False},
    }


def original(out: Path) -> Path:
    if not (path := out / "original-f16.gguf").exists():
        parelm.export(SMOLLM, path)
    return path


def stock_q4_0(out: Path) -> Path:
    quantized, settings = out / "original-q4_0.gguf", llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    if llama_cpp.llama_model_quantize(bytes(original(out)), bytes(quantized), settings):
        raise SystemExit("llama.cpp could not quantize the original")
    return quantized


def specialist(data: Path, megabytes: int, out: Path, minutes: float = MINUTES, **options: str) -> Path:
    with timed():
        run = parelm.shrink(
            SMOLLM, data=data, size=f"{megabytes}MB", specialize=True, minutes=minutes, out=out, **options
        )
    rows_of(run)
    return run.folder / "model.gguf"


def dialogue(data: Path, megabytes: int, out: Path) -> list[bool]:
    """Speeds are in bytes of the text, since the tokenizers differ."""
    file, text = (
        specialist(data, megabytes, out / f"dialogue-{megabytes}", PLOTTED_MINUTES[megabytes]),
        data / "test.txt",
    )
    runtimes = [LlamaRuntime(file), LlamaRuntime(stock_q4_0(out))]
    ours, theirs = measure_speeds(runtimes, rounds=9)
    our_tokens, their_tokens = (len(runtime.codec.encode(text.read_text("utf-8"))) for runtime in runtimes)
    longer, (bits, decoding, prompts) = (
        their_tokens / our_tokens,
        DIALOGUE_TARGETS.get(megabytes, NO_WORSE_THAN_Q4_0),
    )
    return [
        at_most("MB", file.stat().st_size / 1e6, megabytes),
        at_most("bits per byte", bits_per_byte(file, text), bits),
        at_least(
            "times as fast as Q4_0 in decoding", longer * ours.decode.median / theirs.decode.median, decoding
        ),
        at_least(
            "times as fast as Q4_0 in prompts", longer * ours.prompt.median / theirs.prompt.median, prompts
        ),
    ]


def shakespeare(source: Path, out: Path) -> list[bool]:
    text, train, test = source.read_text("utf-8"), out / "shakespeare.txt", out / "shakespeare-end.txt"
    end = round((1 - SHAKESPEARE_HELD_OUT) * len(text))
    out.mkdir(parents=True, exist_ok=True)
    train.write_text(text[:end], "utf-8")
    test.write_text(text[end:], "utf-8")
    file = specialist(train, SHAKESPEARE_MEGABYTES, out / "shakespeare")
    return [
        at_most("MB", file.stat().st_size / 1e6, SHAKESPEARE_MEGABYTES),
        at_most("bits per byte", bits_per_byte(file, test), round(bits_per_byte(original(out), test), 4)),
    ]


def short_text(source: Path, out: Path) -> None:
    """Eight minutes on one core pay for a teacher. Five do not, and show what replay costs."""
    text, folder = source.read_text("utf-8"), out / "short-text"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.txt").write_text(text[:SHORT_CHARACTERS], "utf-8")
    (folder / "valid.txt").write_text(text[SHORT_TEST], "utf-8")
    for name, minutes, options in (("taught", 8, {}), ("plain", 5, {}), ("replayed", 5, {"replay": "30%"})):
        file = specialist(folder, 9, out / name, minutes, **options)
        print(f"{name}: {bits_per_byte(file, folder / 'valid.txt'):.4f} bits per byte")


def main() -> None:
    sizes = {f"dialogue-{megabytes}": megabytes for megabytes in PLOTTED_MINUTES}
    args = arguments(__doc__, "specialize", [*sizes, "shakespeare", "short", "fine-tuned", "scratch"])
    data, verdicts = args.data / "sgd/text", []
    for name in args.cases:
        if name in sizes:
            verdicts += dialogue(data, sizes[name], args.out)
            continue
        if name == "shakespeare":
            verdicts += shakespeare(args.data / "tinyshakespeare/input.txt", args.out)
            continue
        if name == "short":
            short_text(args.data / "tinyshakespeare/input.txt", args.out)
            continue
        run = parelm.train(control(name, data), out=args.out / name)
        rows_of(run)
        file = run.folder / "model.gguf"
        score = bits_per_byte(file, data / "test.txt")
        print(f"{name}: {file.stat().st_size / 1e6:.1f} MB, {score:.4f} bits per byte")
    finish(*verdicts)


if __name__ == "__main__":
    main()
