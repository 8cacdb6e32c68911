import re

import pytest
import torch
from typer.testing import CliRunner

import parelm
from parelm.cli.main import app
from parelm.core.errors import UserError
from parelm.data.tokenizers.pairs import PairsConfig, with_pairs
from parelm.models.record import record_of

from support import encoders, examples, labelled, tiny, training

QUICK = {
    "optimizer.lr": 5e-3,
    "steps": 30,
    "report.speed": False,
    "precision": "fp32",
    "logging.tensorboard": False,
}


@pytest.fixture
def few(tmp_path):
    (tmp_path / "few.txt").write_text("The bridge forgets a miller. " * 12)
    return tmp_path / "few.txt"


def test_a_compressed_model_learns_and_keeps_its_zeros_formats_size_and_context(trained, few, tmp_path):
    bundle = parelm.load(trained)
    training.compress(bundle.model, examples.PRUNE, {"kind": "qat", "bits": 4}, steps=0)
    start = bundle.save(tmp_path / "start")
    files = {path: path.read_bytes() for path in start.iterdir()}
    run = parelm.adapt(start, QUICK, data=few, out=tmp_path / "run")
    (before,), (after,) = run.report["originals"], run.report["stages"]
    assert after["valid"]["loss"] < before["valid"]["loss"] - 0.5
    assert (after["bytes"], after["sparsity"]) == (before["bytes"], before["sparsity"])
    adapted = parelm.load(run)
    ours, theirs = record_of(adapted.model), record_of(bundle.model)
    assert tiny.same_tensors(ours.masks, theirs.masks)
    assert all(
        torch.equal(quantized.scales, ours.quantized[name].scales)
        for name, quantized in theirs.quantized.items()
    )
    assert adapted.context == bundle.context > after["valid"]["context"]
    assert {path: path.read_bytes() for path in start.iterdir()} == files


def test_training_that_only_does_harm_leaves_the_model_as_it_came(trained, few, tmp_path):
    run = parelm.adapt(trained, QUICK | {"optimizer.lr": 5, "steps": 3}, data=few, out=tmp_path / "run")
    assert tiny.same_tensors(tiny.stored_weights(run.folder), tiny.stored_weights(trained.folder))


def test_an_encoder_decoder_adapts_to_named_fields_and_keeps_its_lengths(tmp_path):
    bundle, path = tiny.bundle("encoder_decoder"), tiny.write_pairs(tmp_path / "a.tsv", 20)
    bundle.tokenizer = with_pairs(bundle.tokenizer, PairsConfig(source_length=300), 40)
    path.write_text("".join(f"7\t{line}\n" for line in path.read_text("utf-8").splitlines()), "utf-8")
    overrides = QUICK | {"data.source_field": 2, "data.target_field": 3}
    run = parelm.adapt(bundle.save(tmp_path / "start"), overrides, data=path, out=tmp_path / "run")
    assert run.report["stages"][0]["valid"]["loss"] < run.report["originals"][0]["valid"]["loss"] - 1
    assert parelm.load(run).tokenizer.settings["pairs"] == {"source_length": 300, "target_length": 40}


def test_the_models_own_folder_is_refused_as_the_output(trained, few):
    with pytest.raises(UserError, match="holds the model itself"):
        parelm.adapt(trained, data=few, out=trained)


def test_a_meta_trained_model_adapts_as_its_inner_loop_did(few, tmp_path):
    meta = {"kind": "reptile", "inner": {"kind": "sgd", "lr": 0.03}, "adaptation_steps": 3}
    recipe = tiny.recipe(meta=meta, steps=1, batch_size=2)
    run = parelm.train(
        recipe, {"data.tasks": True}, data=tiny.write_tasks(tmp_path / "tasks"), out=tmp_path / "meta"
    )
    adapted = parelm.adapt(run, ["report.speed=false", "logging.every=1"], data=few, out=tmp_path / "adapted")
    assert [row["lr"] for row in tiny.metrics(adapted.folder)] == [0.03] * 3


def test_a_few_labeled_examples_are_all_learned_and_never_called_validation(tmp_path):
    source, data = encoders.checkpoint(tmp_path / "model", "classes"), labelled.write("classes", tmp_path, 20)
    arguments = ["adapt", source, "--data", data, "--out", tmp_path / "run", "steps=2", "report.speed=false"]
    said = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output
    assert "20 examples to train on" in said
    assert "training data" in said
    assert not re.search(r"(?<!--)\bvalid", said.replace(str(tmp_path), ""))
