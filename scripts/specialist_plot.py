"""Plots the table in docs/guides/specialize.md: python scripts/specialist_plot.py > docs/specialists.svg"""

from parelm.report.charts import COLORS, HEIGHT, WIDTH, Axis, Chart

from plotting import framed, results_table

LARGEST = 50  # In MB. The original would squeeze the others together.


def rows() -> list[dict[str, str]]:
    header, *found = results_table("docs/guides/specialize.md")
    return [dict(zip(header, cells, strict=True)) for cells in found]


def plot() -> str:
    points = {
        (float(row["MB"]), float(row["Test"])): row["Model"] for row in rows() if float(row["MB"]) < LARGEST
    }
    chart = Chart(Axis("MB", logarithmic=True), Axis("bits per byte"), list(points))
    ours = sorted(point for point, name in points.items() if name.startswith(("shrink:", "shrink,")))
    chart.line(ours, COLORS[0])
    for point, name in points.items():
        if point in ours:
            chart.dot(point, COLORS[0], "shrink on one core" if point == ours[0] else "")
        else:
            chart.dot(point, COLORS[0 if name.startswith("shrink") else 1], name.partition(":")[0])
    return framed(chart.svg(), WIDTH, HEIGHT)


if __name__ == "__main__":
    print(plot())
