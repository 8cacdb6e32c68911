"""Prints a run's plan and its report."""

import json
import re
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parelm.cli.output import print_table, show
from parelm.core.files import shell_line
from parelm.core.units import format_bytes
from parelm.report.headlines import headlines
from parelm.report.summary import findings_of, table_of

if TYPE_CHECKING:
    from parelm.planner.shrink import Plan


def print_plan(plan: "Plan") -> None:
    print_table(["stage", "methods", "training"], map(_stage_row, plan.recipe["stages"]), left=3)
    show(f"\n{plan.recipe['budget']['estimate']['reason']}", end="")
    if own_text := plan.recipe["budget"]["estimate"]["own_text_tokens"]:
        use = "to replay" if plan.recipe["budget"]["replay"] else "as its data"
        show(f"\nThe model first generates {own_text:,} tokens, {use}.", end="")
    file = f"{plan.recipe['export'][0].upper()} file of {format_bytes(plan.size)}"
    show(f"\nExpect one {file}, in about {plan.minutes:g} minutes and {format_bytes(plan.memory)} of memory.")


def _stage_row(stage: dict[str, Any]) -> tuple[str, str, str]:
    def method(settings: dict[str, Any]) -> str:
        tokens = settings.get("tokens", 0) + settings.get("written_tokens", 0)
        return settings["kind"] + (f" on {tokens:,} tokens" if tokens else "")

    length = " or ".join(f"{stage[unit]:g} {unit}" for unit in ("steps", "epochs", "minutes") if stage[unit])
    training = "" if stage["steps"] == 0 else f"{stage['objective']['kind']}, {length}"
    return stage["name"], ", ".join(map(method, stage["methods"])), training


def print_report(report: dict[str, Any], folder: str) -> None:
    if lines := headlines(report):
        show(*lines, "", sep="\n")
    columns = table_of(report)
    print_table(list(columns), zip(*columns.values(), strict=True))
    show("", *findings_of(report), sep="\n")
    for answer in report.get("answers", ()):
        print()
        for key in ("prompt", "reference", "before", "after"):
            if key in answer:
                show(f"{key.capitalize() + ':':11}{textwrap.shorten(answer[key], 300, placeholder=' ...')}")
    if "answers" not in report:
        show(f"\nSample: {report['sample']['prompt']}{report['sample']['continuation']}")
    print()
    show(f"The model, report.html and report.json are in {folder}")
    if report.get("dist"):
        _print_shipping(Path(folder), Path(folder) / report["dist"])


def _print_shipping(run: Path, dist: Path) -> None:
    name = re.sub(r"[^a-z0-9]+", "-", run.resolve().name.lower()).strip("-") or "model"

    def quoted(*parts: str) -> str:
        return shell_line(dist.joinpath(*parts))

    show(f"The folder to ship is {dist}")
    if (dist / "model.gguf").is_file():
        show(f"  In Ollama: ollama create {name} -f {quoted('Modelfile')} && ollama run {name}")
        show(f"  In llama.cpp: llama-server -m {quoted('model.gguf')}")
    elif (dist / "generation_config.json").is_file():
        show(f"  In transformers.js: await pipeline('text-generation', {json.dumps(str(dist.absolute()))})")
    else:
        show(f"  To run it: parelm predict {quoted('onnx', 'model.onnx')} --data TEXTS")
    show(f"  To publish it: hf upload {name} {quoted()} .")
