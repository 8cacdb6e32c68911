"""The command `chat`."""

import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from parelm.cli.options import (
    Device,
    Json,
    Model,
    RepetitionPenalty,
    Seed,
    Switches,
    Temperature,
    Tools,
    TopK,
    TopP,
)
from parelm.cli.output import print_json, show


def _typed_lines() -> Iterator[str]:
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        show(
            f"Type a message. End the chat with {'Ctrl-Z' if sys.platform == 'win32' else 'Ctrl-D'}.",
            file=sys.stderr,
        )
    while True:
        if at_terminal:
            show("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()


def chat(
    model: Model,
    prompt: Annotated[
        str | None, typer.Option(help="Ask this once. Otherwise each line of standard input is a message.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    tools: Tools = None,
    chat_template_kwargs: Switches = None,
    max_tokens: Annotated[int, typer.Option(help="The most tokens in an answer.")] = 512,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    repetition_penalty: RepetitionPenalty = 1.0,
    seed: Seed = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Talk to a model through its chat template, streaming, and with the history kept."""
    from parelm.api.arguments import switches_of, tools_of
    from parelm.core.config import parse
    from parelm.inference.chat import Chat
    from parelm.inference.generate import Sampling
    from parelm.runtimes.opening import open_runtime

    drawing = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    given = {name: value for name, value in drawing.items() if value is not None}
    sampling = parse(
        Sampling,
        given | {"max_tokens": max_tokens, "repetition_penalty": repetition_penalty},
        "sampling options",
    )
    listed, switches = tools_of(tools) or (), switches_of(chat_template_kwargs)
    session, text = Chat(open_runtime(model, device), sampling, system, listed, switches), ""
    for message in _typed_lines() if prompt is None else [prompt]:
        for piece in session.answer(message):
            if not as_json:
                show(piece, end="", flush=True)
        if not as_json:
            show(flush=True)
        text = session.messages[-1]["content"]
        session.warn_if_cut()
    if as_json:
        print_json({"text": text, "stopped": session.stopped, "messages": session.messages})
