"""Files that earlier releases wrote still open, and give the results that they gave then."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import parelm

RELEASES = sorted(Path(__file__).with_name("stored").iterdir())
every_release = pytest.mark.parametrize("stored", RELEASES, ids=lambda folder: folder.name)


def expected(stored):
    return json.loads((stored / "expected.json").read_text())


def data_for(stored, name):
    return stored / expected(stored).get("data", {}).get(name, "story.txt")


@every_release
def test_models_score_as_they_did(stored):
    for name, loss in expected(stored)["losses"].items():
        scores = parelm.evaluate(stored / name, data_for(stored, name), max_tokens=200)
        assert scores.loss == pytest.approx(loss, rel=2e-3), name


def test_a_modules_weights_give_what_they_did():
    stored = RELEASES[0]
    model = parelm.load_weights(
        nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)), stored / "module.safetensors"
    )
    assert model(torch.ones(8)).tolist() == pytest.approx(expected(stored)["module_output"], abs=1e-5)


@every_release
def test_an_unfinished_run_resumes_from_its_checkpoint_token_stores_and_teacher_cache(
    stored, tmp_path, caplog
):
    run = shutil.copytree(stored / "run", tmp_path / "run")
    with caplog.at_level("INFO", "parelm"):
        report = parelm.train(run / "recipe.yaml", data=data_for(stored, "run"), out=run).report
    assert "student: resuming from step" in caplog.text
    assert "Storing the teacher's" not in caplog.text
    assert report["stages"][-1]["valid"]["loss"] == pytest.approx(expected(stored)["resumed_loss"], rel=2e-3)


HEADERS = {
    "config.json": lambda stored: parelm.load(stored / "parser"),
    "run.json": None,
    "manifest.json": None,
    "examples.json": None,
    "prepared.json": lambda stored: parelm.evaluate(stored / "parser", stored / "shards"),
}


@pytest.mark.parametrize("name", HEADERS)
def test_a_newer_version_of_each_format_is_refused_by_name(name, tmp_path):
    stored = shutil.copytree(RELEASES[2], tmp_path / "stored")
    for path in stored.rglob(name):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(parelm.UserError, match=rf"{name} has parelm-\w+ format 99.*Upgrade parelm"):
        (HEADERS[name] or resumed)(stored)


def resumed(stored):
    return parelm.train(stored / "run/recipe.yaml", data=data_for(stored, "run"), out=stored / "run")
