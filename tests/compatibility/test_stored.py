"""Files that earlier releases wrote still open, and give the results that they gave then."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import parelm
from parelm.cli.run_table import print_report
from parelm.report.measuring import REPORT_FORMAT

from support import mock_teacher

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


def test_a_run_that_stopped_between_two_blocks_resumes(tmp_path, caplog):
    run = shutil.copytree(RELEASES[3] / "quantizing", tmp_path / "run")
    saved = load_file(run / "checkpoints/blocks-002/part-001.safetensors")
    parelm.train(run / "recipe.yaml", data=RELEASES[0] / "story.txt", out=run)
    finished = load_file(run / "model/model.safetensors")
    assert "damaged" not in caplog.text
    assert all(torch.equal(finished[name], tensor) for name, tensor in saved.items())
    assert "blocks.1.ffn.down.weight:codes" in finished


def test_a_teacher_is_asked_only_for_the_answers_that_are_missing(tmp_path):
    shutil.copytree(Path(__file__).with_name("stored_teacher"), tmp_path / "teacher")
    with mock_teacher.serving() as mock:
        mock_teacher.label(tmp_path, mock.url)
    assert len(mock.answered) == len(mock_teacher.TEXTS) - 10


def resumed(stored):
    return parelm.train(stored / "run/recipe.yaml", data=data_for(stored, "run"), out=stored / "run")


def newer(content):
    """Of the same length, so that a binary file stays whole."""
    return re.sub(rb'(format_version\\?": ?)\d', rb"\g<1>9", content)


@pytest.mark.parametrize(
    ("release", "name", "use"),
    [
        *((0, name, resumed) for name in ("run.json", "manifest.json", "tokens.json", "teacher.json")),
        (
            0,
            "module.safetensors",
            lambda stored: parelm.load_weights(nn.Identity(), stored / "module.safetensors"),
        ),
        (2, "examples.json", resumed),
        (3, "parelm.json", lambda stored: parelm.load(stored / "adapter")),
        (2, "config.json", lambda stored: parelm.load(stored / "parser")),
        (2, "prepared.json", lambda stored: parelm.evaluate(stored / "parser", stored / "shards")),
        (2, "parser.onnx", lambda stored: parelm.evaluate(stored / "parser.onnx", stored / "shards")),
        (2, "report.json", lambda stored: REPORT_FORMAT.read(stored / "report.json")),
    ],
)
def test_a_newer_version_of_each_format_is_refused_by_name(release, name, use, tmp_path):
    stored = shutil.copytree(RELEASES[release], tmp_path / "stored")
    for path in stored.rglob(name):
        path.write_bytes(newer(path.read_bytes()))
    with pytest.raises(parelm.UserError, match=rf"{name} has parelm-[\w-]+ format 9.*Upgrade parelm"):
        use(stored)


def test_a_stored_report_is_printed(capsys):
    print_report(REPORT_FORMAT.read(RELEASES[2] / "report.json"), "run")
    assert "on 2 validation examples.\nSize: 2.36 kB.\nVerdict: unproven." in capsys.readouterr().out
