"""The short table of the terminal and the model card: the original, any baselines, and what ships."""

from typing import Any

from parelm.core.units import format_bytes
from parelm.report.metric import metric_of
from parelm.report.summary import DISTANCE_COLUMNS, Row, cell, original_of, result_of, score_columns

WIDTH = 100
_GAP = 2  # Between two columns.
_LONGEST_NAME = 28


def result_table(report: dict[str, Any]) -> dict[str, list[str]]:
    """By column, for the split that the run is judged on. Columns that do not fit are left to the page."""
    original, result = original_of(report), result_of(report)
    metric = metric_of(report, result)
    baselines = [row for row in report.get("baselines", ()) if original is None or not row.get("is_trivial")]
    rows = [*baselines, result]
    if original is not None:
        rows.insert(0, _as_timed_beside(original, result, report))
    if metric.is_share and (teacher := report.get("teacher", {}).get(metric.split)):
        rows.insert(0, {"name": "teacher", metric.split: {metric.key: teacher["score"]}})
    columns = {
        "model": [row["name"][:_LONGEST_NAME] for row in rows],
        "on disk": [cell(lambda row: format_bytes(row["bytes"]), row) for row in rows],
    }
    scored = [{"task": result["task"], metric.split: row.get(metric.split, {})} for row in rows]
    if len({row[metric.split].get("tokens") for row in scored} - {None}) > 1:
        # The vocabularies differ, so only bits per byte compare.
        scored = [row | {metric.split: row[metric.split] | {"perplexity": None}} for row in scored]
    scores = score_columns(scored, report)
    optional = dict(sorted(scores.items(), key=lambda item: not item[0].endswith(f"\n{metric.name}")))
    work = "decode" if result.get("speed", {}).get("decode") else "prompt"
    others = DISTANCE_COLUMNS | {
        f"{work}\ntokens/s": lambda row: f"{row['speed'][work]['median']:,.0f}",
        "parameters": lambda row: f"{row['parameters']:,}",
    }
    optional |= {header: [cell(column, row) for row in rows] for header, column in others.items()}
    for header, cells in optional.items():
        if any(cells) and _width(columns | {header: cells}) <= WIDTH:
            columns[header] = cells
    return columns


def _as_timed_beside(original: Row, result: Row, report: dict[str, Any]) -> Row:
    """With its speed in the result's runtime, or with none."""
    row = {key: value for key, value in original.items() if key != "speed"}
    speed = result.get("original_speed") or original.get("speed")
    if speed is not None and speed["runtime"] == result.get("speed", {}).get("runtime"):
        row["speed"] = speed
    return row | {"name": "original"} if original in report.get("originals", ()) else row


def _width(columns: dict[str, list[str]]) -> int:
    return sum(_GAP + max(map(len, [*header.split("\n"), *cells])) for header, cells in columns.items())
