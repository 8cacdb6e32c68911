import shutil

import pytest
from filelock import FileLock

import parelm
from parelm.core.errors import UserError
from parelm.training.update import Backpropagation

from support import examples, tiny, training


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_report_describes_the_files_on_disk(text, tmp_path):
    (tmp_path / "valid.txt").write_text(tiny.story(40, seed=1), "utf-8")
    (tmp_path / "test.txt").write_text(tiny.story(30, seed=2), "utf-8")
    recipe = tiny.recipe(examples.PRUNE_STAGE, examples.QAT_STAGE, steps=60) | {
        "report": {"speed": True},
        "export": ["hf"],
    }
    run = parelm.train(
        recipe, data=text, valid=tmp_path / "valid.txt", test=tmp_path / "test.txt", out=tmp_path / "run"
    )
    base, pruned, quantized = run.report["stages"]
    for row in (base, pruned, quantized):
        folder = run.folder / "stages" / row["name"]
        assert row["bytes"] == (folder / "model.safetensors").stat().st_size
        for split in ("valid", "test"):
            assert row[split]["loss"] == pytest.approx(
                parelm.evaluate(folder, tmp_path / f"{split}.txt").loss
            )
        for throughput in (row["speed"]["prompt"], row["speed"]["decode"]):
            assert 0 < throughput["low"] < throughput["median"] < throughput["high"]
    assert base["bytes"] > pruned["bytes"] > quantized["bytes"]
    assert base["sparsity"] == 0 < pruned["sparsity"] == quantized["sparsity"]
    assert {"size", "prompt", "decode"} < quantized["gain"].keys()

    at_once = parelm.load(run.folder / "stages/base")
    parelm.attach(at_once.model, examples.PRUNE_STAGE["methods"], steps=0).finalize()
    assert pruned["before_recovery"]["loss"] == pytest.approx(
        parelm.evaluate(at_once, tmp_path / "valid.txt").loss
    )
    assert pruned["before_recovery"]["loss"] > pruned["valid"]["loss"]
    assert (run.folder / "hf/model.safetensors").is_file()


def test_a_finished_run_is_reported_again_and_left_alone(trained, text, tmp_path):
    before = contents(trained.folder)
    moved = shutil.copy(text, tmp_path / "moved.txt")
    assert parelm.train(tiny.recipe(steps=60), data=moved, out=trained.folder, save_every=5) == trained
    assert parelm.train(trained.folder / "recipe.yaml", out=trained.folder) == trained
    assert contents(trained.folder) == before


def test_a_changed_recipe_or_text_is_refused(trained, text, tmp_path):
    before = contents(trained.folder)
    with pytest.raises(UserError, match=r"stages\.0\.steps was 60 and is now 61"):
        parelm.train(tiny.recipe(steps=61), data=text, out=trained.folder)
    (tmp_path / "edited.txt").write_bytes(text.read_bytes().replace(b"cat", b"cot", 1))
    with pytest.raises(UserError, match="text 'train' has changed"):
        parelm.train(tiny.recipe(steps=60), data=tmp_path / "edited.txt", out=trained.folder)
    assert contents(trained.folder) == before


def test_a_folder_in_use_or_of_other_files_is_refused(text, tmp_path):
    (tmp_path / "busy").mkdir()
    with FileLock(tmp_path / "busy/.lock"), pytest.raises(UserError, match="Another run"):
        parelm.train(tiny.recipe(), data=text, out=tmp_path / "busy")
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(UserError, match="holds other files"):
        parelm.train(tiny.recipe(), data=text, out=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2"])
def test_a_hugging_face_model_is_fine_tuned_pruned_and_quantized(family, text, tmp_path):
    tokenizer = tiny.tokenizer()
    network = tiny.model(family, tokenizer.vocab_size)._network
    network.save_pretrained(tmp_path / "hf")
    tokenizer.save(tmp_path / "hf")
    overrides = {
        "data.context": 16,
        "methods": [examples.PRUNE, *examples.QAT_STAGE["methods"]],
        "optimizer.lr": 3e-3,
        "export": "gguf",
        "report.speed": False,
    }
    run = parelm.train("lm", overrides, model=tmp_path / "hf", data=text, steps=20, out=tmp_path / "run")
    (original,), (stage,) = run.report["originals"], run.report["stages"]
    assert stage["valid"]["loss"] < original["valid"]["loss"] - 0.5
    assert original["bytes"] == (tmp_path / "hf/model.safetensors").stat().st_size
    assert stage["gain"]["size_ratio"] == original["bytes"] / stage["bytes"]
    assert run.report["exports"][0]["bytes"] < (tmp_path / "hf/model.safetensors").stat().st_size / 4


def test_a_run_inside_its_data_folder_can_gain_an_export_later(text, tmp_path):
    shutil.copy(text, tmp_path)
    first = parelm.train(tiny.recipe(), data=tmp_path, out=tmp_path / "run")
    second = parelm.train(tiny.recipe(), ["export=hf"], data=tmp_path, out=tmp_path / "run")
    assert (second.report["stages"], len(second.report["exports"])) == (first.report["stages"], 1)
    assert len({path.stat().st_mode for path in (tmp_path / "run/hf").iterdir()}) == 1


def test_short_windows_keep_the_tokens_of_a_step_and_the_steps_of_an_epoch(short_text, tmp_path, monkeypatch):
    real, shapes = Backpropagation.__call__, []

    def watched(self, batches):
        shapes.append(tuple(batches[0].inputs.shape))
        return real(self, batches)

    monkeypatch.setattr(Backpropagation, "__call__", watched)
    for name, share in (("plain", 0), ("short", "75%")):
        recipe = tiny.recipe(steps=None, epochs=1, batch_size=8, short_windows=share)
        training.stages_only(recipe, short_text, tmp_path / name)
    half = len(shapes) // 2
    assert shapes[:half] == [(8, 16)] * half
    assert shapes[half:] == ([(8, 16), (32, 4), (32, 4), (32, 4)] * half)[:half]
