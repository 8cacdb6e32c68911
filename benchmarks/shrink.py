"""`shrink` on three pretrained models, against the best file of each size from llama.cpp's own quantizer."""

from pathlib import Path
from typing import NamedTuple

import parelm
from parelm.evaluation.speed import measure_speeds
from parelm.runtimes.llamacpp import LlamaRuntime

from passages import bits_per_byte, divergences
from quantizing import peers_file
from targets import arguments, at_least, at_most, finish, rows_of, timed

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
TEXTS = {"WikiText": "wikitext-2-raw/test.txt", "Shakespeare": "tinyshakespeare/input.txt"}


class Case(NamedTuple):
    model: str
    megabytes: int
    targets: dict[str, float]  # Bits per byte. Each is below that of llama.cpp's best type near that size.


CASES = {
    "smollm-92": Case(SMOLLM, 92, {"WikiText": 1.127, "Shakespeare": 1.504}),
    "smollm-78": Case(SMOLLM, 78, {"WikiText": 1.141, "Shakespeare": 1.538}),
    "distilgpt2-61": Case("distilbert/distilgpt2", 61, {"WikiText": 1.363, "Shakespeare": 1.956}),
}


def pythia(data: Path, out: Path) -> list[bool]:
    """At the size of llama.cpp's calibrated IQ4_XS file, against that file's KL divergence."""
    model, size, peers_divergence = "EleutherAI/pythia-160m", 99_571_648, 0.2196
    with timed():
        rows_of(parelm.shrink(model, data=data / "wikitext-2-raw/valid.txt", size=size, out=out / "run"))
    if not (original := out / "f16.gguf").exists():
        parelm.export(model, original)
    (found,) = divergences([out / "run/model.gguf"], original, data / TEXTS["WikiText"])
    return [at_most(f"pythia: KL divergence of {found:.4f}, over llama.cpp's", found / peers_divergence, 0.6)]


def for_speed(data: Path, out: Path) -> list[bool]:
    """`--prefer speed` in 85 MB, against llama.cpp's calibrated Q4_0 of 92."""
    text = data / "wikitext-2-raw/valid.txt"
    rows_of(parelm.shrink(SMOLLM, data=text, size="85MB", prefer="speed", out=out / "run"))
    original, peer, _ = peers_file(SMOLLM, ("Q4_0",), text, out)
    files = [out / "run/model.gguf", peer]
    ours, theirs = (speed.decode.median for speed in measure_speeds(list(map(LlamaRuntime, files)), rounds=9))
    our_kl, their_kl = divergences(files, original, data / TEXTS["WikiText"])
    return [
        at_least(f"speed: {ours:.1f} tokens a second, over Q4_0's {theirs:.1f}", ours / theirs, 1),
        at_most(f"speed: KL divergence of {our_kl:.4f}, over Q4_0's {their_kl:.4f}", our_kl / their_kl, 0.5),
    ]


def main() -> None:
    others = {"pythia": pythia, "speed": for_speed}
    args = arguments(__doc__, "shrink", [*CASES, *others])
    verdicts = []
    for name in args.cases:
        if name in others:
            verdicts += others[name](args.data, args.out / name)
            continue
        model, megabytes, targets = CASES[name]
        text, out = args.data / "wikitext-2-raw/valid.txt", args.out / name
        with timed():
            rows_of(parelm.shrink(model, data=text, size=f"{megabytes}MB", out=out))
        file = out / "model.gguf"
        verdicts.append(at_most(f"{name}: MB", file.stat().st_size / 1e6, megabytes))
        for title, target in targets.items():
            verdicts.append(
                at_most(f"{name}: {title}", bits_per_byte(file, args.data / TEXTS[title]), target)
            )
    finish(*verdicts)


if __name__ == "__main__":
    main()
