"""The commands that train: demo, train, shrink, adapt, prepare and recipes."""

import functools
from pathlib import Path
from typing import Annotated

import typer

import parelm
from parelm.cli.options import (
    Base,
    ChatTemplate,
    Device,
    Encoding,
    Json,
    LabelField,
    PairField,
    Switches,
    TextField,
)
from parelm.cli.output import print_json, print_table, show
from parelm.core.allocator import reuse_memory
from parelm.core.errors import RunError
from parelm.core.files import scratch_folder
from parelm.recipes.builtins import builtin_names, builtin_summary, builtin_text

Steps = Annotated[int | None, typer.Option(help="Fit every stage and its schedules into this many steps.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as data.context=128.")
]
TrainedModel = Annotated[
    str, typer.Argument(metavar="MODEL", help="A model or run folder, or a Hugging Face name or folder.")
]
Out = Annotated[Path, typer.Option(help="The run folder.")]
Valid = Annotated[str | None, typer.Option(help="The validation text.")]
Test = Annotated[str | None, typer.Option(help="The test text, scored once at the end.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the plan, and write nothing.")]
Keep = Annotated[bool, typer.Option("--keep", help="Keep the checkpoints and caches of the finished run.")]


def show_run(run: "parelm.Run", as_json: bool) -> None:
    """A run that was to fit a size fails if that has ruined its model."""
    from parelm.cli.run_table import print_report

    if not run.in_first_process:
        return
    if as_json:
        print_json({"folder": str(run.folder), **run.report})
    else:
        print_report(run.report, str(run.folder))
    if (verdict := run.report["verdict"])["outcome"] == "ruined" and run.report.get("budget"):
        raise RunError(
            f"the model is ruined. Its file is kept in {run.folder}. {verdict.get('remedy', '')}".strip()
        )


def show_outcome(outcome: "parelm.Run | parelm.Plan", as_json: bool) -> None:
    from parelm.cli.run_table import print_plan

    if isinstance(outcome, parelm.Run):
        show_run(outcome, as_json)
    elif as_json:
        print_json(vars(outcome))
    else:
        print_plan(outcome)


def demo(
    out: Out = Path("runs/demo"),
    steps: Steps = None,
    as_json: Json = False,
) -> None:
    """Run the whole pipeline, offline, on text that ships with Python."""
    reuse_memory()
    from parelm.data.sources.python_reference import write_python_reference
    from parelm.recipes.demo import DEMO_OVERRIDES

    with scratch_folder() as scratch:
        run = parelm.train(
            "compress", DEMO_OVERRIDES, data=write_python_reference(scratch), out=out, steps=steps
        )
    show_run(run, as_json)


def train(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="A built-in name or a YAML file.")],
    out: Out,
    overrides: Overrides = None,
    data: Annotated[str | None, typer.Option(help="A file, a folder or a quoted glob.")] = None,
    valid: Valid = None,
    test: Test = None,
    text_field: TextField = None,
    encoding: Encoding = None,
    label_field: LabelField = None,
    pair_field: PairField = None,
    model: Annotated[str | None, typer.Option(help="Start from this folder or Hugging Face model.")] = None,
    seed: Annotated[int | None, typer.Option(help="Seeds the weights, the data order and dropout.")] = None,
    device: Annotated[str | None, typer.Option(help="auto, cpu, cuda, cuda:N or mps.")] = None,
    steps: Steps = None,
    save_every: Annotated[
        int | None, typer.Option(metavar="STEPS", help="Save a checkpoint this often.")
    ] = None,
    processes: Annotated[
        int | None, typer.Option(help="Train in this many processes on this machine.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a recipe. The same command again resumes it."""
    reuse_memory()
    run = parelm.train(
        recipe,
        overrides or [],
        out=out,
        data=data,
        valid=valid,
        test=test,
        text_field=text_field,
        encoding=encoding,
        label_field=label_field,
        pair_field=pair_field,
        model=model,
        seed=seed,
        device=device,
        steps=steps,
        save_every=save_every,
        processes=processes,
    )
    show_run(run, as_json)


def shrink(
    model: TrainedModel,
    data: Annotated[
        str | None,
        typer.Option(
            help="Text or conversations like those it will read: a file, a folder or a quoted glob.",
            show_default="a causal model generates its own",
        ),
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(
            help="The most that the file may take: 80MB, 30% of the model's files, or a name such as q4_k_m.",
            show_default="about 4.5 bits a weight",
        ),
    ] = None,
    max_loss: Annotated[
        str | None,
        typer.Option(
            help="Find the smallest file whose perplexity rises, or whose score falls, by at most this: 2%."
        ),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The run folder.", show_default="runs/NAME")] = None,
    base: Base = None,
    dry_run: DryRun = False,
    keep: Keep = False,
    specialize: Annotated[
        bool,
        typer.Option("--specialize", help="Also learn from the text, and give up what it does not need."),
    ] = False,
    replay: Annotated[
        str | None,
        typer.Option(
            help="Train a specialist on the original's own text in this share of the steps, to forget less: 20%."
        ),
    ] = None,
    prefer: Annotated[
        str, typer.Option(help="quality, or speed: the same room, spent on the fastest shapes and formats.")
    ] = "quality",
    quick: Annotated[
        bool, typer.Option("--quick", help="Do the least work that still beats llama.cpp's own file.")
    ] = False,
    minutes: Annotated[
        float | None,
        typer.Option(
            help="A deadline for the whole command. Time to spare buys more tokens.",
            show_default="none to quantize, and 10 to train",
        ),
    ] = None,
    file_format: Annotated[
        str | None, typer.Option("--format", help="gguf or onnx. By default gguf, if it can hold the model.")
    ] = None,
    source_gguf: Annotated[
        Path | None,
        typer.Option(
            help="llama.cpp's own 16-bit conversion of MODEL, to quantize. It works for any family."
        ),
    ] = None,
    valid: Valid = None,
    test: Test = None,
    text_field: TextField = None,
    encoding: Encoding = None,
    label_field: LabelField = None,
    pair_field: PairField = None,
    layout: Annotated[str | None, typer.Option(help="text or chats, where the data could be either.")] = None,
    chat_template: ChatTemplate = None,
    chat_template_kwargs: Switches = None,
    seed: Annotated[int, typer.Option(help="Seeds the choice and order of the text.")] = 0,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Make the best model that fits a size. The same command again resumes it."""
    reuse_memory()
    shrinking = functools.partial(
        parelm.shrink,
        model,
        base=base,
        max_loss=max_loss,
        keep=keep,
        data=data,
        size=size,
        out=out,
        specialize=specialize,
        replay=replay,
        minutes=minutes,
        quick=quick,
        format=file_format,
        source_gguf=source_gguf,
        valid=valid,
        test=test,
        layout=layout,
        chat_template=chat_template,
        chat_template_kwargs=chat_template_kwargs,
        text_field=text_field,
        encoding=encoding,
        label_field=label_field,
        pair_field=pair_field,
        prefer=prefer,
        seed=seed,
        device=device,
    )
    show_outcome(shrinking(dry_run=True) if dry_run else shrinking(), as_json)


def adapt(
    model: TrainedModel,
    data: Annotated[str, typer.Option(help="The examples: a file, a folder or a quoted glob.")],
    out: Out,
    overrides: Overrides = None,
    valid: Valid = None,
    test: Test = None,
    text_field: TextField = None,
    encoding: Encoding = None,
    label_field: LabelField = None,
    seed: Annotated[int | None, typer.Option(help="Seeds the order of the examples and dropout.")] = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Fit a copy of a model to a few examples. A compressed model stays as small."""
    reuse_memory()
    run = parelm.adapt(
        model,
        overrides or [],
        data=data,
        out=out,
        seed=seed,
        device=device,
        valid=valid,
        test=test,
        text_field=text_field,
        encoding=encoding,
        label_field=label_field,
    )
    show_run(run, as_json)


def prepare(
    data: Annotated[str, typer.Option(help="A file, a folder or a quoted glob.")],
    out: Annotated[Path, typer.Option(help="The folder to make.")],
    overrides: Overrides = None,
    recipe: Annotated[str, typer.Option(help="The recipe whose tokenizer and layout to use.")] = "lm",
    model: Annotated[str | None, typer.Option(help="Use this model's tokenizer.")] = None,
    valid: Valid = None,
    test: Test = None,
    text_field: TextField = None,
    encoding: Encoding = None,
    label_field: LabelField = None,
    workers: Annotated[int | None, typer.Option(help="Threads that tokenize. By default one a core.")] = None,
    shard_size: Annotated[str, typer.Option(help="The most in one file.")] = "100MB",
    as_json: Json = False,
) -> None:
    """Tokenize once, into shards that train and eval take as --data."""
    prepared = parelm.prepare(
        recipe,
        overrides or [],
        data=data,
        out=out,
        model=model,
        workers=workers,
        shard_size=shard_size,
        valid=valid,
        test=test,
        text_field=text_field,
        encoding=encoding,
        label_field=label_field,
    )
    if as_json:
        print_json(
            {"folder": str(out), "tokens": prepared.tokens, "vocab_size": prepared.tokenizer.vocab_size}
        )
    else:
        show(f"Wrote {sum(prepared.tokens.values()):,} tokens. Train on them with --data {out}")


def recipes(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None, as_json: Json = False
) -> None:
    """List the built-in recipes, or print one to edit."""
    if name is None and as_json:
        print_json({"recipes": {builtin: builtin_summary(builtin) for builtin in builtin_names()}})
    elif name is None:
        print_table(
            ["recipe", "what it does"],
            [(builtin, builtin_summary(builtin)) for builtin in builtin_names()],
            left=2,
        )
    elif as_json:
        print_json({"name": name, "yaml": builtin_text(name)})
    else:
        show(builtin_text(name), end="")
