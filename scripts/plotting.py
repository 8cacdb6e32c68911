"""What the manual's plots share: a page's table of results, and the frame of a drawing."""

import itertools
from pathlib import Path

STYLE = "text{font:12px sans-serif}.rule{stroke:#ddd}.title{font-size:14px;font-weight:bold}"


def results_table(page: str, heading: str = "Results") -> list[list[str]]:
    """The first table under that heading, with its header and without markup."""
    section = (Path(__file__).parents[1] / page).read_text("utf-8").partition(f"## {heading}")[2].splitlines()
    table = itertools.takewhile(bool, itertools.dropwhile(lambda line: not line.startswith("|"), section))
    header, _, *rows = (
        [cell.replace("`", "").strip(" *") for cell in line.split("|")[1:-1]] for line in table
    )
    return [header, *rows]


def framed(drawing: str, width: int, height: int) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" color="#222">'
        f'<style>{STYLE}</style><rect width="100%" height="100%" fill="#fff"/>{drawing}</svg>'
    )
