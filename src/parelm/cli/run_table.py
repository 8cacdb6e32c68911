"""Prints a run's report."""

import textwrap
from pathlib import Path
from typing import Any

from parelm.cli.output import print_table
from parelm.report.summary import findings_of, table_of


def print_report(report: dict[str, Any], folder: str) -> None:
    columns = table_of(report)
    print_table(list(columns), zip(*columns.values(), strict=True))
    print("", *findings_of(report), sep="\n")
    for answer in report.get("answers", ()):
        print()
        for key in ("prompt", "reference", "before", "after"):
            if key in answer:
                print(f"{key.capitalize() + ':':11}{textwrap.shorten(answer[key], 300, placeholder=' ...')}")
    if "answers" not in report:
        print(f"\nSample: {report['sample']['prompt']}{report['sample']['continuation']}")
    print()
    print(f"The model, report.html and report.json are in {folder}")
    if report.get("dist"):
        print(f"The folder to ship is {Path(folder) / report['dist']}")
