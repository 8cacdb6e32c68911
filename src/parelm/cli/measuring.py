"""The commands that measure models: compare, inspect and bench."""

import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import parelm
from parelm.cli.options import Device, Encoding, Json, LabelField, Model, PairField, TextField
from parelm.cli.output import print_json, print_table, show
from parelm.core.units import format_bytes, format_throughput


def compare(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="ORIGINAL MODEL...", help="Folders, hub names, or GGUF or ONNX files of any tool's."
        ),
    ],
    data: Annotated[str, typer.Option(help="Text, conversations or a task's examples.")],
    out: Annotated[Path | None, typer.Option(help="Write an HTML page here.")] = None,
    max_tokens: Annotated[int, typer.Option(help="About so many are scored, from all over the data.")] = 4096,
    speed: Annotated[bool, typer.Option(help="Time the models, in turns.")] = True,
    text_field: TextField = None,
    encoding: Encoding = None,
    label_field: LabelField = None,
    pair_field: PairField = None,
    layout: Annotated[str | None, typer.Option(help="text or chats, where the data could be either.")] = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Set models against their original: size, speed, score, KL divergence and answers."""
    from parelm.report.comparison import comparison_notes, comparison_table

    comparison = parelm.compare(
        *models,
        data=data,
        out=out,
        max_tokens=max_tokens,
        speed=speed,
        text_field=text_field,
        encoding=encoding,
        label_field=label_field,
        pair_field=pair_field,
        layout=layout,
        device=device,
    )
    if as_json:
        print_json(vars(comparison))
        return
    columns = comparison_table(comparison)
    print_table(list(columns), zip(*columns.values(), strict=True), left=2)
    show("", *comparison_notes(comparison), sep="\n")
    for row in comparison.answers:
        print()
        texts = (textwrap.shorten(text, 160, placeholder=" ...") for text in (row["prompt"], *row["answers"]))
        for name, text in zip(("Prompt", *models), texts, strict=True):
            show(f"{name}: {text}")
    show("\nFor all this as a page, add --out comparison.html" if out is None else f"\nThe page is {out}")


def inspect(model: Model, as_json: Json = False) -> None:
    """Show the shape, sparsity, bits and bytes of each tensor."""
    from parelm.evaluation.inspection import inspect_tensors

    tensors = inspect_tensors(model)
    parameters, size = sum(tensor.parameters for tensor in tensors), sum(tensor.bytes for tensor in tensors)
    if as_json:
        print_json(
            {"parameters": parameters, "bytes": size, "tensors": [asdict(tensor) for tensor in tensors]}
        )
        return
    rows = [
        (
            tensor.name,
            tensor.format,
            " x ".join(map(str, tensor.shape)),
            "" if tensor.sparsity is None else f"{tensor.sparsity:.1%}",
            f"{tensor.zeros:.1%}",
            f"{tensor.bits:.2f}",
            f"{tensor.bytes:,}",
        )
        for tensor in tensors
    ]
    print_table(["tensor", "format", "shape", "pruned", "zeros", "bits", "bytes"], rows, left=2)
    show(f"\n{parameters:,} parameters in {format_bytes(size)}: {8 * size / parameters:.2f} bits each.")


def bench(
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help="Folders, hub names or exported files.")
    ],
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each model takes.")] = 5,
    prompt_tokens: Annotated[int, typer.Option(min=1, max=1 << 17, help="Tokens read in one call.")] = 256,
    decode_tokens: Annotated[
        int, typer.Option(min=1, max=1 << 17, help="Tokens decoded one at a time.")
    ] = 64,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Time prompt processing and decoding, taking turns, and measure memory."""
    from parelm.evaluation.memory import running_memory_bytes
    from parelm.evaluation.speed import measure_speeds
    from parelm.runtimes.opening import open_runtime

    speeds = measure_speeds(
        [open_runtime(model, device) for model in models], rounds, prompt_tokens, decode_tokens
    )
    results = [
        {"model": model, **asdict(speed), "memory_bytes": running_memory_bytes(model, device)}
        for model, speed in zip(models, speeds, strict=True)
    ]
    if as_json:
        print_json({"models": results})
        return
    rows = [
        (
            row["model"],
            row["runtime"],
            format_throughput(row["prompt"]),
            format_throughput(row["decode"]),
            format_bytes(row["memory_bytes"]),
        )
        for row in results
    ]
    print_table(["model", "runtime", "prompt tokens/s", "decode tokens/s", "memory"], rows, left=2)
    for model, speed in zip(models[1:], speeds[1:], strict=True):
        changes = [f"prompt {speed.prompt.against(speeds[0].prompt)}"]
        if speed.decode and speeds[0].decode:
            changes.append(f"decode {speed.decode.against(speeds[0].decode)}")
        show(f"{models[0]} to {model}: {', '.join(changes)}.")
