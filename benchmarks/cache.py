"""The neural cache on SmolLM2-135M: perplexity in short windows with and without it, and in long ones."""

import parelm

from targets import arguments, at_most, finish

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
TEXTS = {"wikitext": "wikitext-2-raw/test.txt", "dialogues": "sgd/text/test.txt"}
SETTINGS = {
    "plain": {"context": 512, "separate_windows": True},
    "cached": {"context": 512, "cache": 2000},
    "long": {"context": 2048, "separate_windows": True},
}


def main() -> None:
    args = arguments(__doc__, "cache", list(TEXTS), rounds=1)
    model, verdicts = parelm.load(SMOLLM), []
    for name in args.cases:
        found = {
            setting: parelm.evaluate(model, args.data / TEXTS[name], max_tokens=4096, **options).perplexity
            for setting, options in SETTINGS.items()
        }
        print(name, ", ".join(f"{setting} {perplexity:.2f}" for setting, perplexity in found.items()))
        verdicts.append(at_most(f"{name}: cached over plain", found["cached"] / found["plain"], 1))
    finish(*verdicts)


if __name__ == "__main__":
    main()
