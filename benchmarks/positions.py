"""Each scheme of positions, trained on WikiText-2 at one length and scored at four times it."""

import parelm

from targets import arguments, at_most, finish

SCHEMES = ["alibi", "t5", "shaw", "rotary", "sinusoidal", "learned", "none"]
LENGTH, TOKENS = 64, 100_000


def main() -> None:
    args = arguments(__doc__, "positions", SCHEMES)
    data, verdicts = args.data / "wikitext-2", []
    shards = args.out / "shards"
    if not shards.exists():
        parelm.prepare(data=data, out=shards)
    for scheme in args.cases:
        overrides = {
            "model": {"kind": "transformer", "layers": 2, "width": 128, "heads": 4, "positions": scheme},
            "data.context": LENGTH,
            "prime": False,  # Only rotary positions could have it.
            "steps": 500,
            "batch_size": 32,
            "validation": {"every": "100%", "max_tokens": 4096},
            "report": {"max_tokens": 4096, "speed": False},
        }
        run = parelm.train("lm", overrides, data=shards, out=args.out / scheme)
        short = parelm.evaluate(run, shards, max_tokens=TOKENS).perplexity
        if scheme == "learned":
            print(f"{scheme}: perplexity {short:.2f} at {LENGTH}, and no positions past that")
            continue
        long = parelm.evaluate(run, shards, context=4 * LENGTH, max_tokens=TOKENS).perplexity
        print(
            f"{scheme}: perplexity {short:.2f} at {LENGTH} and {long:.2f} at {4 * LENGTH} ({long / short - 1:+.1%})"
        )
        if scheme == "alibi":
            verdicts.append(at_most("ALiBi's rise in perplexity", long / short - 1, 0.02))
    finish(*verdicts)


if __name__ == "__main__":
    main()
