"""What a run leaves to ship, and what it keeps out of that."""

import json
import shlex

import pytest
import yaml
from typer.testing import CliRunner

import parelm
from parelm.cli.main import app
from parelm.cli.run_table import print_report

from support import chats, encoders, families, tiny

SECRET = "/srv/acme-takeover"


def with_paths_everywhere(folder):
    card = {"base_model": [f"{SECRET}/base", f"..{SECRET}", "mill/Grain-1B"], "license": "other"}
    (folder / "README.md").write_text(
        f"---\n{yaml.safe_dump(card | {'license_link': f'{SECRET}/LICENSE'})}---\n"
    )
    extras = {
        "trained_on": [f"{SECRET}/a.csv"],
        "notes": {"_name_or_path": SECRET[1:], "home": f"C:{SECRET}"},
    }
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        settings = json.loads((folder / name).read_text()) if (folder / name).exists() else {}
        (folder / name).write_text(json.dumps(settings | extras))
    (folder / "LICENSE.txt").write_text("Keep this notice.")
    return folder


@pytest.mark.parametrize("kind", ["gguf", "onnx", "encoder"])
def test_no_local_path_is_shipped_and_the_license_is(kind, short_text, tmp_path):
    source = tmp_path / "acme-takeover/a|b <i>"
    if kind == "encoder":
        model = with_paths_everywhere(encoders.checkpoint(source, "classes"))
        data = encoders.write_lines(tmp_path / "texts.txt", encoders.sentences())
        run = parelm.shrink(model, data=data, size="1MB", minutes=0.01, out=tmp_path / "run")
    else:
        model = with_paths_everywhere(families.checkpoint(source)[0])
        settings = {"export": kind, "report.other_text": str(short_text)}
        run = parelm.train(
            tiny.recipe(model=str(model), steps=1), settings, data=short_text, out=tmp_path / "run"
        )
    dist = run.folder / "dist"
    for file in filter(lambda path: path.is_file(), dist.rglob("*")):
        for private in ("acme-takeover", str(tmp_path), short_text.name, parelm.__path__[0], "site-packages"):
            assert private.encode() not in file.read_bytes(), (file, private)
    card = (dist / "README.md").read_text("utf-8")
    assert yaml.safe_load(card.split("---")[1])["base_model"] == "mill/Grain-1B"
    assert "<i>" not in card
    assert run.report["sample"]["prompt"].strip() not in card
    assert (dist / "LICENSE.txt").read_text() == "Keep this notice."


def test_a_folders_name_stays_text_in_the_card_and_a_license_outlasts_an_earlier_run(short_text, tmp_path):
    model = families.checkpoint(tmp_path / "a|b <i> *c* [d](e)")[0]
    (model / "NOTICE").write_text("From the mill.")
    first = parelm.train(tiny.recipe(model=str(model), steps=1), data=short_text, out=tmp_path / "first")
    recipe = tiny.recipe(model=str(first.folder), steps=1) | {"export": "gguf"}
    dist = parelm.train(recipe, data=short_text, out=tmp_path / "second").folder / "dist"
    assert r"from a\|b \<i\> \*c\* \[d\](e) with" in (dist / "README.md").read_text("utf-8")
    assert (dist / "NOTICE").read_text() == "From the mill."


def test_an_edited_card_outlasts_a_new_report_and_the_cards_command_runs(short_text, tmp_path, monkeypatch):
    parelm.train(tiny.recipe(steps=1) | {"export": "onnx"}, data=short_text, out=tmp_path)
    card = tmp_path / "dist/README.md"
    card.write_text(edited := card.read_text("utf-8") + "Mine.\n", "utf-8")
    parelm.train(tiny.recipe(steps=1) | {"export": ["onnx", "gguf"]}, data=short_text, out=tmp_path)
    assert card.read_text("utf-8") == edited
    assert (tmp_path / "Modelfile").read_text().startswith("FROM ./model.gguf")
    monkeypatch.chdir(card.parent)
    (command,) = (line for line in edited.splitlines() if line.startswith("parelm "))
    assert CliRunner().invoke(app, shlex.split(command)[1:], catch_exceptions=False).exit_code == 0


@pytest.mark.parametrize("has_data", [False, True])
def test_the_upload_is_private_if_the_run_read_the_users_data(has_data, text, tmp_path, capsys):
    model = chats.checkpoint(tmp_path / "model", max_position_embeddings=256)
    run = parelm.shrink(model, data=text if has_data else None, size="1MB", quick=True, out=tmp_path / "run")
    print_report(run.report, str(run.folder))
    printed = capsys.readouterr().out
    assert "hf upload" in printed
    assert (". --private\n" in printed, "learned from your data" in printed) == (has_data, has_data)


def test_an_export_leaves_a_modelfile_but_never_over_another(trained, tmp_path):
    def export(name):
        arguments = ["export", str(trained.folder), "--out", str(tmp_path / name)]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    assert f"ollama create a -f {tmp_path / 'Modelfile'} " in export("a.gguf")
    (tmp_path / "b.Modelfile").write_text(mine := "FROM ./b.gguf\nSYSTEM mine\n")
    assert f"-f {tmp_path / 'b-2.Modelfile'} " in export("b.gguf")
    assert (tmp_path / "b.Modelfile").read_text() == mine
    for name, file in (("Modelfile", "a.gguf"), ("b-2.Modelfile", "b.gguf")):
        assert (tmp_path / name).read_text().startswith(f"FROM ./{file}\n")
