"""`micronet` on WikiText-2: what the cache gains, and what compression costs, on the whole test split."""

import parelm

from targets import arguments, at_least, at_most, finish, rows_of


def main() -> None:
    args = arguments(__doc__, "micronet")
    overrides = ["report.max_tokens=all", *args.overrides]
    rows = rows_of(parelm.train("micronet", overrides, data=args.data / "wikitext-2", out=args.out))
    perplexity = {name: row["test"]["perplexity"] for name, row in rows.items()}
    finish(
        at_least(
            "the cache lowers perplexity by, in %",
            100 * (1 - perplexity["cache"] / perplexity["adaptive"]),
            12,
        ),
        at_least(
            "times smaller than the float32 student",
            rows["distilled"]["bytes"] / rows["quantized"]["bytes"],
            6,
        ),
        at_most(
            "more perplexity than it, in %", 100 * (perplexity["quantized"] / perplexity["distilled"] - 1), 5
        ),
    )


if __name__ == "__main__":
    main()
