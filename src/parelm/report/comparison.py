"""A comparison as a table with some sentences, and as a page."""

from collections.abc import Callable
from html import escape

from parelm.core.units import format_bytes, format_throughput
from parelm.evaluation.speed import TokensPerSecond
from parelm.report.charts import COLORS, Axis, Chart
from parelm.report.page import html_page, html_table
from parelm.report.summary import Row, cell
from parelm.tasks.comparison import Comparison
from parelm.tasks.registry import task_named


def comparison_table(comparison: Comparison) -> dict[str, list[str]]:
    """By column, without those that apply to no model."""
    quality = task_named(comparison.task).quality
    columns: dict[str, Callable[[Row], str]] = {
        "model": lambda row: row["name"],
        "runtime": lambda row: row["runtime"],
        "on disk": lambda row: format_bytes(row["bytes"]),
        quality.name: lambda row: format(row["scores"][quality.key], ".1%" if quality.is_share else ".4f"),
        "KL divergence": lambda row: "{nats:.4f} ±{standard_error:.4f}".format(**row["divergence"]),
        "its 99th\npercentile": lambda row: f"{row['divergence']['percentile_99']:.3f}",
        "same top\nchoice": lambda row: f"{row['divergence']['same_top_token']:.1%}",
        "cosine to\noriginal": lambda row: f"{row['closeness']['cosine']:.4f}",
        "mean score\ndifference": lambda row: f"{row['closeness']['mean_difference']:.3g}",
        "prompt\ntokens/s": lambda row: format_throughput(row["speed"]["prompt"]),
        "decode\ntokens/s": lambda row: format_throughput(row["speed"]["decode"]),
    }
    cells = {title: [cell(column, row) for row in comparison.models] for title, column in columns.items()}
    return {title: column for title, column in cells.items() if any(column)}


def comparison_notes(comparison: Comparison) -> list[str]:
    original, *others = comparison.models
    lines = [f"On {comparison.data}. Distances are from {original['name']}, and ± is a standard error."]
    if "scores" not in original:
        lines.append("The data has no labels, so there is no score.")
    for row in others:
        if not row.keys() & {"divergence", "closeness"}:
            lines.append(f"{row['name']} has another vocabulary or other labels, so only its score compares.")
    # A change of runtime would pass for a change of the model, so each is set against the first in its own.
    firsts: dict[str, Row] = {}
    for row in comparison.models:
        if "speed" in row and (first := firsts.setdefault(row["runtime"], row)) is not row:
            changes = [
                f"{work} {TokensPerSecond(**row['speed'][work]).against(TokensPerSecond(**first['speed'][work]))}"
                for work in ("prompt", "decode")
                if row["speed"][work]
            ]
            lines.append(f"In {row['runtime']}, {first['name']} to {row['name']}: {', '.join(changes)}.")
    return lines


def comparison_page(comparison: Comparison) -> str:
    columns, names = comparison_table(comparison), [row["name"] for row in comparison.models]
    cells = (list(map(escape, row)) for row in zip(*columns.values(), strict=True))
    notes = "".join(f"<li>{escape(line)}</li>" for line in comparison_notes(comparison))
    answers = (
        [f'<pre class="answer">{escape(text)}</pre>' for text in (row["prompt"], *row["answers"])]
        for row in comparison.answers
    )
    sections = {
        "Results": f"{html_table(list(columns), cells)}<ul>{notes}</ul>",
        "Divergence against size": _chart(comparison),
        "Answers": html_table(["prompt", *names], answers),
    }
    return html_page(f"Compared with {names[0]}", [], sections)


def _chart(comparison: Comparison) -> str:
    rows = [row for row in comparison.models if "divergence" in row]
    points = [(row["bytes"], row["divergence"]["nats"]) for row in rows]
    if len(points) < 2:
        return ""
    chart = Chart(Axis("size on disk", format_bytes), Axis("KL divergence (lower is better)"), points)
    for index, (row, point) in enumerate(zip(rows, points, strict=True)):
        chart.dot(point, COLORS[index % len(COLORS)], row["name"][-28:])
    return f'<div class="pair">{chart.svg()}<div></div></div>'
