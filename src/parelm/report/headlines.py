"""The lines with which a report opens: the job's own score, the size, the speed and the verdict."""

import math
from typing import Any

from parelm.core.units import format_bytes, format_change
from parelm.report.gains import loss_between, size_change
from parelm.report.metric import EXACT_MATCH, Z_95, metric_of
from parelm.report.summary import Row, label_of, original_of, result_of, split_name


def headlines(report: dict[str, Any]) -> list[str]:
    """They hold neither a path nor any of the user's text."""
    original, result, verdict = original_of(report), result_of(report), report["verdict"]
    return [
        _quality(report, original, result),
        _size(original, result),
        *_speed(report, original),
        f"Verdict: {verdict['outcome']}. {verdict['text']}",
    ]


def _quality(report: dict[str, Any], original: Row | None, result: Row) -> str:
    metric = metric_of(report, result)
    split, (count, unit) = metric.split, metric.count(result)
    is_taught, is_agreement = "teacher" in report, split in report.get("model_labeled", {})
    name = "agreement with the teacher" if metric.name == "agreement" else metric.name
    line = f"Quality: {name} {metric.spelled(metric.of(result))}"
    if original is not None and metric.key == "perplexity":
        # Both read the same text, so the change is known far better than either figure.
        loss, error = loss_between(original, result, split)
        low, high = (format_change((1 + loss) * math.exp(side * Z_95 * error) - 1) for side in (-1, 1))
        line += f", {format_change(loss)} beside {label_of(report, original)} (95% interval {low} to {high}),"
    elif (interval := metric.interval(result)) is not None:
        line += " (95% interval {} to {})".format(*map(metric.spelled, interval))
    line += f" on {count:,} {split_name(report, split).replace('valid', 'validation')} {unit}"
    if is_agreement:
        line += f" that the {'teacher' if is_taught else 'original'} labeled"
    if result.get("run") is False:
        line += ", before export"
    if metric.key == EXACT_MATCH and (parsed := result[split].get("parsed")) is not None:
        line += f"; {parsed:.1%} parse as JSON"
    if metric.is_share and (teacher := report.get("teacher", {}).get(split)):
        line += f"; the teacher has {teacher['score']:.1%}"
        line += "" if teacher["examples"] == count else f" on {teacher['examples']:,}"
    if original is None:
        return f"{line}."
    if metric.key != "perplexity" and (is_taught or not is_agreement):
        line += f"; {label_of(report, original)} has {metric.spelled(metric.of(original))}"
        if (own := metric.count(original)[0]) != count:
            line += f" on {own:,}"
    if "other" in result and original.get("other", {}).get("bits_per_byte"):
        line += f"; perplexity on other text {format_change(loss_between(original, result, 'other')[0])}"
    if metric.key == "perplexity" and result.get("divergence", {}).get("from") == original["name"]:
        line += f"; the same first choice {result['divergence']['same_top_token']:.0%} of the time"
    return f"{line}."


def _size(original: Row | None, result: Row) -> str:
    line = f"Size: {format_bytes(result['bytes'])}"
    if original is not None:
        line += f", from {format_bytes(original['bytes'])}: {size_change(original['bytes'], result['bytes'])}"
    if result.get("run") is False:
        return f"{line}. {result['name']} was not run, because llama.cpp is not installed."
    return f"{line}."


def _speed(report: dict[str, Any], original: Row | None) -> list[str]:
    gain = report["overall"]
    if original is None or "runtime" not in gain:
        return []
    changes = ", ".join(f"{work} {gain[work]}" for work in ("decode", "prompt") if work in gain)
    return [f"Speed: {changes}, with {label_of(report, original)} in {gain['runtime']} too."]
