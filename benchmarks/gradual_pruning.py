"""Gradual and one-shot pruning and L0 projection to 90%, from one model and in equal steps, on WikiText-2."""

import parelm

from targets import arguments, at_most, finish, rows_of

RECOVERY = {"model": "dense", "steps": 600, "batch_size": 16, "optimizer": {"kind": "muon", "lr": 5e-3}}
PRUNING = {"kind": "gradual_magnitude", "sparsity": 0.9}
RECIPE = {
    "data": {"tokenizer": {"kind": "bpe", "vocab_size": 2048}, "context": 128},
    "stages": [
        {
            "name": "dense",
            "model": {"kind": "transformer", "layers": 3, "width": 128},
            "steps": 800,
            "batch_size": 16,
        },
        {"name": "one-shot", "methods": [PRUNING | {"end": 0}], **RECOVERY},
        {"name": "gradual", "methods": [PRUNING], **RECOVERY, "compare_with": "one-shot"},
        {
            "name": "projected",
            "methods": [{"kind": "l0_projection", "sparsity": 0.9, "start": 0}],
            **RECOVERY,
        },
    ],
    "report": {"max_tokens": "all", "speed": False},
}


def main() -> None:
    args = arguments(__doc__, "gradual-pruning")
    rows = rows_of(parelm.train(RECIPE, args.overrides, data=args.data / "wikitext-2", out=args.out))
    ratio = rows["gradual"]["test"]["perplexity"] / rows["one-shot"]["test"]["perplexity"]
    finish(at_most("gradual's perplexity over one-shot's", ratio, 1))


if __name__ == "__main__":
    main()
