"""Prints a run's plan, its report, and what an export made."""

import json
import math
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parelm.cli.output import print_table, repository_name, show
from parelm.core.files import shell_line
from parelm.core.units import format_bytes
from parelm.report.headlines import headlines
from parelm.report.result_table import WIDTH, result_table
from parelm.report.summary import notes_of
from parelm.report.verdict import PERPLEXITY_LIMITS
from parelm.runner.dist import gguf_commands

if TYPE_CHECKING:
    from parelm.exporters.distance import Distance
    from parelm.exporters.registry import Export
    from parelm.planner.shrink import Plan

_LONGEST_SAMPLE = 260  # Characters.


def print_plan(plan: "Plan") -> None:
    if (teacher := plan.teacher) is not None:
        _show_wrapped(
            "The teacher gets about {requests:,} requests, with {prompt_tokens:,} tokens in the prompts and "
            "{answer_tokens:,} in the answers.".format(**teacher),
            *(
                [f"It writes about {teacher['written_inputs']:,} of the inputs."]
                if teacher["written_inputs"]
                else []
            ),
            f"Your text goes to {teacher['address']}." if teacher["address"] else "It runs on this machine.",
            f"Its answers decide the student, which then takes up to {plan.minutes:g} minutes. Nothing was sent.",
        )
        return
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
    verdict = report["verdict"]
    _show_wrapped(*headlines(report), *([verdict["remedy"]] if "remedy" in verdict else []))
    print()
    columns = result_table(report)
    print_table(list(columns), zip(*columns.values(), strict=True))
    if notes := notes_of(report):
        print()
        _show_wrapped(*notes)
    for answer in report.get("answers", ()):
        print()
        for key in filter(answer.__contains__, ("prompt", "reference", "before", "after")):
            text = textwrap.shorten(answer[key], _LONGEST_SAMPLE, placeholder=" ...")
            _show_wrapped(f"{key.capitalize() + ':':11}{text}", indent=11)
    if "answers" not in report:
        print()
        _show_wrapped(*f"Sample: {report['sample']['prompt']}{report['sample']['continuation']}".split("\n"))
    print()
    show(f"The model, report.html and report.json are in {folder}")
    if verdict["outcome"] != "ruined":
        _print_next_steps(report, Path(folder))


def _show_wrapped(*lines: str, indent: int = 2) -> None:
    for line in lines:
        show(textwrap.fill(line, WIDTH, subsequent_indent=" " * indent, break_on_hyphens=False))


def _print_next_steps(report: dict[str, Any], run: Path) -> None:
    name, dist, shipped = run.resolve().name, run / "dist", report.get("dist_files", ())
    task = report["stages"][-1].get("task", "causal")
    if "model.gguf" not in shipped and any(export["format"] == "gguf" for export in report["exports"]):
        modelfile = run / "Modelfile"
        _print_gguf_commands(task, name, run / "model.gguf", modelfile if modelfile.is_file() else None)
    if shipped:
        show(f"The folder to ship is {dist}")
    if "model.gguf" in shipped:
        _print_gguf_commands(
            task, name, dist / "model.gguf", dist / "Modelfile" if "Modelfile" in shipped else None
        )
    if "generation_config.json" in shipped:
        show(f"  In transformers.js: await pipeline('text-generation', {json.dumps(str(dist.absolute()))})")
    elif "onnx/model.onnx" in shipped:
        show(f"  To run it: parelm predict {shell_line(dist / 'onnx/model.onnx')} --data TEXTS")
    if shipped:
        private = " --private" if report["learned_from_data"] else ""
        show(f"  To upload it: hf upload {repository_name(name)} {shell_line(dist)} .{private}")
    if shipped and report["learned_from_data"]:
        show("  It is private because the model learned from your data, and can give parts of that away.")


def _print_gguf_commands(task: str, name: str, file: Path, modelfile: Path | None) -> None:
    for lead, command in gguf_commands(task, repository_name(name), file, modelfile).items():
        show(f"  {lead}: {command}")


def print_export(export: "Export") -> None:
    show(f"Wrote {export.path} ({format_bytes(export.bytes)}).")
    agreement, distance = export.agreement, export.distance
    if distance is not None:
        _show_wrapped(f"{_spelled(distance)}, over {distance.predictions:,} predictions on a fixed text.")
        if not (distance.nats or 0) <= math.log1p(PERPLEXITY_LIMITS.large):
            show("That is a large loss. `parelm shrink` loses less at the same size.")
    elif agreement is not None:
        _show_wrapped(
            f"{agreement.runtime} gives the same token ids, and logits within {agreement.logit_error:.2%} "
            f"at lengths {', '.join(map(str, agreement.lengths))}."
        )
    if export.format == "gguf":
        file, modelfile = Path(export.path), Path(export.modelfile) if export.modelfile else None
        _print_gguf_commands(export.task, file.stem, file, modelfile)


def _spelled(distance: "Distance") -> str:
    if distance.cosine is not None:
        return f"Its vectors have a mean cosine of {distance.cosine:.4f} to the source's"
    if distance.mean_difference is not None:
        return f"Its scores differ from the source's by {distance.mean_difference:.3g} on average"
    return (
        f"Its KL divergence from the source is {distance.nats:.3g} nats, with the same first choice "
        f"{distance.same_top_choice:.0%} of the time"
    )
