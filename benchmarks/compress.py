"""`compress` on WikiText-2, beside a student with no teacher, and one that has the pruned shape from the start."""

import parelm
from parelm.recipes.loading import load_recipe

from targets import arguments, at_least, at_most, finish, rows_of, timed


def main() -> None:
    args = arguments(__doc__, "compress")
    with timed():
        run = parelm.train(
            "compress", args.overrides, data=args.data / "wikitext-2", out=args.out / "distilled"
        )
    rows = rows_of(run)
    teacher, student, final = rows["teacher"], rows["student"], rows["model.gguf"]

    recipe = load_recipe(run.folder / "recipe.yaml").model_dump(mode="json")
    _, stage, pruning, _ = recipe["stages"]
    recipe["report"]["max_tokens"] = max(teacher[split]["tokens"] for split in ("valid", "test")) + 1
    narrow = {
        "model": stage["model"] | {"ffn_width": parelm.load(run).model.config.ffn_width},
        "objective": stage["objective"] | {"teacher": str(run.folder / "stages/teacher")},
        "steps": stage["steps"] + pruning["steps"],
    }
    for name, changes in {"no-teacher": {"objective": "causal"}, "narrow": narrow}.items():
        rows_of(parelm.train(recipe | {"stages": [stage | changes], "export": []}, out=args.out / name))

    def percent_above(row: dict) -> float:
        return 100 * (final["test"]["bits_per_byte"] / row["test"]["bits_per_byte"] - 1)

    finish(
        at_least("times smaller than the teacher", teacher["bytes"] / final["bytes"], 10),
        at_least("times as fast in decoding", run.report["overall"]["decode_ratio"], 10),
        at_most("bits per byte above the teacher's, in %", percent_above(teacher), 12),
        at_most("bits per byte above the float student's, in %", percent_above(student), 5),
    )


if __name__ == "__main__":
    main()
