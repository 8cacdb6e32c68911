"""Plots a table of docs/guides/shrink.md: python scripts/calibration_plot.py > docs/calibration.svg"""

import itertools
from html import escape

from parelm.report.charts import COLORS, HEIGHT, WIDTH, Axis, Chart

from plotting import framed, results_table

TITLE_HEIGHT = 24


def panel(model: str, tokens: list[int], rows: list[list[str]]) -> str:
    curves = {
        text: [(count, float(cell)) for count, cell in zip(tokens, cells, strict=True) if cell]
        for _, text, *cells in rows
    }
    points = [point for curve in curves.values() for point in curve]
    chart = Chart(Axis("calibration tokens", "{:,.0f}".format, True), Axis("KL divergence"), points)
    for color, (text, curve) in zip(COLORS, curves.items(), strict=False):
        chart.line(curve, color)
        for point in curve:
            chart.dot(point, color, text if point == curve[0] else "")
    drawing = chart.svg().replace("<svg ", f'<svg y="{TITLE_HEIGHT}" width="{WIDTH}" height="{HEIGHT}" ')
    return f'<text class="title" x="{WIDTH // 2}" y="22" text-anchor="middle">{escape(model)}</text>{drawing}'


def plot() -> str:
    header, *rows = results_table("docs/guides/shrink.md", "Calibration data")
    tokens = [int(cell.replace(",", "")) for cell in header[2:]]
    panels = [panel(model, tokens, list(own)) for model, own in itertools.groupby(rows, lambda row: row[0])]
    placed = "".join(
        f'<g transform="translate({index * WIDTH} 0)">{one}</g>' for index, one in enumerate(panels)
    )
    return framed(placed, len(panels) * WIDTH, HEIGHT + TITLE_HEIGHT)


if __name__ == "__main__":
    print(plot())
