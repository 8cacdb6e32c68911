"""Prints a run's report."""

from typing import Any

from parelm.cli.output import print_table
from parelm.report.summary import findings_of, table_of


def print_report(report: dict[str, Any], folder: str) -> None:
    columns = table_of(report)
    print_table(list(columns), zip(*columns.values(), strict=True))
    print("", *findings_of(report), sep="\n")
    print(f"\nSample: {report['sample']['prompt']}{report['sample']['continuation']}\n")
    print(f"The model, report.html and report.json are in {folder}")
