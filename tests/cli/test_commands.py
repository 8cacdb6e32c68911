import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import parelm
from parelm.cli.main import app
from parelm.recipes.builtins import builtin_names

from support import chats, labelled, tiny


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def as_json(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


@pytest.mark.slow
def test_the_demo_ends_with_a_table_and_a_sample(tmp_path):
    printed = run("demo", "--steps", 3, "--out", tmp_path).stdout
    lines = printed.splitlines()
    assert lines[0].startswith("Quality: ")
    table = printed.split("\n\n")[1].splitlines()
    assert [line.split()[0] for line in table[3:]] == ["teacher", "model.onnx"]
    assert max(map(len, table)) <= 100
    assert f"-f {tmp_path / 'Modelfile'}" in printed
    assert "Sample:" in printed
    assert (
        as_json("demo", "--steps", 3, "--out", tmp_path)["exports"][1]["bytes"]
        == (tmp_path / "model.gguf").stat().st_size
    )


TASKS = {
    "classify": "classes",
    "tag": "tags",
    "srl": "roles",
    "meta-parser": "trees",
    "dialogue": "dialogues",
    "multi-label": "label_sets",
    "regress": "numbers",
    "embed": "embeddings",
    "rerank": "rankings",
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", [name for name in builtin_names() if not name.endswith("-full")])
def test_every_recipe_prints_and_the_printed_file_runs(name, tmp_path):
    (tmp_path / "story.txt").write_text(tiny.story(2500), "utf-8")
    if name == "seq2seq":
        tiny.write_pairs(tmp_path / "story.txt")
    data, model = tmp_path / "story.txt", []
    if name in TASKS:
        data = labelled.write_tasks(TASKS[name], tmp_path / "tasks")
        model = (
            ["--model", tiny.bundle("bert").save(tmp_path / "bert")]
            if name not in ("meta-parser", "dialogue")
            else []
        )
    if name in ("chat", "lora"):
        data = chats.write(tmp_path / "chats.jsonl", chats.records(20))
        model = ["--model", chats.checkpoint(tmp_path / "instruct", max_position_embeddings=1024)]
    (tmp_path / "r.yaml").write_text(run("recipes", name).stdout, "utf-8")
    arguments = (
        "report.speed=false",
        "report.max_tokens=64",
        "validation.max_tokens=64",
        "batch_size=2",
        "context=32",
    )
    report = as_json(
        "train",
        tmp_path / "r.yaml",
        *arguments,
        *model,
        "--data",
        data,
        "--steps",
        2,
        "--out",
        tmp_path / "run",
    )
    assert {stage["training"]["steps"] for stage in report["stages"]} - {0} == {2}
    assert name in run("recipes").stdout


def test_eval_prints_the_scores_and_the_windows(trained, text):
    scores = as_json("eval", trained.folder, "--data", text, "--stride", 4, "--max-tokens", 100)
    assert scores["tokens"] == 99
    assert scores["loss"] == parelm.evaluate(trained, text, stride=4, max_tokens=100).loss
    assert "windows of 16 with stride 4" in run("eval", trained.folder, "--data", text, "--stride", 4).stdout


def test_generate_prints_the_prompt_and_its_continuation(trained):
    arguments = "generate", trained.folder, "--prompt", "The cat", "--seed", 3, "--max-tokens", 12
    assert run(*arguments).stdout == f"The cat{as_json(*arguments)['text']}\n"


def test_inspect_adds_up_to_the_file(trained):
    facts = as_json("inspect", trained.folder)
    assert facts["bytes"] == 4 * facts["parameters"] == 4 * trained.report["stages"][0]["parameters"]
    assert "blocks.1.ffn.down.weight" in run("inspect", trained.folder).stdout


@pytest.mark.slow
@pytest.mark.llama
def test_every_command_takes_a_gguf_file(trained, text, tmp_path):
    file = tmp_path / "a.gguf"
    assert (
        "llama.cpp gives the same token ids"
        in run("export", trained.folder, "--format", "gguf", "--out", file).stdout
    )
    losses = [as_json("eval", model, "--data", text)["loss"] for model in (trained.folder, file)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    texts = {
        as_json("generate", model, "--prompt", "Zoë", "--temperature", 0, "--max-tokens", 30)["text"]
        for model in (trained.folder, file)
    }
    assert len(texts) == 1
    assert as_json("inspect", file)["parameters"] == as_json("inspect", trained.folder)["parameters"]
    ours, theirs = as_json("bench", trained.folder, file, "--rounds", 2)["models"]
    assert (ours["runtime"], theirs["runtime"]) == ("PyTorch", "llama.cpp")
    assert min(theirs["decode"]["low"], theirs["prompt"]["low"], theirs["memory_bytes"]) > 0


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train lmm --data {text} --out {tmp}/run", "Did you mean 'lm'"),
        ("train lm --out {tmp}/run", "Give --data"),
        ("train lm --data {text} --out {tmp}/run --device tpu", "Unknown device"),
        ("eval {tmp}/nothing --data {text}", "No model at"),
        ("eval {tmp} --data {text}", "no config.json"),
        ("eval {run} --data {tmp}/nothing.txt", "No data at"),
        ("generate {run} --top-p 2", "top_p"),
        ("generate {tmp}/a.gguf", "No file at"),
        ("export {run} --format ggml --out {tmp}/a", "Unknown format"),
        ("inspect {text}", "is a file"),
    ],
)
def test_bad_input_exits_with_2_and_a_short_message(command, message, trained, text, tmp_path):
    result = run(
        *(word.format(text=text, tmp=tmp_path, run=trained.folder) for word in command.split()), status=2
    )
    assert message in result.stderr
    assert not result.stdout


def test_a_run_that_diverges_exits_with_1(text, tmp_path):
    (tmp_path / "r.yaml").write_text(json.dumps(tiny.recipe(steps=30, optimizer={"kind": "sgd", "lr": 1e30})))
    result = run("train", tmp_path / "r.yaml", "--data", text, "--out", tmp_path / "run", status=1)
    assert "Lower optimizer.lr" in result.stderr
    assert not (tmp_path / "run/model").exists()


def test_text_prints_under_an_ascii_locale(trained):
    environment = os.environ | {"LC_ALL": "C", "PYTHONIOENCODING": "ascii"}
    command = [
        sys.executable,
        "-m",
        "parelm",
        "generate",
        trained.folder,
        "--prompt",
        "Zoë 🙂",
        "--max-tokens",
        "3",
    ]
    assert subprocess.run(command, env=environment, capture_output=True, check=True).stdout.startswith(
        b"Zo\\xeb"
    )


@pytest.mark.parametrize("argument", ["--help", "recipes"])
def test_help_does_not_import_pytorch(argument):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "parelm", argument],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "parelm.cli.main" in result.stderr
    assert " torch" not in result.stderr


def test_inspect_reads_ggufs_older_version(trained, tmp_path):
    parelm.export(trained, file := tmp_path / "model.gguf", weights="q8_0")
    wanted, content = as_json("inspect", file), file.read_bytes()
    (older := tmp_path / "older.gguf").write_bytes(content[:4] + b"\2" + content[5:])
    assert as_json("inspect", older) == wanted


@pytest.mark.launch
def test_a_file_that_a_callback_leaves_open_is_flushed_at_exit(text, tmp_path):
    (tmp_path / "noting.py").write_text(
        "notes = open('notes.txt', 'w')\ndef note(progress):\n    notes.write('step ')\n"
    )
    (tmp_path / "recipe.yaml").write_text(json.dumps(tiny.recipe(steps=2) | {"callbacks": "noting:note"}))
    command = [sys.executable, "-m", "parelm", "train", "recipe.yaml", "--data", text, "--out", "run"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / "notes.txt").read_text() == "step step "
