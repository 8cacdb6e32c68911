import math

import pytest
import torch

import parelm
from parelm.evaluation.inspection import inspect_tensors
from parelm.layers.activation_quantizer import ActivationQuantizer
from parelm.models.record import record_of

from support import tiny, training


def losses(model):
    return tiny.chunked_log_probs(model.eval(), tiny.batch(), [12])


@pytest.mark.sweep
@pytest.mark.parametrize("bits", [2, 5, 9, 16])
@pytest.mark.parametrize("mode", ["symmetric", "symmetric_restricted", "asymmetric"])
@pytest.mark.parametrize("family", ["micronet", "gpt2"])
def test_the_reloaded_model_is_the_simulated_one_with_its_zeros(bits, mode, family, tmp_path):
    """Biases are pruned too."""
    bundle = tiny.bundle(family)
    prune = {"kind": "gradual_magnitude", "sparsity": 0.5, "targets": ["*.0.*", "*.bias"], "end": 0}
    quantize = {
        "kind": "range_qat",
        "bits": bits,
        "bias_bits": bits,
        "activation_bits": 8,
        "mode": mode,
        "per_channel": True,
    }
    loop = training.trainer(bundle.model, methods=[prune, quantize], steps=3)
    list(loop.steps())
    simulated = losses(bundle.model)
    loop.methods.finalize()
    loaded = parelm.load(bundle.save(tmp_path / "model")).model
    assert torch.equal(losses(loaded), simulated)
    assert tiny.same_tensors(loaded.state_dict(), bundle.model.state_dict())
    assert not any(loaded.get_parameter(name)[~mask].any() for name, mask in record_of(loaded).masks.items())


@pytest.mark.parametrize("bits", [3, 9])
def test_tensors_are_packed_at_their_width_with_one_range_for_an_embedding(bits):
    bundle = tiny.bundle("micronet")
    training.compress(
        bundle.model,
        {
            "kind": "range_qat",
            "bits": bits,
            "bias_bits": 8,
            "per_channel": True,
            "per_tensor": {"*.1.ffn": None},
        },
    )
    facts = {tensor.name: tensor for tensor in inspect_tensors(bundle)}
    assert facts["blocks.0.ffn.up.weight"].bytes == math.ceil(48 * 16 * bits / 8) + 4 * 48
    assert facts["vocabulary.clusters.0.table.weight"].bytes == 10 * 16 * bits / 8 + 4
    assert facts["vocabulary.clusters.1.bias"].bytes == 20 + 4
    assert {facts[name].format for name in ("blocks.1.ffn.up.weight", "blocks.0.ffn_norm.bias")} == {
        "float32"
    }


def test_micronet_is_quantized_at_its_published_points_and_keeps_its_masking():
    model = training.compress(
        tiny.model("micronet"), {"kind": "range_qat", "bits": None, "activation_bits": 3}
    )
    points = [module for module in model.modules() if isinstance(module, ActivationQuantizer)]
    assert len(points) == 7 * 2 + 1
    batch = tiny.batch()
    assert model(batch.inputs).hidden.unique().numel() <= 8
    assert torch.allclose(tiny.chunked_log_probs(model, batch, [1, 2, 9]), losses(model), atol=1e-5)


def test_a_stage_without_steps_leaves_a_quantized_model_as_it_is():
    model = training.compress(tiny.model("micronet"), {"kind": "range_qat", "bits": 4})
    before = losses(model)
    assert torch.equal(losses(training.compress(model, steps=0)), before)


def test_without_training_ranges_come_from_a_little_text(text, tmp_path):
    stage = {"name": "rounded", "steps": 0, "methods": [{"kind": "range_qat", "activation_bits": 8}]}
    model = parelm.load(parelm.train(tiny.recipe(stage), data=text, out=tmp_path)).model
    assert [module.calibrated for module in model.modules() if isinstance(module, ActivationQuantizer)] == [
        True
    ] * 14
