"""Each laptop-sized recipe through the command, for 20 steps a stage on its real data, and then `eval` of it."""

import json
import math

from parelm.recipes.builtins import builtin_names

from targets import arguments, finish
from timing import command

DATA = {
    "shakespeare-char": "tinyshakespeare",
    "flop-char": "enwik8-head",
    "seq2seq": "tatoeba-en-de",
    "chat": "self-instruct",
    "lora": "self-instruct",
    "classify": "banking77",
    "tag": "wnut17",
    "srl": "up-english-ewt",
    "meta-parser": "ud/meta-train",
    "dialogue": "sgd/domains",
}
WITHOUT_DATA = ("multi-label", "regress", "embed", "rerank")  # None of the data sets has their fields.
BRIEF = ("report.max_tokens=2000", "validation.max_tokens=500", "report.speed=false")


def main() -> None:
    names = [name for name in builtin_names() if not name.endswith("-full") and name not in WITHOUT_DATA]
    args, verdicts = arguments(__doc__, "every-recipe", names), []
    for name in args.cases:
        data, out = args.data / DATA.get(name, "wikitext-2"), args.out / name
        run = command("train", name, *BRIEF, "--data", data, "--steps", 20, "--out", out, "--json")
        loss = json.loads(command("eval", out, "--data", data, "--max-tokens", 2000, "--json").output)["loss"]
        steps = {stage["training"]["steps"] for stage in json.loads(run.output)["stages"]}
        verdicts.append(steps - {0} == {20} and loss is not None and math.isfinite(loss))
        print(
            "met   " if verdicts[-1] else "MISSED",
            f"{name}: {run.seconds:.0f} s, and then a loss of {loss}",
            flush=True,
        )
    finish(*verdicts)


if __name__ == "__main__":
    main()
