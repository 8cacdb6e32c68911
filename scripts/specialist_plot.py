"""Plots the table in docs/guides/specialize.md: python scripts/specialist_plot.py > docs/specialists.svg"""

import itertools
from pathlib import Path

from parelm.report.charts import COLORS, HEIGHT, WIDTH, Axis, Chart

RESULTS = Path(__file__).parents[1] / "docs/guides/specialize.md"
STYLE = "text{font:12px sans-serif}.rule{stroke:#ddd}"
LARGEST = 50  # In MB. The original would squeeze the others together.


def rows() -> list[dict[str, str]]:
    section = RESULTS.read_text("utf-8").partition("## Results")[2].splitlines()
    table = itertools.takewhile(bool, itertools.dropwhile(lambda line: not line.startswith("|"), section))
    header, _, *found = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in table)
    return [dict(zip(header, cells, strict=True)) for cells in found]


def plot() -> str:
    points = {
        (float(row["MB"]), float(row["Test"])): row["Model"] for row in rows() if float(row["MB"]) < LARGEST
    }
    chart = Chart(Axis("MB", logarithmic=True), Axis("bits per byte"), list(points))
    ours = sorted(point for point, name in points.items() if name.startswith("`shrink`"))
    chart.line(ours, COLORS[0])
    for point, name in points.items():
        if point in ours:
            chart.dot(point, COLORS[0], "shrink" if point == ours[0] else "")
        else:
            chart.dot(point, COLORS[1], name.partition(":")[0])
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" color="#222">'
        f'<style>{STYLE}</style><rect width="100%" height="100%" fill="#fff"/>{chart.svg()}</svg>'
    )


if __name__ == "__main__":
    print(plot())
