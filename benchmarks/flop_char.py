"""`flop-char` on enwik8-head: both gates reach their target, and the compacted model is twice as fast."""

import json

import parelm
from parelm.evaluation.speed import measure_speeds
from parelm.runtimes.opening import open_runtime

from targets import arguments, at_least, at_most, finish, rows_of

METHODS = {"gradual": "gradual_gates", "hard-concrete": "hard_concrete"}
TARGET = 0.7


def main() -> None:
    args = arguments(__doc__, "flop-char")
    data = args.data / "enwik8-head"
    run = parelm.train("flop-char", args.overrides, data=data, out=args.out / "pruned")
    rows = rows_of(run)

    logged = [json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()]
    whole, *speeds = measure_speeds([open_runtime(run.folder / "stages" / name) for name in rows], rounds=21)
    verdicts = []
    for (stage, method), speed in zip(METHODS.items(), speeds, strict=True):
        # As the gates left it, before finalizing could cut it to size.
        reached = [row for row in logged if (row["stage"], row["split"]) == (stage, "train")][-1][
            f"{method}/actual_sparsity"
        ]
        verdicts += [
            at_most(f"{stage}: points from the target", 100 * abs(reached - TARGET), 2),
            at_least(f"{stage}: times as fast on a prompt", speed.prompt.median / whole.prompt.median, 2),
            at_least(f"{stage}: times as fast in decoding", speed.decode.median / whole.decode.median, 2),
        ]
    finish(*verdicts)


if __name__ == "__main__":
    main()
