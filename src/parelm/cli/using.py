"""The commands that use a finished model: eval, generate, predict and export."""

import io
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import parelm
from parelm.cli.options import (
    Base,
    Device,
    Encoding,
    Json,
    LabelField,
    Model,
    PairField,
    RepetitionPenalty,
    Seed,
    Switches,
    Temperature,
    TextField,
    Tools,
    TopK,
    TopP,
)
from parelm.cli.output import print_json, print_table, printable, show
from parelm.core.allocator import reuse_memory

Beams = Annotated[int | None, typer.Option(help="For an encoder-decoder. By default 4; 1 is greedy.")]
Cache = Annotated[
    int | None,
    typer.Option(metavar="TOKENS", help="Mix in a neural cache of so many recent tokens, such as 2000."),
]
Episodes = Annotated[
    Path | None, typer.Option(help="A MetaLWOz test specification. The model adapts afresh to each episode.")
]
Retrieval = Annotated[bool, typer.Option("--retrieval", help="Reply with a turn of the episode's support.")]


def evaluate(
    model: Model,
    data: Annotated[
        str, typer.Option(help="A file, a quoted glob, or a folder, of which the test split is used.")
    ],
    context: Annotated[
        int | None, typer.Option(help="Tokens in a window. By default, as in training.")
    ] = None,
    stride: Annotated[
        int | None, typer.Option(help="Tokens between windows. By default, the context.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Use only this many tokens from the start.")] = None,
    separate_windows: Annotated[
        bool, typer.Option("--separate-windows", help="Disjoint windows, the first token of each unscored.")
    ] = False,
    batch_size: Annotated[
        int | None, typer.Option(help="Windows at a time. It never changes the score.")
    ] = None,
    beams: Beams = None,
    cache: Cache = None,
    text_field: TextField = None,
    encoding: Encoding = None,
    source_field: Annotated[str | None, typer.Option(help="The field or column of a pair's source.")] = None,
    target_field: Annotated[str | None, typer.Option(help="The field or column of its target.")] = None,
    layout: Annotated[str | None, typer.Option(help="text, lines, pairs, halves or chats.")] = None,
    reader: Annotated[str | None, typer.Option(help="Your own reader, as module:Class.")] = None,
    label_field: LabelField = None,
    pair_field: PairField = None,
    episodes: Episodes = None,
    retrieval: Retrieval = False,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Score a model: by its kind, perplexity, exact match, BLEU, accuracy, F1, LAS, recall or MRR."""
    scores = parelm.evaluate(
        model,
        data,
        context=context,
        stride=stride,
        max_tokens=max_tokens,
        separate_windows=separate_windows,
        batch_size=batch_size,
        text_field=text_field,
        encoding=encoding,
        beams=beams,
        cache=cache,
        layout=layout,
        source_field=source_field,
        target_field=target_field,
        reader=reader,
        label_field=label_field,
        pair_field=pair_field,
        episodes=episodes,
        retrieval=retrieval,
        device=device,
    )
    if as_json:
        print_json(asdict(scores))
        return
    if isinstance(scores, parelm.ChatScores):
        _print_scores({name: value for name, value in asdict(scores).items() if name != "stride"})
        return
    if not isinstance(scores, parelm.Scores):
        _print_scores(asdict(scores))
        return
    show(f"loss           {scores.loss:.4f}")
    show(f"perplexity     {scores.perplexity:.2f}")
    show(f"bits per byte  {scores.bits_per_byte:.4f}")
    windows = "separate windows" if separate_windows else "windows"
    show(f"tokens         {scores.tokens:,}, in {windows} of {scores.context} with stride {scores.stride}")


def _figure(value: float | None) -> str:
    return "" if value is None else format(value, "," if isinstance(value, int) else ".4f")


def _print_scores(scores: dict[str, Any]) -> None:
    domains, width = scores.pop("domains", {}), max(14, *map(len, scores)) + 1
    for name, value in scores.items():
        if value is not None:
            show(f"{name.replace('_', ' '):{width}}{_figure(value)}")
    if names := list(dict.fromkeys(name for figures in domains.values() for name in figures)):
        rows = [
            (domain, *(_figure(figures.get(name)) for name in names)) for domain, figures in domains.items()
        ]
        print()
        print_table(["domain", *(name.replace("_", " ") for name in names)], rows)


def predict(
    model: Model,
    data: Annotated[str, typer.Option(help="A file, a folder or a quoted glob. Every row is answered.")],
    text_field: TextField = None,
    encoding: Encoding = None,
    label_field: LabelField = None,
    pair_field: PairField = None,
    prompt_name: Annotated[
        str | None, typer.Option(help="One of an embedder's prompts, such as query.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A chat model's system message.")] = None,
    tools: Tools = None,
    max_tokens: Annotated[
        int | None, typer.Option(help="The most in its answer.", show_default="512")
    ] = None,
    chat_template_kwargs: Switches = None,
    episodes: Episodes = None,
    retrieval: Retrieval = False,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Classify, tag, parse, embed, rerank or answer, and print the result in the input's own format."""
    fields: dict[str, Any] = {
        "text_field": text_field,
        "label_field": label_field,
        "pair_field": pair_field,
        "prompt_name": prompt_name,
        "encoding": encoding,
        "system": system,
        "tools": tools,
        "max_tokens": max_tokens,
        "chat_template_kwargs": chat_template_kwargs,
    }
    found = parelm.predict(model, data, episodes=episodes, retrieval=retrieval, device=device, **fields)
    if as_json:
        print_json({"predictions": [example for item in found for example in item.examples]})
        return
    if isinstance(sys.stdout, io.TextIOWrapper):  # It is a file's content, which no locale may change.
        sys.stdout.reconfigure(encoding="utf-8")
    sys.stdout.writelines(printable(item.text) if sys.stdout.isatty() else item.text for item in found)


def generate(
    model: Model,
    prompt: Annotated[
        str, typer.Option(help="The text to continue or translate, or a dialogue with a turn to a line.")
    ] = "",
    max_tokens: Annotated[int, typer.Option(help="The most tokens to add.")] = 100,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    repetition_penalty: RepetitionPenalty = 1.0,
    seed: Seed = None,
    beams: Beams = None,
    cache: Cache = None,
    length_penalty: Annotated[
        float, typer.Option(help="Higher lets beam search prefer longer targets.")
    ] = 1.0,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Continue a prompt, streaming. Other kinds of model translate it, reply, label it or fill its masks."""
    drawing = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    pieces = parelm.stream(
        model,
        prompt,
        device=device,
        max_tokens=max_tokens,
        **{name: value for name, value in drawing.items() if value is not None},
        repetition_penalty=repetition_penalty,
        seed=seed,
        beams=beams,
        cache=cache,
        length_penalty=length_penalty,
        echo=not as_json,
    )
    if as_json:
        print_json({"prompt": prompt, "text": "".join(pieces)})
        return
    for piece in pieces:
        show(piece, end="", flush=True)
    print()


def export(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A model or run folder, or a Hugging Face model.")
    ],
    out: Annotated[Path, typer.Option(help="The file or folder to make.")],
    export_format: Annotated[
        str, typer.Option("--format", help="gguf, onnx, hf, npz, or peft for an adapter alone.")
    ] = "gguf",
    weights: Annotated[
        str, typer.Option(help="The file's type for a float model: f16, f32, q8_0 or q4_0.")
    ] = "f16",
    base: Base = None,
    as_json: Json = False,
) -> None:
    """Convert a model, reload it in the target runtime, and compare."""
    reuse_memory()
    result = parelm.export(model, out, format=export_format, weights=weights, base=base)
    if as_json:
        print_json(asdict(result))
        return
    from parelm.cli.run_table import print_export

    print_export(result)
