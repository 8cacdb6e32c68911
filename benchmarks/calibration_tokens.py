"""KL divergence against calibration tokens, from which the default is chosen. It reads no test text."""

from pathlib import Path

import parelm

from passages import divergences
from targets import arguments

MODELS = {
    "smollm": "HuggingFaceTB/SmolLM2-135M",
    "pythia": "EleutherAI/pythia-160m",
    "distilgpt2": "distilbert/distilgpt2",
}
TOKENS = (2048, 4096, 8192, 16_384, 32_768)
TEXTS = ("wikitext-2-raw/train-head.txt", "novel/excerpt.txt")
PASSAGES = 8


def curve(model: str, data: Path, out: Path) -> None:
    """At the default size, with half of the tokens self-generated."""
    recipe = parelm.shrink(model, data=data / "wikitext-2-raw/valid.txt", dry_run=True).recipe
    recipe["report"] |= {"max_tokens": 65, "speed": False, "other_text": False}
    if not (original := out / "f16.gguf").exists():
        parelm.export(model, original)
    for tokens in TOKENS:
        halves = {"methods.0.tokens": tokens // 2, "methods.0.written_tokens": tokens // 2}
        run = parelm.train(recipe, halves, out=out / str(tokens))
        found = [
            divergences([run.folder / "model.gguf"], original, data / text, PASSAGES)[0] for text in TEXTS
        ]
        print(
            f"{model}, {tokens:,} tokens: KL {found[0]:.4f} on WikiText, {found[1]:.4f} on a novel",
            flush=True,
        )


def main() -> None:
    args = arguments(__doc__, "calibration_tokens", list(MODELS))
    for name in args.cases:
        curve(MODELS[name], args.data, args.out / name)


if __name__ == "__main__":
    main()
