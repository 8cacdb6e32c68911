"""We change or delete only what we wrote, unedited, and neither a refusal nor a kill leaves anything for good."""

import shutil

import pytest
import torch

import parelm
from parelm.core.errors import UserError
from parelm.runner.run_folder import RunFolder

from support import chats, families, killing, tiny

TYPO = {"methods": [{"kind": "qat", "targets": "typo"}]}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def put(path, text="theirs"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(short_text, out):
    def run(settings=None, data=short_text, **options):
        settings = {"checkpoint.keep_finished": False} | (settings or {})
        return parelm.train(tiny.recipe(steps=2), settings, data=data, out=out, **options)

    return run


@pytest.mark.parametrize("fault", [TYPO, {"no_such_key": 1}, {"device": "cuda:99"}], ids=str)
def test_a_refused_command_leaves_nothing(fault, train, out):
    with pytest.raises(UserError):
        train(fault, data=[tiny.story(20, seed) for seed in range(5)], model=tiny.bundle())
    assert list(out.iterdir()) == []


@pytest.mark.parametrize(
    "name", ["model/config.json", "checkpoints/best.pt", "recipe.yaml", "dist/README.md"]
)
def test_what_the_user_puts_where_a_command_was_killed_early_is_not_taken_for_ours(name, train, out):
    with RunFolder(out).claimed():
        pass
    put(out / name)
    with pytest.raises(UserError, match="was not written by the run"):
        train()
    assert [path.read_text() for path in out.rglob("*") if path.is_file()] == ["theirs"]


def test_the_users_text_and_shards_in_the_data_folder_of_such_a_command_stay(train, out, short_text):
    with RunFolder(out).claimed():
        shards = parelm.prepare(tiny.recipe(), data=short_text, out=out / "data/shards").folder
    own, before = put(out / "data/notes.txt"), contents(shards)
    train()
    assert (own.read_text(), contents(shards)) == ("theirs", before)


def test_a_model_that_is_put_into_an_unfinished_run_is_not_its_result(train, trained, out):
    def stop(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(callbacks=[stop])
    shutil.copytree(trained.folder / "model", out / "model")
    with pytest.raises(UserError, match="model was not written by the run"):
        train()
    (out / "model").rename(out / "theirs")
    own = put(out / "checkpoints/best.pt")
    assert train().report["stages"][0]["training"]["steps"] == 2
    assert list((out / "checkpoints").iterdir()) == [own]


def test_edited_outputs_stay_when_the_run_exports_again(train, out):
    train({"export": ["gguf", "hf"]})
    names = ("dist/README.md", "dist/Modelfile", "report.html", "hf/generation_config.json", "dist/notes.txt")
    edited = [put(out / name, "{}") for name in names]
    train({"export": ["gguf", "hf", "onnx"]})
    assert [path.read_text() for path in edited] == ["{}"] * len(names)
    put(out / "model.gguf")
    with pytest.raises(UserError, match=r"model\.gguf .* Move it away"):
        train({"export": ["gguf"]})
    assert (out / "model.gguf").read_text() == "theirs"


def test_a_run_with_no_ledger_replaces_its_weights_and_keeps_its_card(train, out):
    train({"export": ["gguf"]})
    (out / ".outputs.json").unlink()
    card = put(out / "dist/README.md")
    train({"export": ["onnx"]})
    assert (card.read_text(), (out / "dist/model.gguf").exists()) == ("theirs", False)


def test_compare_replaces_only_its_own_unedited_page(trained, short_text, tmp_path):
    def compare():
        parelm.compare(trained, trained, data=short_text, out=page, speed=False, max_tokens=20)

    page = tmp_path / "index.html"
    compare()
    compare()
    for text in (page.read_text("utf-8").replace("Results", "Mine"), "<p>Mine</p>"):
        page.write_text(text, "utf-8")
        with pytest.raises(UserError, match=r"index\.html exists"):
            compare()
        assert page.read_text("utf-8") == text


def test_save_weights_replaces_only_its_own_file(tmp_path):
    for _ in range(2):
        parelm.save_weights(torch.nn.Linear(2, 2), tmp_path / "own.safetensors")
    path = families.checkpoint(tmp_path / "source")[0] / "model.safetensors"
    before = path.read_bytes()
    with pytest.raises(UserError, match="did not write it"):
        parelm.save_weights(torch.nn.Linear(2, 2), path)
    assert path.read_bytes() == before


def test_the_next_command_clears_what_a_kill_left_of_an_earlier_releases_export(train, out):
    train()
    before = contents(out)
    for name in (
        ".twin-x1/twin",
        ".original.gguf",
        ".model.gguf.partial",
        ".outputs.partial/model.onnx_data",
    ):
        put(out / name)
    train()
    assert contents(out) == before


@pytest.mark.slow
def test_an_export_that_is_killed_with_its_data_file_written_can_be_repeated(trained, tmp_path):
    assert not killing.survives(killing.export_until_compared, trained.folder, tmp_path / "a.onnx", True)
    assert (tmp_path / "a.onnx_data").exists()
    assert parelm.export(trained, tmp_path / "a.onnx", format="onnx").agreement
    assert [path.name for path in tmp_path.iterdir()] == ["a.onnx"]


@pytest.mark.slow
@pytest.mark.llama
@pytest.mark.parametrize("check", [0, 1])
def test_a_kill_during_a_runs_export_leaves_nothing_once_it_has_finished(
    check, text, out, tmp_path, monkeypatch
):
    source, scratch = chats.checkpoint(tmp_path / "base"), tmp_path / "scratch"
    scratch.mkdir()
    options = {"data": text, "quick": True, "minutes": 0.01, "out": out}
    assert not killing.survives(killing.shrink_until_compared, check, source, scratch, options)
    assert list(out.glob(".*.partial"))
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    parelm.shrink(parelm.load(source), **options)
    assert {path.name for path in out.rglob(".*")} <= {".lock", ".outputs.json"}
    assert not list(scratch.glob("*parelm*"))
