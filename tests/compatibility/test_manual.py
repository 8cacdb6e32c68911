"""The manual's commands run, its links lead somewhere, and its reference is the schema's."""

import contextlib
import json
import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
from typer.main import get_command
from typer.testing import CliRunner

import parelm
from parelm.cli.main import COMMANDS, app
from parelm.data.labeled.scheme import with_scheme
from parelm.models.task_model import with_head
from parelm.models.weights import count_parameters
from parelm.recipes.builtins import builtin_names
from parelm.recipes.loading import load_recipe

from support import chats, encoders, labelled, tiny

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BRIEF = ["report.speed=false", "report.max_tokens=300", "validation.max_tokens=64"]


def commands_in(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    lines = (line for block in blocks for line in block.splitlines() if line.startswith("parelm "))
    return [shlex.split(line.partition(" > ")[0], comments=True)[1:] for line in lines]


def write_the_readers_files():
    """Under the names that the manual uses. A hub model's name is a folder with a tiny one."""
    story = tiny.story(1500)
    for name in ("corpus/a.txt", "chats/a.txt", "notes.txt", "few.txt", "test.txt"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(story, "utf-8")
    Path("pairs").mkdir()
    tiny.write_pairs(Path("pairs/a.tsv"))
    for layout, names in {
        "classes": ("intents", "new", "more"),
        "trees": ("twenty", "tagged"),
        "dialogues": ("more-chats",),
    }.items():
        for name in names:
            labelled.write(layout, Path(), 20, name=name)
    labelled.write_tasks("dialogues", Path("domains"))
    labelled.write_tasks("trees", Path("treebanks"))
    Path("episodes.jsonl").write_text(
        json.dumps({"target_dlg": "mill-0", "support_dlgs": ["mill-1"], "predict_turn": 1})
    )
    chats.write(Path("support.jsonl"), chats.records(40))
    chats.write(Path("held-out.jsonl"), chats.records(4))
    chats.checkpoint(Path("HuggingFaceTB/SmolLM2-135M-Instruct"), max_position_embeddings=1024)
    hub = {
        "HuggingFaceTB/SmolLM2-135M": ("llama", {}),
        "distilbert/distilgpt2": ("gpt2", {"n_positions": 256}),
        "distilbert/distilbert-base-uncased": ("distilbert", {}),
        "sentence-transformers/all-MiniLM-L6-v2": ("bert", {}),
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": ("bert", {}),
    }
    for name, (family, settings) in hub.items():
        tiny.bundle(family, **settings).save(name)
    encoders.checkpoint(
        Path("distilbert/distilbert-base-uncased-finetuned-sst-2-english"), "classes", "distilbert"
    )
    encoders.write_lines(Path("reviews.txt"), encoders.sentences())


def shortened(arguments):
    more = {"train": ["--steps", "1", *BRIEF], "adapt": ["steps=2", *BRIEF], "shrink": ["--minutes", "0.02"]}
    more["distill"] = ["--minutes", "0.4"]
    fewer = ["--processes", "2"] if "--processes" in arguments else []
    return [*arguments, *more.get(arguments[0], []), *fewer]


@pytest.mark.launch
@pytest.mark.parametrize("page", list(filter(commands_in, PAGES)), ids=lambda page: page.name)
def test_a_pages_commands_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_the_readers_files()
    if page.name == "exports.md":  # It goes on from the README.
        parelm.train(tiny.recipe(), data="corpus", out="runs/small")
    for arguments in commands_in(page):
        result = CliRunner().invoke(app, shortened(arguments), catch_exceptions=False)
        assert result.exit_code == 0, (arguments, result.stderr)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_help_has_an_example_that_its_command_accepts(name):
    example = re.search(rf"Example:\s+parelm {name} (.*)", CliRunner().invoke(app, [name, "--help"]).stdout)[
        1
    ]
    assert get_command(app).commands[name].make_context(name, shlex.split(example)).params


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_the_tables_of_results_are_the_measured_ones():
    page = runpy.run_path(str(ROOT / "benchmarks/page.py"))
    results = json.loads(page["RESULTS"].read_text("utf-8"))
    for path in page["PAGES"]:
        text = path.read_text("utf-8")
        assert page["filled"](text, results) == text
        emptied = re.sub(r"^\|.*\n(?=<!-- end -->)", "", text, flags=re.MULTILINE)
        assert page["filled"](emptied, results) == text != emptied


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("notes.txt", "lm"),
        ("intents.csv", "classify"),
        ("names.conll", "tag"),
        ("support.jsonl", "chat"),
        ("calls.jsonl", "chat"),
        ("search.jsonl", "embed"),
        ("pairs.tsv", "seq2seq"),
    ],
)
def test_a_sample_of_data_is_read_by_its_recipe(name, recipe, tmp_path, caplog):
    samples = re.findall(
        r"^`(\S+)` .*:\n\n```\w+\n([^`]*)```",
        (ROOT / "docs/reference/data.md").read_text("utf-8"),
        re.MULTILINE,
    )
    for file, content in samples:
        (tmp_path / file).write_text(content, "utf-8")
    model = tmp_path / "model"
    if recipe in ("classify", "tag", "embed"):
        encoders.checkpoint(model, None, "bert", "AutoModel")
    elif recipe == "chat":
        chats.checkpoint(model, max_position_embeddings=1024)
    options = {"model": model} if model.exists() else {}
    shards = parelm.prepare(
        recipe, ["data.hold_out=0"], data=tmp_path / name, out=tmp_path / "shards", **options
    )
    assert shards.tokens["train"] > 3
    assert not [record.message for record in caplog.records if "skipped" in record.message.lower()]


def test_the_key_reference_is_the_schemas():
    assert (ROOT / "docs/reference/keys.md").read_text("utf-8") == runpy.run_path(
        str(ROOT / "scripts/key_reference.py")
    )["reference"]() + "\n"


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.hub] if name == "dialogue-full" else [])
        for name in builtin_names()
        if name.endswith("-full")
    ],
)
def test_a_full_recipe_builds_its_models(name):
    recipe = load_recipe(name)
    for index, stage in enumerate(recipe.stages):
        if (start := recipe.start_of(index)) not in recipe.stage_names:
            with torch.device("meta") if stage.head is None else contextlib.nullcontext():
                model = (
                    parelm.load(start).model
                    if isinstance(start, str)
                    else start.build(267_735 if stage.head is None else 100)
                )
            if stage.head is not None:
                model = with_head(
                    model,
                    stage.head,
                    with_scheme(tiny.tokenizer(), stage.head.task, recipe.data.inputs, ["B-X"]),
                )
            assert model.task in (stage.objective.tasks or [model.task])
            assert count_parameters(model) > 500_000
