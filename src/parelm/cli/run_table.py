"""Prints a run's report."""

from typing import Any

from parelm.cli.output import format_bytes, format_rate, print_table


def print_report(report: dict[str, Any], folder: str) -> None:
    rows = [*report.get("originals", []), *report["stages"], *report["exports"]]
    columns = {
        "parameters": lambda row: f"{row['parameters']:,}",
        "sparsity": lambda row: f"{row['sparsity']:.0%}",
        "on disk": lambda row: format_bytes(row["bytes"]),
        "32-bit\nwords": lambda row: f"{row['micronet']['size']:,.0f}",
        "operations\na token": lambda row: f"{row['micronet']['operations']:,.0f}",
        "before recovery\nbits/byte": lambda row: f"{row['before_recovery']['bits_per_byte']:.4f}",
        "valid\nbits/byte": lambda row: f"{row['valid']['bits_per_byte']:.4f}",
        "valid\nperplexity": lambda row: f"{row['valid']['perplexity']:.2f}",
        "test\nbits/byte": lambda row: f"{row['test']['bits_per_byte']:.4f}",
        "test\nperplexity": lambda row: f"{row['test']['perplexity']:.2f}",
        "runtime": lambda row: row["speed"]["runtime"],
        "prompt\ntokens/s": lambda row: format_rate(row["speed"]["prompt"]),
        "decode\ntokens/s": lambda row: format_rate(row["speed"]["decode"]),
    }
    cells = {header: [_cell(column, row) for row in rows] for header, column in columns.items()}
    if set(cells["runtime"]) <= {
        "PyTorch",
        "llama.cpp",
        "ONNX Runtime",
        "",
    }:  # The names of the rows say as much.
        del cells["runtime"]
    cells = {"model": [row["name"] for row in rows]} | {
        header: each for header, each in cells.items() if any(each)
    }
    print_table(list(cells), zip(*cells.values(), strict=True))

    first = report["stages"][0]
    counts = " and ".join(
        f"{first[split]['tokens']:,} {split}" for split in ("valid", "test") if split in first
    )
    print(f"\nScored on {counts} tokens.")
    for row in rows:
        if row.get("gain") and "valid" in row:
            print(_describe(row["gain"]))
        if row.get("run") is False:
            print(f"{row['name']} was written but not run. To run it: pip install llama-cpp-python")
    if report["overall"] and report["overall"] not in [row.get("gain") for row in rows]:
        print(f"In all, {_describe(report['overall'])}")
    print(f"\nSample: {report['sample']['prompt']}{report['sample']['continuation']}\n")
    print(f"The model and report.json are in {folder}")


def _cell(column: Any, row: dict[str, Any]) -> str:
    try:
        return column(row)
    except KeyError:  # Not every figure applies to every row.
        return ""


def _describe(gain: dict[str, Any]) -> str:
    parts = [gain["size"], *(f"{work} {gain[work]}" for work in ("prompt", "decode") if work in gain)]
    if "bits_per_byte_change" in gain:
        parts.append(f"bits/byte {gain['bits_per_byte_change']:+.1%}")
    return f"{gain['from']} to {gain['to']}: {', '.join(parts)}."
