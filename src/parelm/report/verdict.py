"""Says whether a run's model is any good: beside its original, and beside the best baseline."""

import math
from typing import Any, NamedTuple

from parelm.core.units import format_change
from parelm.report.gains import loss_between
from parelm.report.metric import EXACT_MATCH, Z_95, Metric, metric_of, perplexity_on, wilson_interval
from parelm.report.summary import Row, label_of, original_of, result_of, split_name

POOR = ("ruined", "degraded", "worse")  # The outcomes that come with a remedy.
_NO_CHANGE = 0.001  # A file's runtime alone changes a score by this much.
_FEW_RIGHT = 0.05  # Under this share of exact answers, a change in them says little.
_SAME_SIZE = 0.95


class Limits(NamedTuple):
    large: float
    ruinous: float


PERPLEXITY_LIMITS = Limits(large=0.15, ruinous=1.0)  # Of its rise.
SCORE_LIMITS = Limits(large=0.05, ruinous=0.2)  # Of its fall.


def judge(report: dict[str, Any]) -> dict[str, Any]:
    """The report's `verdict`. Its text names no path, since the model card has it too."""
    original, result = original_of(report), result_of(report)
    metric = metric_of(report, result)
    interval = metric.interval(result)
    verdict: dict[str, Any] = {
        "metric": metric.key,
        "split": metric.split,
        "value": metric.of(result),
        "interval": interval and list(interval),
        "count": metric.count(result)[0],
    }
    baselines = [row for row in report.get("baselines", ()) if metric.key in row.get(metric.split, {})]
    verdict |= _against_baselines(baselines, result, metric)
    if original is not None:
        beside_original = _against_original(report, original, result, metric)
        # It is no merit to be as good as an original that a baseline beats.
        if verdict["outcome"] == "better" or not baselines or beside_original["outcome"] in POOR:
            verdict |= beside_original
        else:
            verdict = beside_original | verdict | {"text": f"{verdict['text']} {beside_original['text']}"}
    if split_name(report, metric.split) == "training" and verdict["outcome"] not in POOR:
        text = (
            "Nothing was held out, so this score does not show how good it is. --valid or --test gives one."
        )
        verdict |= {"outcome": "unproven", "text": text}
    return verdict


def _against_baselines(baselines: list[Row], result: Row, metric: Metric) -> dict[str, Any]:
    value, sign = metric.of(result), -1 if metric.key == "perplexity" else 1
    if not math.isfinite(value):
        return {"outcome": "ruined", "text": f"Its {metric.name} is not a finite number."}
    if not baselines and _gets_few_right(result, metric):
        return {"outcome": "unproven", "text": f"Only {value:.1%} of its answers are exact."}
    if not baselines:
        return {"outcome": "unproven", "text": "The run has no original or baseline to judge it against."}
    best = max(baselines, key=lambda row: sign * metric.of(row))
    rival = f"the baseline, {best['name']} ({metric.name} {metric.spelled(metric.of(best))})"
    if min(sign * end for end in metric.interval(result) or [value]) > sign * metric.of(best):
        return {"outcome": "better", "text": f"It clearly beats {rival}."}
    if sign * value < sign * metric.of(best):
        return {"outcome": "worse", "text": f"It loses to {rival}."}
    return {"outcome": "unproven", "text": f"It does not clearly beat {rival}."}


def _gets_few_right(row: Row, metric: Metric) -> bool:
    return (
        metric.key == EXACT_MATCH and wilson_interval(metric.of(row), metric.count(row)[0])[0] <= _FEW_RIGHT
    )


def _against_original(report: dict[str, Any], original: Row, result: Row, job: Metric) -> dict[str, Any]:
    gets_few_right = _gets_few_right(original, job) and _gets_few_right(result, job)
    metric = perplexity_on(job.split) if gets_few_right else job
    loss, error = _loss(original, result, metric)
    is_rise = metric.key == "perplexity"
    limits, label = PERPLEXITY_LIMITS if is_rise else SCORE_LIMITS, label_of(report, original)
    if is_rise:
        change = f"perplexity changed by {format_change(loss)}"
    else:
        old, new = (metric.spelled(metric.of(row)) for row in (original, result))
        change = f"{metric.name} went from {old} to {new}"

    def verdict(outcome: str, text: str) -> dict[str, Any]:
        return {"outcome": outcome, "text": text, "loss": loss, "loss_of": metric.key}

    is_fine_tune = _is_fine_tune(report, original)
    if loss > limits.large and _is_allowed(report, original, result, metric):
        return verdict("allowed", f"Beside {label}, {change}, which the limit on the loss allows.")
    # The margin is for the rounding of a fall by exactly a fifth.
    if not (loss <= limits.ruinous if is_rise else loss < limits.ruinous - 1e-9):
        lead = "It ended far worse than it began" if is_fine_tune else f"It is far worse than {label}"
        return verdict("ruined", f"{lead}: {change}. Do not use it.")
    if is_fine_tune and loss > _NO_CHANGE:
        return verdict("worse", f"It ended worse than it began: {change}.")
    if loss > limits.large:
        return verdict("degraded", f"It lost much beside {label}: {change}.")
    if gets_few_right:
        return verdict("unproven", f"Only {job.of(result):.1%} of its answers are exact, and {change}.")
    # Two models may differ on many more examples than their scores show, so a score must clear its own interval.
    is_clear = is_rise or min(metric.interval(result) or [math.inf]) > metric.of(original)
    if is_clear and loss < -max(Z_95 * error, _NO_CHANGE):
        return verdict("better", f"It clearly beats {label} on this data: {change}.")
    if is_fine_tune:
        return verdict("unproven", f"It is not clearly better than it began: {change}.")
    return verdict("close", f"It scores near {label}: {change}.")


def _loss(original: Row, result: Row, metric: Metric) -> tuple[float, float]:
    """As `loss_between`. Exact answers may be of different questions, so their errors add up."""
    if metric.key != EXACT_MATCH:
        return loss_between(original, result, metric.split)
    old, new = metric.of(original), metric.of(result)
    variance = sum(metric.of(row) * (1 - metric.of(row)) / metric.count(row)[0] for row in (original, result))
    return (old - new) / (old or 1.0), math.sqrt(variance) / (old or 1.0)


def _is_allowed(report: dict[str, Any], original: Row, result: Row, metric: Metric) -> bool:
    """The limit is kept on the validation data, so a little more on the test data is no breach."""
    if (limit := (report.get("budget") or {}).get("max_loss")) is None:
        return False
    losses = [_loss(original, result, metric)[0]]
    if metric.key != EXACT_MATCH:
        losses.append(loss_between(original, result)[0])
    return any(loss <= limit for loss in losses)


def has_trained(stages: list[Row]) -> bool:
    return any(stage.get("training", {}).get("steps") for stage in stages)


def _is_fine_tune(report: dict[str, Any], original: Row) -> bool:
    """Whether it trained, and compressed nothing, so that a loss has bought nothing."""
    last = report["stages"][-1]
    return (
        has_trained(report["stages"])
        and last["sparsity"] <= original["sparsity"]
        and all(last[key] >= _SAME_SIZE * original[key] for key in ("parameters", "bytes"))
    )


def general_remedy(report: dict[str, Any]) -> str:
    """For the commands that take a recipe's keys."""
    if (original := original_of(report)) is None or "loss" not in report["verdict"]:
        return "Train for more steps, or on more data."
    if _is_fine_tune(report, original):
        return "Lower optimizer.lr, train for fewer steps, or give more data, with a new --out."
    return "Compress less, or train for more steps, with a new --out."
