import json

import pytest
import torch
from safetensors.torch import load_file

import parelm
from parelm.core.errors import UserError
from parelm.models.record import record_of
from parelm.models.weights import count_parameters

from support import tiny, training

PRUNE = {"kind": "gradual_magnitude", "sparsity": 0.5, "embeddings": True}
STEPS = {
    "plain": [],
    "pruned": [PRUNE],
    "q8": [{"kind": "qat"}],
    "pruned-q4": [PRUNE, {"kind": "qat", "bits": 4}],
}


@pytest.mark.parametrize("family", ["own", "gpt2", "qwen2"])
@pytest.mark.parametrize("steps", STEPS)
def test_a_reloaded_model_is_the_trained_one_with_its_embedding_matrix_stored_once(family, steps, tmp_path):
    bundle = tiny.bundle(family)
    loop = training.trainer(bundle.model, methods=STEPS[steps], steps=4)
    list(loop.steps())
    simulated = {name: parameter.detach().clone() for name, parameter in bundle.model.named_parameters()}
    ids = tiny.batch().inputs
    expected = bundle.model.eval()(ids).hidden
    loop.methods.finalize()
    loaded = parelm.load(bundle.save(tmp_path / "model")).model

    assert tiny.same_tensors(dict(loaded.named_parameters()), simulated)
    assert torch.allclose(loaded(ids).hidden, expected, atol=1e-5)
    assert tiny.same_tensors(record_of(loaded).masks, record_of(bundle.model).masks)
    embedding = next(module.weight for module in loaded.modules() if isinstance(module, torch.nn.Embedding))
    assert loaded.linear_head().weight is embedding
    stored = load_file(tmp_path / "model/model.safetensors")
    assert {name.partition(":")[0] for name in stored} == simulated.keys()


def stored_bytes(bundle, folder):
    tensors = load_file(bundle.save(folder) / "model.safetensors")
    return sum(tensor.nbytes for name, tensor in tensors.items() if ":" in name)


def test_a_tensor_pruned_by_90_percent_takes_under_a_quarter_of_the_bytes(tmp_path):
    bundle = tiny.bundle()
    training.compress(bundle.model, {"kind": "gradual_magnitude", "sparsity": 0.9})
    dense = 4 * sum(mask.numel() for mask in record_of(bundle.model).masks.values())
    assert 0.1 * dense < stored_bytes(bundle, tmp_path / "model") < 0.14 * dense


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_tensor_takes_its_bits_and_half_a_bit_of_scales(tmp_path, bits):
    bundle = tiny.bundle()
    training.compress(bundle.model, {"kind": "qat", "bits": bits})
    matrices = count_parameters(bundle.model) - 5 * 32
    assert stored_bytes(bundle, tmp_path / "model") == matrices * (bits + 0.5) / 8


def test_saving_refuses_weights_that_have_left_their_grid(tmp_path):
    bundle = tiny.bundle()
    training.compress(bundle.model, {"kind": "qat"})
    bundle.model.embedding.weight.data += 0.001
    with pytest.raises(UserError, match=r"embedding\.weight has changed"):
        bundle.save(tmp_path / "model")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("has_checksums", [True, False])
def test_a_truncated_folder_is_refused(has_checksums, tmp_path):
    weights = tiny.bundle().save(tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    if not has_checksums:
        tiny.drop_checksums(weights.parent)
    with pytest.raises(UserError, match="is damaged" if has_checksums else "Cannot load the model"):
        parelm.load(tmp_path / "model")


def test_loading_never_imports_what_a_folder_names(tmp_path, monkeypatch):
    (tmp_path / "uninvited.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    config = tiny.bundle().save(tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model": {"kind": "uninvited:Config"}}))
    with pytest.raises(UserError, match="Import uninvited first"):
        parelm.load(tmp_path / "model")
