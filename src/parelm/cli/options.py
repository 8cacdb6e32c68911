"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A model or run folder, a Hugging Face name or folder, an adapter, or an exported file.",
    ),
]
Json = Annotated[
    bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")
]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or mps.")]
TextField = Annotated[str | None, typer.Option(help="The JSONL field or CSV column that holds the text.")]
LabelField = Annotated[str | None, typer.Option(help="The one that holds a classifier's label.")]
Temperature = Annotated[
    float | None, typer.Option(help="0 always takes the likeliest token.", show_default="the model's, or 0.8")
]
TopK = Annotated[
    int | None,
    typer.Option(help="Draw from this many tokens. 0 allows all.", show_default="the model's, or 40"),
]
TopP = Annotated[
    float | None,
    typer.Option(
        help="Draw from the fewest tokens that hold this probability.", show_default="the model's, or 1"
    ),
]
RepetitionPenalty = Annotated[float, typer.Option(help="Divides the probability of tokens already used.")]
Seed = Annotated[int | None, typer.Option(help="Makes the text repeatable.")]
Trusting = Annotated[
    bool,
    typer.Option("--trust-remote-code", help="Run the Python code that comes with a Hugging Face model."),
]
Base = Annotated[
    str | None,
    typer.Option(metavar="MODEL", help="The base of an adapter, in place of the one that it names."),
]
PairField = Annotated[str | None, typer.Option(help="The one that holds a pair's second text, or a passage.")]
Tools = Annotated[Path | None, typer.Option(metavar="FILE", help="A JSON file of the tools' schemas.")]
ChatTemplate = Annotated[
    str | None, typer.Option(help="chatml or a Jinja file, in place of the model's own.")
]
Switches = Annotated[
    str | None,
    typer.Option(metavar="JSON", help='The template\'s own switches, such as {"enable_thinking": false}.'),
]
Encoding = Annotated[str | None, typer.Option(help="Of text files that are not Unicode, such as cp1251.")]
