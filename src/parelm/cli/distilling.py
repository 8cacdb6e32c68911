"""The command that makes a small model for one job."""

import functools
from pathlib import Path
from typing import Annotated

import typer

import parelm
from parelm.cli.options import (
    ChatTemplate,
    Device,
    Encoding,
    Json,
    LabelField,
    PairField,
    Switches,
    TextField,
    Tools,
)
from parelm.cli.training import DryRun, Keep, show_outcome
from parelm.core.allocator import reuse_memory


def distill(
    data: Annotated[
        str | None,
        typer.Option(help="Inputs with their answers: a table, JSON lines, conversations or tagged words."),
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(
            help="The most that the file may take, such as 2MB.",
            show_default="the smallest within a point of the tuned model",
        ),
    ] = None,
    minutes: Annotated[
        float | None, typer.Option(help="A deadline, from when any teacher has answered.", show_default="10")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The run folder.", show_default="runs/NAME")] = None,
    model: Annotated[
        str | None,
        typer.Option(help="The model to start from.", show_default="a small one that suits the job"),
    ] = None,
    unlabeled: Annotated[str | None, typer.Option(help="More inputs, with no answers.")] = None,
    teacher: Annotated[
        str | None,
        typer.Option(
            help="Answers those, or writes some: a chat model, or an OpenAI-compatible server's /v1 URL."
        ),
    ] = None,
    teacher_model: Annotated[
        str | None, typer.Option(help="The server's model. Any key is read from OPENAI_API_KEY.")
    ] = None,
    task: Annotated[str | None, typer.Option(help="The job in words, for the teacher.")] = None,
    labels: Annotated[str | None, typer.Option(metavar="A,B,C", help="The labels that it may give.")] = None,
    tools: Tools = None,
    valid: Annotated[str | None, typer.Option(help="The validation examples.")] = None,
    test: Annotated[str | None, typer.Option(help="The test examples, scored once at the end.")] = None,
    file_format: Annotated[
        str | None,
        typer.Option("--format", help="gguf makes a generative student, whatever the answers are."),
    ] = None,
    dry_run: DryRun = False,
    keep: Keep = False,
    text_field: TextField = None,
    label_field: LabelField = None,
    pair_field: PairField = None,
    encoding: Encoding = None,
    chat_template: ChatTemplate = None,
    chat_template_kwargs: Switches = None,
    seed: Annotated[int, typer.Option(help="Seeds the order of the examples and dropout.")] = 0,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Make the smallest model that does one job well. The same command again resumes it."""
    reuse_memory()
    distilling = functools.partial(
        parelm.distill,
        data,
        size=size,
        minutes=minutes,
        out=out,
        model=model,
        unlabeled=unlabeled,
        teacher=teacher,
        teacher_model=teacher_model,
        task=task,
        labels=labels,
        tools=tools,
        chat_template=chat_template,
        chat_template_kwargs=chat_template_kwargs,
        valid=valid,
        test=test,
        format=file_format,
        keep=keep,
        text_field=text_field,
        label_field=label_field,
        pair_field=pair_field,
        encoding=encoding,
        seed=seed,
        device=device,
    )
    show_outcome(distilling(dry_run=True) if dry_run else distilling(), as_json)
