"""The one score by which a run is judged, with its 95% interval."""

import math
from dataclasses import dataclass
from typing import Any

from parelm.report.gains import is_perplexity
from parelm.report.summary import Row, agreement_name
from parelm.tasks.registry import task_named

Z_95 = 1.96
EXACT_MATCH = "exact_match"
_UNITS = ("queries", "examples", "pairs", "replies", "tokens")


@dataclass(frozen=True)
class Metric:
    key: str
    name: str
    style: str
    split: str
    is_share: bool = False

    def of(self, row: Row) -> float:
        return float(row[self.split][self.key])

    def spelled(self, value: float) -> str:
        return format(value, self.style if abs(value) < 1e6 else ".3g")

    def count(self, row: Row) -> tuple[int, str]:
        """What it was measured on."""
        scores = row[self.split]
        unit = "answers" if self.key == EXACT_MATCH else next(unit for unit in _UNITS if unit in scores)
        return scores[unit], unit

    def interval(self, row: Row) -> tuple[float, float] | None:
        """Of the score on endless data of the same kind. None if the scores say too little for one."""
        scores, value, (count, _) = row[self.split], self.of(row), self.count(row)
        if not math.isfinite(value):
            return None
        if self.key == "perplexity":  # The variance of a token's loss is about twice its mean.
            margin = Z_95 * math.sqrt(2 * scores["loss"] / count)
            return value * math.exp(-margin), value * math.exp(margin)
        if self.key == "pearson" and count > 3 and abs(value) < 1:  # By Fisher's transformation.
            margin = Z_95 / math.sqrt(count - 3)
            return math.tanh(math.atanh(value) - margin), math.tanh(math.atanh(value) + margin)
        if (margin := scores.get(f"{self.key}_margin")) is not None:
            return value - margin, value + margin
        # An example's score lies between 0 and 1, and so varies no more than that of a plain right or wrong.
        return wilson_interval(value, count) if self.is_share else None


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    spread = Z_95**2 / count
    middle = (share + spread / 2) / (1 + spread)
    margin = math.sqrt(spread * (share * (1 - share) + spread / 4)) / (1 + spread)
    return max(0.0, middle - margin), min(1.0, middle + margin)


def perplexity_on(split: str) -> Metric:
    return Metric("perplexity", "perplexity", ",.2f", split)


def metric_of(report: dict[str, Any], result: Row) -> Metric:
    """On the test data, if there is any."""
    task, split = task_named(result["task"]), "test" if "test" in result else "valid"
    if report.get("checks_answers"):
        return Metric(
            EXACT_MATCH, agreement_name(report, split, "") or "exact answers", ".1%", split, is_share=True
        )
    if is_perplexity(result, split):
        return perplexity_on(split)
    quality = task.quality
    column = next((column for column in task.columns if column.key == quality.key), None)
    name, style = quality.name, ".4g" if column is None else column.style
    name = agreement_name(report, split, column and column.agreement_title) or name
    return Metric(quality.key, name, style, split, quality.is_share)
