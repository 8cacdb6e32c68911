"""ARC-Easy through lm-evaluation-harness: some models' accuracies, and the original's beside the harness's own `hf`."""

import argparse
import json
import tempfile
from pathlib import Path

import lm_eval.tasks

import parelm.harness  # noqa: F401
from parelm.data.collate import evenly

from targets import at_most, finish

SMOLLM = "HuggingFaceTB/SmolLM2-135M"


def verdicts(kind: str, source: str, questions: list[str]) -> list[bool]:
    """Whether the likeliest choice is the right one, for each question."""
    with tempfile.TemporaryDirectory(prefix="parelm-") as scratch:
        (path := Path(scratch) / "questions.jsonl").write_text("\n".join(questions), "utf-8")
        task = {
            "task": "arc",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(path)}, "cache_dir": scratch},
            "test_split": "test",
            "output_type": "multiple_choice",
            "doc_to_text": "{{query}}\nAnswer:",
            "doc_to_choice": "choices",
            "doc_to_target": "gold",
            "metric_list": [{"metric": "acc"}],
        }
        found = lm_eval.simple_evaluate(
            kind,
            {"pretrained": source} | ({"dtype": "float32"} if kind == "hf" else {}),
            [task],
            device="cpu",
            bootstrap_iters=0,
            task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
        )
    return [bool(row["acc"]) for row in sorted(found["samples"]["arc"], key=lambda row: row["doc_id"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="folders or files; without any, the original beside `hf`")
    parser.add_argument("--data", type=Path, required=True, help="the data sets' folder")
    parser.add_argument("--questions", type=int, default=2376, help="evenly spaced")
    args = parser.parse_args()
    lines = (args.data / "arc-easy/test.jsonl").read_text("utf-8").strip().split("\n")
    questions = [lines[index] for index in evenly(range(len(lines)), args.questions)]
    subjects = [("parelm", model) for model in args.models] or [("parelm", SMOLLM), ("hf", SMOLLM)]
    results = [verdicts(kind, source, questions) for kind, source in subjects]
    for (kind, source), right in zip(subjects, results, strict=True):
        differing = sum(one != first for one, first in zip(right, results[0], strict=True))
        print(
            json.dumps(
                {"model": source, "by": kind, "accuracy": sum(right) / len(right), "differing": differing}
            )
        )
    if not args.models:
        finish(at_most("points off `hf`", 100 * abs(sum(results[0]) - sum(results[1])) / len(questions), 0.3))


if __name__ == "__main__":
    main()
