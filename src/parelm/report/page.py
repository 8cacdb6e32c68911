"""report.html: one page that needs no script and no network. Everything from the run is escaped."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any

from parelm.core.units import format_bytes
from parelm.data.task_spec import spec_of
from parelm.report.charts import COLORS, Axis, Chart, Point
from parelm.report.headlines import headlines
from parelm.report.result_table import result_table
from parelm.report.summary import Row, findings_of, rows_of, split_name, table_of
from parelm.tasks.registry import task_named

_MOST_CURVE_POINTS = 300
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render_page(title: str, report: dict[str, Any], metrics: Path) -> str:
    rows = rows_of(report)
    named = (*report["originals"], *report["stages"], *report["exports"])
    colors = {row["name"]: COLORS[index % len(COLORS)] for index, row in enumerate(named)}
    sections = {
        "Result": _table(result_table(report)),
        "Each stage": _results(report),
        "Quality against size and speed": _trade_offs(report, colors),
        "Training": _curves(report, metrics, colors),
        "Divergence": _divergences(rows),
        "Answers" if "answers" in report else "Samples": _answers(report) or _samples(report),
        f"Tensors of {report['stages'][-1]['name']}": _tensors(report["tensors"]),
    }
    remedy = [report["verdict"]["remedy"]] if "remedy" in report["verdict"] else []
    return html_page(title, [*headlines(report), *remedy], sections)


def html_page(title: str, lines: Sequence[str], sections: dict[str, str]) -> str:
    """The sections are HTML already, and empty ones are left out."""
    lead = "".join(f'<p class="lead">{escape(line)}</p>' for line in lines)
    style = (files("parelm.report") / "page.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>{escape(title)}</title><style>{style}</style><h1>{escape(title)}</h1>{lead}\n"
        + "".join(f"<h2>{escape(heading)}</h2>{body}\n" for heading, body in sections.items() if body)
        + "</html>\n"
    )


def html_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML already."""
    head = "".join(f"<th>{escape(header)}</th>" for header in headers)
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return f'<div class="scroll"><table><tr>{head}</tr>{body}</table></div>'


def _bar(text: str, share: float) -> str:
    return f'{text}<span class="bar"><span style="width:{100 * min(1, max(0, share)):.1f}%"></span></span>'


def _table(columns: dict[str, list[str]]) -> str:
    return html_table(list(columns), (list(map(escape, row)) for row in zip(*columns.values(), strict=True)))


def _results(report: dict[str, Any]) -> str:
    findings = "".join(f"<li>{escape(line)}</li>" for line in findings_of(report))
    return f"{_table(table_of(report))}<ul>{findings}</ul>"


def _trade_offs(report: dict[str, Any], colors: dict[str, str]) -> str:
    rows = rows_of(report)
    split = "test" if "test" in rows[0] else "valid"
    task = rows[-1]["task"]
    key, title, better, _ = task_named(task).quality
    scored = [row for row in rows if row["task"] == task and split in row and math.isfinite(row[split][key])]

    def chart(across: Axis, measure: Callable[[Row], float], shown: list[Row]) -> str:
        points = {row["name"]: (measure(row), row[split][key]) for row in shown}
        if not points:
            return ""
        drawing = Chart(
            across, Axis(f"{split_name(report, split)} {title} ({better} is better)"), list(points.values())
        )
        for name, point in points.items():
            drawing.dot(point, colors[name], name if len(name) < 28 else f"…{name[-26:]}")
        return drawing.svg()

    # A change of runtime would pass for a change of the model, so each has a chart of its own.
    by_name, timed = {row["name"]: row for row in scored}, defaultdict[str, list[Row]](list)
    for row in scored:
        if (beside := row.get("original_speed")) and beside["of"] in by_name:
            timed[beside["runtime"]].append(by_name[beside["of"]] | {"speed": beside})
        if "speed" in row:
            timed[row["speed"]["runtime"]].append(row)
    work, noun = ("decode", "decoded") if spec_of(task).decodes else ("prompt", "prompt")
    speeds = (
        chart(
            Axis(f"{noun} tokens a second in {runtime}", "{:,.0f}".format, True),
            lambda row: row["speed"][work]["median"],
            shown,
        )
        for runtime, shown in timed.items()
        if len(shown) > 1
    )
    size = chart(Axis("size on disk", format_bytes, True), lambda row: row["bytes"], scored)
    return f'<div class="pair">{size}{"".join(speeds)}</div>'


def _curves(report: dict[str, Any], metrics: Path, colors: dict[str, str]) -> str:
    series: dict[str, dict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))
    lines = metrics.read_text(encoding="utf-8").splitlines() if metrics.exists() else []
    for line in lines:
        row = json.loads(line)
        if (loss := row.get("label_loss", row.get("discriminator_loss", row.get("loss")))) is not None:
            series[row["split"]][row["stage"]].append((row["step"], loss))
    charts = []
    scored = "loss on the training data" if report.get("valid_is_training_data") else "validation loss"
    for split, title in (("train", "training loss on the labels"), ("valid", scored)):
        stages = {
            name: points[:: -math.ceil(len(points) / _MOST_CURVE_POINTS)][::-1]
            for name, points in series[split].items()
        }
        if stages:
            drawing = Chart(
                Axis("step of its stage", "{:,g}".format),
                Axis(title),
                [point for points in stages.values() for point in points],
            )
            for name, points in stages.items():
                drawing.line(points, colors[name])
                drawing.dot(points[-1], colors[name])
            charts.append(drawing.svg())
    keys = "".join(
        f'<span class="key" style="color:{colors[name]}">● {escape(name)}</span> ' for name in series["valid"]
    )
    return f'<div class="pair">{"".join(charts)}</div><p class="note">{keys}</p>' if charts else ""


def _divergences(rows: list[Row]) -> str:
    found = [(row["name"], row["divergence"]) for row in rows if "divergence" in row]
    if not found:
        return ""
    most = max(divergence["nats"] for _, divergence in found) or 1.0
    cells = [
        (
            escape(name),
            _bar(f"{divergence['nats']:.4f}", divergence["nats"] / most),
            f"{divergence['same_top_token']:.1%}",
        )
        for name, divergence in found
    ]
    note = f"From {escape(found[0][1]['from'])}, over {found[0][1]['tokens']:,} tokens."
    return f'<p class="note">{note}</p>' + html_table(
        ["model", "KL divergence, nats a token", "same likeliest token"], cells
    )


def _answers(report: dict[str, Any]) -> str:
    answers = report.get("answers")
    if not answers:
        return ""
    keys = [key for key in ("prompt", "reference", "before", "after") if key in answers[0]]
    return html_table(
        keys, ([f'<pre class="answer">{escape(answer[key])}</pre>' for key in keys] for answer in answers)
    )


def _samples(report: dict[str, Any]) -> str:
    samples = [sample for sample in (report["first_sample"], report["sample"]) if sample]
    parts = (
        f"<div><h3>{escape(sample['model'])}</h3><pre><b>{escape(sample['prompt'])}</b>{escape(sample['continuation'])}</pre></div>"
        for sample in samples
    )
    return f'<div class="pair">{"".join(parts)}</div>'


def _tensors(tensors: list[dict[str, Any]]) -> str:
    cells = [
        (
            escape(tensor["name"]),
            " × ".join(map(str, tensor["shape"])),
            escape(tensor["format"]),
            _bar(f"{tensor['bits']:.2f}", tensor["bits"] / 32),
            _bar(f"{tensor['sparsity']:.0%}", tensor["sparsity"]),
            format_bytes(tensor["bytes"]),
        )
        for tensor in tensors
        if len(tensor["shape"]) > 1 or tensor["sparsity"]
    ]
    return html_table(["matrix", "shape", "format", "bits a weight", "pruned", "size"], cells)
