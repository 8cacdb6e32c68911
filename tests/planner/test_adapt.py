import pytest
import torch

import parelm
from parelm.core.errors import UserError
from parelm.models.record import record_of

from support import examples, tiny, training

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
    """Pitfall 14."""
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
        torch.equal(each.scales, ours.quantized[name].scales) for name, each in theirs.quantized.items()
    )
    assert adapted.context == bundle.context > after["valid"]["context"]
    assert {path: path.read_bytes() for path in start.iterdir()} == files


def test_training_that_only_does_harm_leaves_the_model_as_it_came(trained, few, tmp_path):
    run = parelm.adapt(trained, QUICK | {"optimizer.lr": 5, "steps": 3}, data=few, out=tmp_path / "run")
    assert tiny.same_tensors(tiny.stored_weights(run.folder), tiny.stored_weights(trained.folder))


def test_an_encoder_decoder_adapts_to_pairs(tmp_path):
    start = tiny.bundle("encoder_decoder").save(tmp_path / "start")
    report = parelm.adapt(
        start, QUICK, data=tiny.write_pairs(tmp_path / "a.tsv", 20), out=tmp_path / "run"
    ).report
    assert report["stages"][0]["valid"]["loss"] < report["originals"][0]["valid"]["loss"] - 1


def test_the_models_own_folder_is_refused_as_the_output(trained, few):
    with pytest.raises(UserError, match="holds the model itself"):
        parelm.adapt(trained, data=few, out=trained)
