"""The three lines with which a report opens: how much smaller, how much faster, and what was lost."""

from typing import Any

from parelm.core.units import format_bytes, format_change
from parelm.report.gains import loss_between
from parelm.report.summary import Row, rows_of
from parelm.tasks.registry import task_named

_LARGE_RISE, _LARGE_FALL = 0.15, 0.05  # Of a perplexity, and of a task's score.


def headlines(report: dict[str, Any]) -> list[str]:
    """None if the run has no earlier model to set its result against. A large loss adds a fourth."""
    if not (gain := report["overall"]):
        return []
    by_name = {row["name"]: row for row in rows_of(report)}
    before, after = by_name[gain["from"]], by_name[gain["to"]]
    size = f"Size: {gain['size']}, from {format_bytes(before['bytes'])} to {format_bytes(after['bytes'])}."
    return [size, _speed(gain), *_quality(report, before, after)]


def _speed(gain: dict[str, Any]) -> str:
    if "runtime" not in gain:
        return f"Speed: not measured beside {gain['from']} in one runtime."
    changes = ", ".join(f"{work} {gain[work]}" for work in ("decode", "prompt") if work in gain)
    return f"Speed: {changes}, with {gain['from']} in {gain['runtime']} too."


def _quality(report: dict[str, Any], before: Row, after: Row) -> list[str]:
    split, is_causal = "test" if "test" in after else "valid", after["task"] == "causal"
    quality = task_named(after["task"]).quality
    if not before[split][quality.key]:
        return [f"Quality: {quality.name} {after[split][quality.key]:.4g}, from 0."]
    loss, error = loss_between(before, after, split)
    rises = is_causal or quality.better == "lower"
    data = "test data" if split == "test" else "validation data"
    if split in report.get("model_labeled", {}):
        data += ", which the original labeled"
    name = "perplexity" if is_causal else quality.name
    line = f"Quality: {name} {loss if rises else -loss:+.1%} ±{error:.1%} on the {data}"
    if "other" in after and before["other"]["bits_per_byte"] > 0:
        line += f", and {format_change(loss_between(before, after, 'other')[0])} on other text"
    if after.get("divergence", {}).get("from") == before["name"]:
        line += f"; the same first choice {after['divergence']['same_top_token']:.0%} of the time"
    if not (budget := report.get("budget")) or loss <= (_LARGE_RISE if rises else _LARGE_FALL):
        return [f"{line}."]
    remedies = ["a larger --size, or --max-loss to find one", "more --minutes"]
    if budget.get("prefer") == "speed":
        remedies.append("--prefer quality")
    if is_causal and not budget["specialize"]:
        remedies.append("--specialize, if it need only read text like yours")
    return [f"{line}.", f"Warning: that is a large loss. Try {'; '.join(remedies)}; or a smaller original."]
