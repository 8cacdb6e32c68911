"""Repeating a command runs its stored recipe, whatever defaults have changed since."""

import json
from pathlib import Path

import pytest
import yaml

import parelm
from parelm.core.errors import UserError
from parelm.recipes.loading import load_recipe
from parelm.runner.run_folder import RunFolder

from support import tiny


def release(monkeypatch, lr):
    """Its built-in recipe has this learning rate."""
    text = yaml.safe_dump(tiny.recipe(steps=4, optimizer={"lr": lr}))
    monkeypatch.setattr("parelm.recipes.loading.builtin_text", lambda _: text)


def stop_at_step_two(progress):
    if progress.step == 2:
        raise KeyboardInterrupt


def test_a_later_release_finishes_a_run_with_the_settings_that_it_began_with(text, tmp_path, monkeypatch):
    release(monkeypatch, 0.01)
    whole = parelm.train("lm", ["batch_size=2"], data=text, out=tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        parelm.train("lm", ["batch_size=2"], data=text, out=tmp_path / "run", callbacks=[stop_at_step_two])
    release(monkeypatch, 0.02)
    for changed in (["batch_size=3"], []):
        with pytest.raises(UserError, match="another recipe"):
            parelm.train("lm", changed, data=text, out=tmp_path / "run")
    run = parelm.train("lm", ["batch_size=2", "export=hf"], data=text, out=tmp_path / "run", save_every=1)
    assert tiny.same_tensors(tiny.stored_weights(run.folder), tiny.stored_weights(whole.folder))
    assert (run.folder / "hf").is_dir()


def test_a_run_with_no_record_of_its_command_keeps_the_defaults_of_its_day(trained, text, tmp_path):
    def run(**settings):
        recipe = tiny.recipe(steps=0, methods=[{"kind": "gptq", "tokens": 64, **settings}])
        return parelm.train(recipe, model=trained, data=text, out=tmp_path).report

    report = run(choices=["q4_0", "q8_0"])
    header = json.loads((tmp_path / "run.json").read_text())
    del header["typed"]
    (tmp_path / "run.json").write_text(json.dumps(header))
    assert run() == report
    with pytest.raises(UserError, match="tokens was 64 and is now 32"):
        run(tokens=32)
    with pytest.raises(UserError, match="tokens was 64 and is now 16384"):
        parelm.train(tiny.recipe(steps=0, methods=[{"kind": "gptq"}]), model=trained, data=text, out=tmp_path)


@pytest.mark.parametrize("killed_at", ["model", "stages", "metrics.jsonl"])
def test_a_run_that_is_killed_while_it_is_forgotten_is_still_that_run(killed_at, text, tmp_path, monkeypatch):
    def rename(path, target):
        if path.name == killed_at:
            raise KeyboardInterrupt
        return real(path, target)

    real, recipe = Path.rename, tiny.recipe(steps=2) | {"export": "gguf"}
    weights = tiny.stored_weights(parelm.train(recipe, data=text, out=tmp_path).folder)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename)
        with pytest.raises(KeyboardInterrupt):
            RunFolder(tmp_path).forget_run()
    with pytest.raises(UserError, match="another recipe"):
        parelm.train(tiny.recipe(steps=3), data=text, out=tmp_path)
    assert tiny.same_tensors(
        tiny.stored_weights(parelm.train(recipe, data=text, out=tmp_path).folder), weights
    )


@pytest.mark.parametrize(
    ("overrides", "lengths"),
    [
        ([("minutes", 2)], (None, None, 2)),
        ([("epochs", 3), ("minutes", 2)], (None, 3, 2)),
        ([("minutes", 2), ("epochs", 3), ("steps", 5)], (5, None, None)),
    ],
)
def test_a_length_replaces_the_recipes_but_epochs_and_minutes_go_together(overrides, lengths):
    (stage,) = load_recipe(tiny.recipe(steps=4), overrides).stages
    assert (stage.steps, stage.epochs, stage.minutes) == lengths
