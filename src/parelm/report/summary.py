"""A report's table and sentences, for the terminal and the page alike."""

from collections.abc import Callable
from typing import Any

from parelm.core.units import format_bytes, format_throughput
from parelm.evaluation.quality import QUALITY, SCORED_AS_A_SHARE

Row = dict[str, Any]


def _perplexity(scores: dict[str, Any]) -> str:
    """Shown only for running text, which has bits per byte too."""
    perplexity = f"{scores['perplexity']:.2f}"
    return perplexity if "bits_per_byte" in scores else ""


def _scores(tasks: str, key: str, title: str, style: str, *splits: str) -> dict[str, Callable[[Row], str]]:
    def column(split: str) -> Callable[[Row], str]:
        return lambda row: format(row[split][key], style) if row["task"] in tasks.split() else ""

    return {f"{split.replace('_', ' ')}\n{title}": column(split) for split in splits or ("valid", "test")}


_ON_THE_CPU = {"PyTorch", "llama.cpp", "ONNX Runtime", ""}
_COLUMNS: dict[str, Callable[[Row], str]] = {
    "model": lambda row: row["name"],
    "parameters": lambda row: f"{row['parameters']:,}",
    "sparsity": lambda row: f"{row['sparsity']:.0%}",
    "on disk": lambda row: format_bytes(row["bytes"]),
    "32-bit\nwords": lambda row: f"{row['micronet']['size']:,.0f}",
    "operations\na token": lambda row: f"{row['micronet']['operations']:,.0f}",
    "before recovery\nbits/byte": lambda row: f"{row['before_recovery']['bits_per_byte']:.4f}",
    "valid\nbits/byte": lambda row: f"{row['valid']['bits_per_byte']:.4f}",
    "valid\nperplexity": lambda row: _perplexity(row["valid"]),
    "test\nbits/byte": lambda row: f"{row['test']['bits_per_byte']:.4f}",
    "test\nperplexity": lambda row: _perplexity(row["test"]),
    **_scores("masked", "loss", "masked loss", ".4f", "before_recovery", "valid", "test"),
    **_scores("classes", "accuracy", "accuracy", ".1%", "before_recovery"),
    **_scores("masked classes", "accuracy", "accuracy", ".1%"),
    **_scores("classes", "macro_f1", "macro F1", ".1%"),
    **_scores("tags roles", "f1", "F1", ".1%", "before_recovery", "valid", "test"),
    **_scores("tags roles", "precision", "span precision", ".1%"),
    **_scores("tags roles", "recall", "span recall", ".1%"),
    **_scores("trees", "las", "LAS", ".1%", "before_recovery", "valid", "test"),
    **_scores("trees", "uas", "UAS", ".1%"),
    **_scores("dialogues", "perplexity", "reply perplexity", ".2f", "before_recovery", "valid", "test"),
    **_scores("dialogues", "choice_accuracy", "right choices", ".1%"),
    **_scores("replaced", "auc", "AUC", ".3f", "before_recovery", "valid", "test"),
    **_scores("replaced", "recall", "recall", ".1%"),
    **_scores("replaced", "generator_loss", "generator loss", ".4f"),
    **_scores("seq2seq", "loss", "target loss", ".4f", "before_recovery", "valid"),
    **_scores("seq2seq dialogues", "bleu", "BLEU", ".1f"),
    **_scores("seq2seq", "chrf", "chrF", ".1f"),
    **_scores("causal", "answers", "answers given", ","),
    **_scores("causal", "exact_match", "exact answers", ".1%"),
    **_scores("causal", "stopped", "answers that stop", ".1%"),
    "other text\nbits/byte": lambda row: f"{row['other']['bits_per_byte']:.4f}",
    "runtime": lambda row: row["speed"]["runtime"],
    "prompt\ntokens/s": lambda row: format_throughput(row["speed"]["prompt"]),
    "decode\ntokens/s": lambda row: format_throughput(row["speed"]["decode"]),
}


def rows_of(report: dict[str, Any]) -> list[Row]:
    return [*report.get("originals", []), *report["stages"], *report["exports"]]


def table_of(report: dict[str, Any]) -> dict[str, list[str]]:
    """By column, without those that apply to no row."""
    cells = {header: [_cell(column, row) for row in rows_of(report)] for header, column in _COLUMNS.items()}
    if set(cells["runtime"]) <= _ON_THE_CPU:  # Then the names of the rows say as much.
        del cells["runtime"]
    return {header: column for header, column in cells.items() if any(column)}


def _cell(column: Callable[[Row], str], row: Row) -> str:
    try:
        return column(row)
    except KeyError:
        return ""


def findings_of(report: dict[str, Any]) -> list[str]:
    rows, first = rows_of(report), report["stages"][0]
    unit = next(unit for unit in ("examples", "replies", "tokens") if unit in first["valid"])
    counts = " and ".join(f"{first[split][unit]:,} {split}" for split in ("valid", "test") if split in first)
    lines = [f"Scored on {counts} {unit}."]
    if "answers" in first["valid"]:
        lines[0] += " They are those of the answers."
    if "other" in first:
        lines[0] += f" The other text is {first['other']['tokens']:,} tokens of {report['other_text']}."
    for row in rows:
        if row.get("gain") and "valid" in row:
            lines.append(describe(row["gain"]))
        for task, scores in row.get("held_out_tasks", {}).items():
            lines.append(f"{row['name']} on the held-out {task}: {_adaptation(row['task'], scores)}.")
        if row.get("run") is False:
            lines.append(f"{row['name']} was written but not run. To run it: pip install llama-cpp-python")
    if budget := report.get("budget"):
        lines += [
            f"{row['name']} takes {row['bytes']:,} of the {budget['size']:,} bytes allowed."
            for row in report["exports"]
            if row["format"] not in ("hf", "peft")
        ]
    if report["overall"] and report["overall"] not in [row.get("gain") for row in rows]:
        lines.append(f"In all, {describe(report['overall'])}")
    return lines


def _adaptation(task: str, scores: dict[str, Row]) -> str:
    shown = {"loss": ("loss", ".4f")}
    if task == "dialogues":
        shown = {
            "perplexity": ("perplexity", ".2f"),
            "choice_accuracy": ("right choices", ".1%"),
            "bleu": ("BLEU", ".1f"),
        }
    elif task in SCORED_AS_A_SHARE:
        shown = {QUALITY[task].key: (QUALITY[task].name, ".1%")}
    parts = [
        f"{name} {scores['before'][key]:{style}}, and {scores['after'][key]:{style}} once adapted"
        for key, (name, style) in shown.items()
    ]
    if "retrieval" in scores:
        parts.append(
            f"BLEU {scores['retrieval']['bleu']:.1f} by retrieval, {scores['random']['bleu']:.1f} by chance"
        )
    return "; ".join(parts)


def describe(gain: dict[str, Any]) -> str:
    parts = [gain["size"], *(f"{work} {gain[work]}" for work in ("prompt", "decode") if work in gain)]
    names = {f"{key}_change": name for key, name, _ in QUALITY.values()}
    parts += [f"{name} {gain[key]:+.1%}" for key, name in names.items() if key in gain]
    if "other_text_change" in gain:
        parts.append(f"on other text {gain['other_text_change']:+.1%}")
    return f"{gain['from']} to {gain['to']}: {', '.join(parts)}."
