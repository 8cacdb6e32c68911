"""A small Transformer with and without priming, for equal steps, on three kinds of text."""

import parelm

from targets import arguments, at_most, finish

TEXTS = ["wikitext-2", "sgd/text", "enwik8-head"]
SETTINGS = {
    "model": {"kind": "transformer", "layers": 3, "width": 128, "heads": 4},
    "data.tokenizer.vocab_size": 1024,
    "data.context": 128,
    "steps": 400,
    "validation": {"every": "100%", "max_tokens": 4096},
    "report": {"max_tokens": 100_000, "speed": False},
}


def main() -> None:
    args, verdicts = arguments(__doc__, "priming", TEXTS), []
    for text in args.cases:
        runs = (
            parelm.train(
                "lm", SETTINGS | {"prime": primed}, data=args.data / text, out=args.out / f"{text}-{primed}"
            )
            for primed in (True, False)
        )
        stages = (run.report["stages"][0] for run in runs)
        primed, plain = (stage.get("test", stage["valid"])["loss"] for stage in stages)
        verdicts.append(at_most(f"{text}: the loss when primed", primed, round(plain, 4)))
    finish(*verdicts)


if __name__ == "__main__":
    main()
