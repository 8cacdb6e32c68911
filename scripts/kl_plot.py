"""Draws the README's plot from the table in docs/guides/shrink.md: python scripts/kl_plot.py > docs/kl.svg"""

import itertools
from html import escape

from parelm.report.charts import COLORS, HEIGHT, WIDTH, Axis, Chart

from plotting import framed, results_table

TITLE_HEIGHT, COLUMNS = 24, 2


def rows() -> list[list[str]]:
    _, *found = results_table("docs/guides/shrink.md")
    for before, row in itertools.pairwise(found):
        row[0] = row[0] or before[0]
    return found


def panel(model: str, files: list[list[str]]) -> str:
    points = [(float(size.replace(",", "")), float(divergence)) for _, _, size, divergence, *_ in files]
    margins = [
        (share * points[0][0], points[0][1]) for share in (0.95, 1.05)
    ]  # Like sizes are to look alike.
    chart = Chart(Axis("MB"), Axis("KL divergence on WikiText", logarithmic=True), [*points, *margins])
    for (_, name, *_, seconds), point in zip(files, points, strict=True):
        is_ours = name.startswith("shrink")
        label = f"{name.replace('shrink', 'parelm')}, {seconds} s"
        chart.dot(point, COLORS[0 if is_ours else 1], label)
    drawing = chart.svg().replace("<svg ", f'<svg y="{TITLE_HEIGHT}" width="{WIDTH}" height="{HEIGHT}" ')
    return f'<text class="title" x="{WIDTH // 2}" y="22" text-anchor="middle">{escape(model)}</text>{drawing}'


def plot() -> str:
    panels = [panel(model, list(files)) for model, files in itertools.groupby(rows(), lambda row: row[0])]
    height = HEIGHT + TITLE_HEIGHT
    placed = "".join(
        f'<g transform="translate({index % COLUMNS * WIDTH} {index // COLUMNS * height})">{one}</g>'
        for index, one in enumerate(panels)
    )
    return framed(placed, COLUMNS * WIDTH, -(-len(panels) // COLUMNS) * height)


if __name__ == "__main__":
    print(plot())
