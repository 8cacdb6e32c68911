"""Writes the tables and plots of docs/results.md, and the README's table, from results.json."""

import itertools
import json
import operator
import re
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results.json"
PAGES = ROOT / "README.md", ROOT / "docs/results.md"
OURS, QUICK, THEIRS = "#1f6fb2", "#8dbde3", "#b0b0b0"

Row = dict[str, Any]

# For each table, its columns: the rows' key, the heading, and a number's format.
COLUMNS = {
    "quantizing": [
        ("model", "Model", ""),
        ("file", "File", ""),
        ("megabytes", "MB", ",.0f"),
        ("wikitext", "KL, WikiText", ".3f"),
        ("shakespeare", "KL, Shakespeare", ".3f"),
        ("bits_per_byte", "Bits per byte", ".3f"),
        ("seconds", "Seconds", ",.0f"),
        ("gigabytes", "GB", ".1f"),
    ],
    "scale": [
        ("model", "Shape", ""),
        ("shallow", "Seconds, 1 block", ",.0f"),
        ("deep", "Seconds, 3 blocks", ",.0f"),
        ("blocks", "Real blocks", "d"),
        ("minutes", "Minutes, extrapolated", ".0f"),
        ("gigabytes", "GB", ".1f"),
    ],
    "distilling": [
        ("job", "Job", ""),
        ("model", "Model", ""),
        ("megabytes", "MB", ".1f"),
        ("score", "Score", ".1f"),
        ("minutes", "Minutes", ".1f"),
        ("milliseconds", "ms a query", ".2f"),
    ],
    "specializing": [
        ("text", "Text", ""),
        ("model", "Model", ""),
        ("megabytes", "MB", ".0f"),
        ("bits_per_byte", "Bits per byte", ".3f"),
        ("other", "On WikiText", ".2f"),
        ("minutes", "Minutes", ".1f"),
        ("speed", "Decoding speed", ".1f"),
    ],
    "encoders": [
        ("model", "Model and metric", ""),
        ("file", "File", ""),
        ("megabytes", "MB", ".0f"),
        ("score", "Score", ".1f"),
        ("milliseconds", "ms a text", ".1f"),
        ("minutes", "Minutes", ".1f"),
    ],
    "training": [
        ("job", "Job", ""),
        ("trainer", "Trainer", ""),
        ("loss", "Validation loss", ".3f"),
        ("seconds", "Seconds", ".0f"),
        ("gigabytes", "GB", ".1f"),
    ],
    "commands": [
        ("command", "Command", ""),
        ("input", "Input", ""),
        ("seconds", "Seconds", ".1f"),
        ("python", "In Python", ".1f"),
        ("peer", "Peer", ""),
        ("peers_seconds", "Its seconds", ".1f"),
    ],
}


def rows_of(results: Row, table: str) -> list[Row]:
    rows = [row for case in results["cases"].values() for row in case["rows"] if row["table"] == table]
    if table == "commands":
        rows.sort(key=lambda row: (row["command"], re.sub(r"[\d.,]+[MB]?", "", row["input"])))
        return [row | {"command": f"`{row['command']}`"} for row in rows]
    return rows


def markdown(lines: list[list[str]], alignments: list[str]) -> str:
    header, *rest = (f"| {' | '.join(line)} |".replace("|  ", "| ") for line in lines)
    return "\n".join([header, f"|{'|'.join(alignments)}|", *rest])


def table(results: Row, name: str) -> str:
    """A first cell that repeats the one above is left empty."""
    columns, rows = COLUMNS[name], rows_of(results, name)
    lines = [[format(row[key], spec) if key in row else "" for key, _, spec in columns] for row in rows]
    for above, line in zip(rows, lines[1:], strict=False):
        if above[columns[0][0]] == line[0]:
            line[0] = ""
    alignments = ["--:" if spec else "---" for _, _, spec in columns]
    return markdown([[heading for _, heading, _ in columns], *lines], alignments)


def headlines(results: Row) -> str:
    def last(case: str, key: str, pattern: str) -> Row:
        return [row for row in results["cases"][case]["rows"] if re.fullmatch(pattern, row[key])][-1]

    lines = [["Job", "parelm", "The usual alternative"]]
    for case in ("quantize-135m", "quantize-1.7b"):
        ours, theirs = (last(case, "file", pattern) for pattern in ("`shrink`", "llama.cpp.*"))
        said = [f"KL {row['wikitext']:.3f}, in {row['seconds']:,.0f} s" for row in (ours, theirs)]
        lines.append([f"{ours['model']} in {ours['megabytes']:.0f} MB", said[0], f"llama.cpp: {said[1]}"])
    ours, theirs = (last("distill-banking", "model", pattern) for pattern in ("`distill`", "TF-IDF.*"))
    said = [f"{row['score']:.1f}% right, in {60 * row['minutes']:.0f} s" for row in (ours, theirs)]
    lines.append([f"BANKING77's 77 intents in {ours['megabytes']:.0f} MB", said[0], f"TF-IDF: {said[1]}"])
    return markdown(lines, ["---"] * 3)


def block(results: Row, name: str) -> str:
    if name == "about":
        return "These figures are from parelm {version}, on {date}, on an {machine}.".format(**results)
    return headlines(results) if name == "headlines" else table(results, name)


def filled(text: str, results: Row) -> str:
    """Each block lies between `<!-- NAME -->` and `<!-- end -->`."""
    pattern = re.compile(r"<!-- (?!end)(\w+) -->\n.*?<!-- end -->", re.DOTALL)
    return pattern.sub(lambda found: f"<!-- {found[1]} -->\n{block(results, found[1])}\n<!-- end -->", text)


def draw_bars(
    path: Path, groups: dict[str, list[tuple[str, Row]]], panels: dict[str, tuple[str, str]]
) -> None:
    """Each bar has its name on the axis and its value at its end. `panels` has each key's title and format."""
    import matplotlib
    from matplotlib.figure import Figure

    places, names, rows = [], [], []
    figure = Figure(
        figsize=(9, 0.8 + 0.23 * sum(len(bars) + 1.5 for bars in groups.values())), layout="constrained"
    )
    axes, place = figure.subplots(1, len(panels), sharey=True), 0.0
    for title, bars in groups.items():
        axes[0].text(0, place, title, weight="bold", va="center", transform=axes[0].get_yaxis_transform())
        for name, row in bars:
            places.append(place := place + 1)
            names.append(name)
            rows.append(row)
        place += 1.5
    colors = [QUICK if "--quick" in name else OURS if name.startswith("`") else THEIRS for name in names]
    for axis, (key, (title, spec)) in zip(axes, panels.items(), strict=True):
        values = [row[key] for row in rows]
        axis.bar_label(
            axis.barh(places, values, color=colors), [format(value, spec) for value in values], padding=3
        )
        axis.set(title=title, xticks=[], xlim=(0, 1.18 * max(values)), ylim=(place - 0.7, -0.8))
        axis.spines[:].set_visible(False)
        axis.tick_params(length=0)
    axes[0].set_yticks(places, [name.replace("`", "") for name in names])
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "parelm"}):
        figure.savefig(path, metadata={"Date": None})


def draw(results: Row, folder: Path, suffix: str = "svg") -> None:
    by_size: dict[str, list[tuple[str, Row]]] = {}
    for row in rows_of(results, "quantizing"):
        if "seconds" in row:
            by_size.setdefault(f"{row['model']}, {row['megabytes']:.0f} MB", []).append((row["file"], row))
    panels = {"wikitext": ("KL divergence on WikiText", ".3f"), "seconds": ("Seconds on one core", ",.0f")}
    draw_bars(folder / f"quantizing.{suffix}", by_size, panels)
    jobs = itertools.groupby(rows_of(results, "distilling"), operator.itemgetter("job"))
    by_job = {job: [(row["model"], row) for row in rows] for job, rows in jobs}
    panels = {"score": ("Test score, %", ".1f"), "minutes": ("Minutes on one core", ".1f")}
    draw_bars(folder / f"distilling.{suffix}", by_job, panels)


def write() -> None:
    results = json.loads(RESULTS.read_text("utf-8"))
    for page in PAGES:
        page.write_text(filled(page.read_text("utf-8"), results), "utf-8")
    draw(results, ROOT / "docs")


if __name__ == "__main__":
    write()
