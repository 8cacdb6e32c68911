"""A report's rows, its whole table and its sentences."""

from collections.abc import Callable
from typing import Any

from parelm.core.units import format_bytes, format_change, format_throughput
from parelm.report.gains import loss_between
from parelm.tasks.registry import task_named, tasks

Row = dict[str, Any]

FILE_FORMATS = ("gguf", "onnx")  # The exports that have a runtime of their own.
_FIRST_COLUMNS: dict[str, Callable[[Row], str]] = {
    "model": lambda row: row["name"],
    "parameters": lambda row: f"{row['parameters']:,}",
    "sparsity": lambda row: f"{row['sparsity']:.0%}",
    "on disk": lambda row: format_bytes(row["bytes"]),
    "32-bit\nwords": lambda row: f"{row['micronet']['size']:,.0f}",
    "operations\na token": lambda row: f"{row['micronet']['operations']:,.0f}",
}
DISTANCE_COLUMNS: dict[str, Callable[[Row], str]] = {
    "cosine to\noriginal": lambda row: f"{row['closeness']['cosine']:.4f}",
    "mean score\ndifference": lambda row: f"{row['closeness']['mean_difference']:.3g}",
}
_LAST_COLUMNS: dict[str, Callable[[Row], str]] = {
    **DISTANCE_COLUMNS,
    "other text\nbits/byte": lambda row: f"{row['other']['bits_per_byte']:.4f}",
    "runtime": lambda row: row["speed"]["runtime"],
    "prompt\ntokens/s": lambda row: format_throughput(row["speed"]["prompt"]),
    "decode\ntokens/s": lambda row: format_throughput(row["speed"]["decode"]),
}


def rows_of(report: dict[str, Any]) -> list[Row]:
    """Without a stage that only repeats its file's scores."""
    stages = [row for row in report["stages"] if "scored_as" not in row]
    return [*report.get("originals", []), *stages, *report["exports"]]


def last_scored(report: dict[str, Any]) -> Row:
    return next(row for row in reversed(rows_of(report)) if "valid" in row)


def result_of(report: dict[str, Any]) -> Row:
    """The file that ships, or else the last stage. A file that was not run has that stage's scores."""
    stage, files = report["stages"][-1], [row for row in report["exports"] if row["format"] in FILE_FORMATS]
    if not files:
        return stage
    file = next((row for row in files if row["name"] == report.get("shipped")), files[-1])
    return file if "valid" in file else {key: stage[key] for key in stage.keys() - {"speed"}} | file


def original_of(report: dict[str, Any]) -> Row | None:
    """The first model of the result's task, unless the result is only that model's own file."""
    if not report["overall"]:
        return None
    rows = (*report.get("originals", ()), *report["stages"][:-1])
    return next((row for row in rows if row["name"] == report["overall"]["from"]), None)


def label_of(report: dict[str, Any], row: Row) -> str:
    """An original's own name may be a path."""
    return "the original" if row in report.get("originals", ()) else f"the {row['name']} stage"


def split_name(report: dict[str, Any], split: str) -> str:
    """Where nothing was held out, `valid` holds the scores of the training data."""
    return (
        "training" if split == "valid" and report.get("valid_is_training_data") else split.replace("_", " ")
    )


def agreement_name(report: dict[str, Any], split: str, title: str | None) -> str | None:
    """Of a score that has such a `title`, if a model gave the split's answers."""
    if title is None or split not in report.get("model_labeled", {}):
        return None
    return "agreement" if "teacher" in report else title


def table_of(report: dict[str, Any]) -> dict[str, list[str]]:
    """Of every row. By column, without those that apply to none."""
    rows = rows_of(report)
    first, last = (
        {header: [cell(column, row) for row in rows] for header, column in columns.items()}
        for columns in (_FIRST_COLUMNS, _LAST_COLUMNS)
    )
    cells = first | score_columns(rows, report) | last
    return {header: column for header, column in cells.items() if any(column)}


def score_columns(rows: list[Row], report: dict[str, Any]) -> dict[str, list[str]]:
    cells: dict[str, list[str]] = {}
    for number, row in enumerate(rows):
        for key, title, style, splits, agreement_title in task_named(row.get("task", "causal")).columns:
            for split in splits:
                own = agreement_name(report, split.replace("before_recovery", "valid"), agreement_title)
                header = f"{split_name(report, split)}\n{own or title}"
                value = row.get(split, {}).get(key)
                cells.setdefault(header, [""] * len(rows))[number] = (
                    "" if value is None else format(value, style)
                )
    return cells


def cell(column: Callable[[Row], str], row: Row) -> str:
    try:
        return column(row)
    except KeyError:
        return ""


def notes_of(report: dict[str, Any]) -> list[str]:
    """What the headlines and the tables leave unsaid about the result."""
    rows, lines = rows_of(report), []
    if report.get("quick"):
        lines.append(
            "The run was short, so its scoring was cut to match. For all of it, add report.quick=false."
        )
    elif any(row.get("quick") for row in rows):
        lines.append("The scores before recovery and on held-out tasks are still those of a short run.")
    for row in rows:
        for task, scores in row.get("held_out_tasks", {}).items():
            lines.append(f"{row['name']} on the held-out {task}: {_adaptation(row['task'], scores)}.")
        if row.get("run") is False:
            lines.append(f"{row['name']} was written but not run. To run it: pip install llama-cpp-python")
    if budget := report.get("budget"):
        lines += [
            f"{row['name']} takes {row['bytes']:,} of the {budget['size']:,} bytes allowed."
            for row in report["exports"]
            if row["format"] not in ("hf", "peft") and budget.get("asked") != "the least"
        ]
    if budget and budget.get("max_loss") is not None:
        loss, _ = loss_between(rows[0], last_scored(report))
        lines.append(
            f"The loss on the validation data is {loss:.2%}, of the {100 * budget['max_loss']:g}% allowed."
        )
    if "answered" in (teacher := report.get("teacher", {})):
        lines.append(
            "The teacher, {name}, answered {answered:,} inputs, and {left_out:,} are left out for bad answers. "
            "It wrote {written:,} of the inputs itself.".format(**teacher)
        )
    return lines + _mistakes(report)


def _mistakes(report: dict[str, Any]) -> list[str]:
    """Of a classifier: how right it is when it leaves its least sure texts unanswered, and what it confuses."""
    result, lines = result_of(report), []
    scores = result[split := "test" if "test" in result else "valid"]
    if coverage := scores.get("coverage"):
        parts = (
            "{accuracy:.1%} on the surest {answered:.0%} (probability {threshold:.2f} or more)".format(
                **point
            )
            for point in coverage
        )
        name = "Agreement" if split in report.get("model_labeled", {}) else "Accuracy"
        lines.append(f"{name} by the share answered: {'; '.join(parts)}.")
    if confusions := scores.get("confusions"):
        lines.append("The commonest confusions:")
        lines += [
            '{label} taken for {predicted} ({count:,}), as in "{example}"'.format(**one) for one in confusions
        ]
    return lines


def findings_of(report: dict[str, Any]) -> list[str]:
    """For the whole table: what was scored, what each step gained, and the notes."""
    rows = rows_of(report)
    first = max(report["stages"], key=lambda row: len(row.keys() & {"valid", "test", "other"}))
    unit = next(unit for unit in ("examples", "replies", "tokens") if unit in first["valid"])
    counts = " and ".join(
        f"{first[split][unit]:,} {split_name(report, split)}" for split in ("valid", "test") if split in first
    )
    lines = [f"Scored on {counts} {unit}."]
    if "answers" in first["valid"]:
        lines[0] += " They are those of the answers."
    if model_labeled := report.get("model_labeled"):
        splits, model = " and ".join(model_labeled), next(iter(model_labeled.values()))
        lines[0] += f" The {splits} labels are those of {model}, so those scores are agreement with it."
    if "other" in first:
        lines[0] += f" The other text is {first['other']['tokens']:,} tokens of {report['other_text']}."
    lines += [describe(row["gain"], report) for row in rows if row.get("gain") and "valid" in row]
    if report["overall"] and report["overall"] not in [row.get("gain") for row in rows]:
        lines.append(f"In all, {describe(report['overall'], report)}")
    return lines + notes_of(report)


def _adaptation(task: str, scores: dict[str, Row]) -> str:
    shown = {"loss": ("loss", ".4f")}
    if task == "dialogues":
        shown = {
            "perplexity": ("perplexity", ".2f"),
            "choice_accuracy": ("right choices", ".1%"),
            "bleu": ("BLEU", ".1f"),
        }
    elif (quality := task_named(task).quality).is_share:
        shown = {quality.key: (quality.name, ".1%")}
    parts = [
        f"{name} {scores['before'][key]:{style}}, and {scores['after'][key]:{style}} once adapted"
        for key, (name, style) in shown.items()
    ]
    if "retrieval" in scores:
        parts.append(
            f"BLEU {scores['retrieval']['bleu']:.1f} by retrieval, {scores['random']['bleu']:.1f} by chance"
        )
    return "; ".join(parts)


def describe(gain: dict[str, Any], report: dict[str, Any]) -> str:
    parts = [gain["size"], *(f"{work} {gain[work]}" for work in ("prompt", "decode") if work in gain)]
    if "runtime" in gain:
        parts[-1] += f" in {gain['runtime']}"
    names = {f"{task.quality.key}_change": task.quality.name for task in tasks().values()}
    split = "test" if "test" in result_of(report) else "valid"
    agreement = "teacher" in report and agreement_name(report, split, "")
    parts += [f"{agreement or name} {gain[key]:+.1%}" for key, name in names.items() if key in gain]
    if "other_text_change" in gain:
        parts.append(f"on other text {format_change(gain['other_text_change'])}")
    return f"{gain['from']} to {gain['to']}: {', '.join(parts)}."
