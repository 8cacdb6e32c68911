"""Arguments that several commands share."""

from typing import Annotated

import typer

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A model or run folder, a Hugging Face name or folder, or an exported file."
    ),
]
Json = Annotated[
    bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")
]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or mps.")]
TextField = Annotated[str | None, typer.Option(help="The JSONL field or CSV column that holds the text.")]
LabelField = Annotated[str | None, typer.Option(help="The one that holds a classifier's label.")]
Trusting = Annotated[
    bool,
    typer.Option("--trust-remote-code", help="Run the Python code that comes with a Hugging Face model."),
]
