"""Damage is refused by the file's name, a finished run's outputs come back, and users' text stays text."""

import json
import shutil

import pytest
import torch
from typer.testing import CliRunner

import parelm
from parelm.cli.main import app
from parelm.core import devices
from parelm.core.errors import UserError
from parelm.runtimes.onnx import open_session

from support import families, tiny


def flip_a_late_bit(path):
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)


def test_damaged_weights_are_refused_unless_the_checksum_is_deleted(tmp_path):
    folder = tiny.bundle().save(tmp_path / "model")
    flip_a_late_bit(folder / "model.safetensors")
    with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
        parelm.load(folder)
    header = json.loads((folder / "config.json").read_text())
    del header["checksums"]
    (folder / "config.json").write_text(json.dumps(header))
    assert parelm.load(folder).context == 128


def test_a_damaged_modules_weights_are_refused(tmp_path):
    parelm.save_weights(torch.nn.Linear(4, 4), tmp_path / "a.safetensors")
    flip_a_late_bit(tmp_path / "a.safetensors")
    with pytest.raises(UserError, match=r"a\.safetensors is damaged"):
        parelm.load_weights(torch.nn.Linear(4, 4), tmp_path / "a.safetensors")


@pytest.mark.parametrize(("layout", "name"), [("text", "tokens-00001.bin"), ("lines", "x-bounds.bin")])
def test_a_damaged_shard_or_header_is_named(layout, name, text, tmp_path):
    shards = parelm.prepare(
        tiny.recipe(), {"data.layout": layout}, data=text, out=tmp_path / "a", shard_size="2kB"
    )
    header = (
        shutil.copytree(shards, tmp_path / "b")
        / "train"
        / ("tokens.json" if layout == "text" else "examples.json")
    )
    flip_a_late_bit(shards.folder / "train" / name)
    with pytest.raises(UserError, match=f"{name} is damaged"):
        parelm.train(tiny.recipe(), data=shards, out=tmp_path / "run")
    header.write_text(json.dumps(json.loads(header.read_text()) | {"dtype": "?!"}))
    with pytest.raises(UserError, match=f"{header.name} is damaged"):
        parelm.train(tiny.recipe(), data=tmp_path / "b", out=tmp_path / "run")


def test_the_same_command_remakes_what_a_finished_run_has_lost_and_trains_nothing(short_text, tmp_path):
    def run():
        return parelm.train(tiny.recipe(steps=2) | {"export": "gguf"}, data=short_text, out=tmp_path)

    run()
    file, steps = (tmp_path / "model.gguf").read_bytes(), tiny.metrics(tmp_path)
    (tmp_path / "dist/Modelfile").write_text("FROM ./model.gguf\nSYSTEM mine\n")
    for name in ("model.gguf", "report.html", "dist/README.md"):
        (tmp_path / name).unlink()
        run()
        assert (tmp_path / name).is_file()
    (tmp_path / "report.json").write_text("{")
    shutil.rmtree(tmp_path / "stages")
    assert run().report["stages"]
    assert ((tmp_path / "model.gguf").read_bytes(), tiny.metrics(tmp_path)) == (file, steps)
    assert "SYSTEM mine" in (tmp_path / "dist/Modelfile").read_text()


@pytest.mark.parametrize(
    "setting",
    [
        "model.layers=1000000000",
        "model.width=1000000000000",
        "data.context=1000000000000",
        "report.beams=100000000",
        "batch_size=1000000000",
        "steps=1000000000000000000000000",
    ],
)
def test_an_absurd_size_is_refused_before_anything_is_written(setting, text, tmp_path):
    with pytest.raises(UserError, match=r"any machine|too large"):
        parelm.train(tiny.recipe(), [setting], data=text, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_hub_config_with_absurdly_many_layers_is_refused(tmp_path):
    folder, _ = families.checkpoint(tmp_path)
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"num_hidden_layers": 10**9}))
    with pytest.raises(UserError, match="num_hidden_layers = 1,000,000,000"):
        parelm.load(folder)


def test_formulas_and_control_characters_stay_text_and_the_run_says_what_it_read(tmp_path):
    labels = ["=1+1", "\x1b[31mred", "-5"]
    rows = "".join(
        f"{number},{word},{label}\n" for number, (word, label) in enumerate(zip("abc", labels, strict=True))
    )
    (tmp_path / "a.csv").write_text("id,text,label\n" + rows * 20)
    stage = {"model": tiny.OWN["encoder"], "head": "classifier", "steps": 40, "optimizer": {"lr": 0.02}}
    (tmp_path / "a.yaml").write_text(json.dumps(tiny.recipe(**stage)))
    arguments = ["train", tmp_path / "a.yaml", "--data", tmp_path / "a.csv", "--out", tmp_path / "run"]
    said = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, color=True).output
    assert "\x1b" not in said
    assert (
        "Read 1 file (a.csv); 60 examples to train on; text 'text'; label 'label'; unused 'id'; "
        "3 labels (\\x1b[31mred, -5, =1+1)"
    ) in said
    (tmp_path / "b.csv").write_text("text,note\na,@SUM(A1)\nc,-3.5\n")
    printed = "".join(row.text for row in parelm.predict(tmp_path / "run", tmp_path / "b.csv"))
    assert printed == "text,note,label\na,'@SUM(A1),'=1+1\nc,-3.5,-5\n"


def test_threads_follow_a_containers_quota(tmp_path, monkeypatch):
    path, before = (
        parelm.export(tiny.bundle(), tmp_path / "a.onnx", format="onnx").path,
        torch.get_num_threads(),
    )
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # joblib takes the least of this and the cgroup's quota.
    devices._follow_cpu_quota.cache_clear()
    torch.set_num_threads(3)
    try:
        options = open_session(tmp_path / path).get_session_options()
        assert (options.intra_op_num_threads, torch.get_num_threads()) == (1, 1)
    finally:
        torch.set_num_threads(before)


def test_an_earlier_releases_run_on_joined_tables_still_resumes(tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text(("text,id\n" + "The cat sees the town.,1\n" * 40) * 3)
    with monkeypatch.context() as patch:
        patch.setattr("parelm.data.readers.options.ReadOptions.rules", 0)
        first = parelm.train(tiny.recipe(steps=1), data=tmp_path / "a.csv", out=tmp_path / "run")
    tiny.as_if_begun_before_0_7(first.folder)
    first.folder.joinpath("report.json").unlink()
    assert parelm.train(tiny.recipe(steps=1), data=tmp_path / "a.csv", out=first).report == first.report
    assert "rules" not in (first.folder / "recipe.yaml").read_text()


def test_an_earlier_releases_adaptation_to_records_under_another_name_still_resumes(
    trained, tmp_path, monkeypatch
):
    (tmp_path / "a.dat").write_text('{"text": "The cat sees the town."}\n' * 40)
    arguments = {"data": tmp_path / "a.dat", "overrides": ["steps=1", "report.speed=false"]}
    with monkeypatch.context() as patch:
        patch.setattr("parelm.data.readers.options.ReadOptions.rules", 0)
        first = parelm.adapt(trained, out=tmp_path / "run", **arguments)
    tiny.as_if_begun_before_0_7(first.folder)
    assert parelm.train(first.folder / "recipe.yaml", out=first.folder).report == first.report
    with pytest.raises(UserError, match="holds records, and not prose"):
        parelm.adapt(trained, out=tmp_path / "new", **arguments)
