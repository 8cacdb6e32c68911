"""What every registered family must do. Each is tried on a tiny model whose gains and biases are random."""

import copy

import pytest
import torch
import transformers

import parelm
from parelm.compression.base import MethodSetting
from parelm.compression.calibration.base import CalibratedConfig
from parelm.compression.calibration.reconstruction import ResidualReconstruction
from parelm.core.clock import Clock
from parelm.core.errors import UserError
from parelm.models.blocks import inputs_of, outputs_of
from parelm.models.families.registry import families as registered
from parelm.models.record import record_of
from parelm.models.surgery.backbone import Backbone
from parelm.models.weights import count_parameters, dense_parts, weights_of
from parelm.objectives.cross_entropy import label_loss

from support import families, tiny, training

every_family = pytest.mark.parametrize("model_type", families.MODEL_TYPES)
every_decoder = pytest.mark.parametrize("model_type", families.DECODERS)
STANDING_ALONE = [name for name in families.MODEL_TYPES if not registered()[name].blocks_share_state]
PLAIN = {
    name: {} for name in STANDING_ALONE if not (registered()[name].experts or registered()[name].recurrence)
}
PLAIN["granitemoehybrid"] = families.DENSE_GRANITE | {"position_embedding_type": "rope"}


def loaded(folder, model_type, **settings):
    source, network = families.checkpoint(folder / "source", model_type, **settings)
    return parelm.load(source), network


def batch_for(model, rows=4, seed=0):
    return tiny.batch(rows, 24, model.vocab_size, seed)


@torch.no_grad()
def predictions(model):
    return model.log_probs(model.read(batch_for(model, seed=1)).hidden)


@every_family
def test_the_loss_and_its_gradients_are_those_of_transformers(model_type, tmp_path):
    bundle, network = loaded(tmp_path, model_type)
    batch = batch_for(bundle.model)
    ours = label_loss(bundle.model, bundle.model.read(batch), batch.targets)
    logits = network(batch.inputs).logits.flatten(0, 1)
    theirs = torch.nn.functional.cross_entropy(logits, batch.targets.flatten(), reduction="sum")
    torch.autograd.backward([ours, theirs])
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    for name, parameter in network.named_parameters():
        assert torch.allclose(bundle.model.get_parameter(name).grad, parameter.grad, atol=1e-3, rtol=1e-3), (
            name
        )


@pytest.mark.parametrize("model_type", STANDING_ALONE)
@torch.no_grad()
def test_a_block_is_the_sum_of_the_branches_that_its_family_describes(model_type, tmp_path):
    model = loaded(tmp_path, model_type)[0].model
    backbone = Backbone(model)
    for weight in weights_of(model).values():
        if weight.is_experts:
            weight.parameter.zero_()
    for block in backbone.blocks:
        gate = backbone.family.ffn.output_gate
        with (
            inputs_of([block]) as entering,
            outputs_of([block]) as leaving,
            outputs_of(backbone.output_projections(block)) as outputs,
            outputs_of([block.get_submodule(gate)] if gate else []) as gates,
        ):
            model.read(batch_for(model))
        stream = entering[0]
        for branch, output in zip(backbone.branches(block), outputs, strict=True):
            if gates and branch is backbone.family.ffn:
                output = output * gates[0].sigmoid()
            added = block.get_submodule(branch.norm_after)(output) if branch.norm_after else output
            stream = stream + backbone.branch_scale * added.view_as(stream)
            stream = block.get_submodule(branch.norm_of_sum)(stream) if branch.norm_of_sum else stream
        assert torch.allclose(stream, leaving[0], atol=1e-4)


@pytest.mark.parametrize("model_type", STANDING_ALONE)
def test_a_refit_with_nothing_quantized_changes_nothing(model_type, tmp_path):
    model = loaded(tmp_path, model_type)[0].model
    backbone, before = Backbone.if_known(model), predictions(model)
    in_blocks = {parameter for block in backbone.blocks for parameter in block.parameters()}
    weights = [
        weight
        for weight in weights_of(model).values()
        if weight.is_compressible and weight.parameter in in_blocks
    ]
    setting = MethodSetting(Clock(0), None, lambda _: iter([batch_for(model, 16)]))
    found = CalibratedConfig().statistics(model, weights, setting, refit=True)
    assert sorted(statistics.weight.name for statistics in found) == sorted(weight.name for weight in weights)
    assert torch.allclose(predictions(model), before, atol=1e-4)


def kill_units(backbone, dead_block, heads):
    """Two heads, every other channel, and one block then add nothing."""
    for index, block in enumerate(backbone.blocks):
        attention, ffn = (dense_parts(layer) for layer in backbone.output_projections(block))
        if heads:
            attention[0].data[:, backbone.features(torch.tensor([0, 3]))] = 0
        ffn[0].data[:, ::2] = 0
        if index == dead_block:
            for part in filter(torch.is_tensor, (*attention, *ffn)):
                part.data.zero_()


@pytest.mark.parametrize("model_type", PLAIN)
def test_removing_dead_heads_channels_and_blocks_changes_nothing(model_type, tmp_path):
    bundle, _ = loaded(tmp_path, model_type, **PLAIN[model_type])
    model, backbone = bundle.model, Backbone(bundle.model)
    heads = 0.5 if backbone.can_remove_heads else 0
    layers = 0 if backbone.family.attention.norm_of_sum else 0.25  # There even an empty block normalizes.
    kill_units(backbone, 1 if layers else None, heads)
    before, shape = predictions(model), backbone.shape(backbone.blocks[0])
    method = {
        "kind": "structured",
        "tokens": 400,
        "multiple": 8,
        "layers": layers,
        "heads": heads,
        "ffn": 0.5,
    }
    training.compress(model, method, steps=0)
    assert len(backbone.blocks) == families.LAYERS * (1 - layers)
    assert backbone.shape(backbone.blocks[0])[::2] == (shape.heads * (1 - heads), shape.ffn_width // 2)
    assert torch.allclose(predictions(model), before, atol=1e-3)
    assert torch.equal(predictions(parelm.load(bundle.save(tmp_path / "cut")).model), predictions(model))


@pytest.mark.sweep
@pytest.mark.llama
@pytest.mark.parametrize("model_type", [name for name in PLAIN if name in families.DECODERS])
def test_a_cut_model_is_the_same_in_llama_cpp_and_transformers(model_type, tmp_path):
    bundle, network = loaded(tmp_path, model_type, **PLAIN[model_type])
    attention = Backbone(bundle.model).family.attention
    heads = 0.5 if attention.free_head_size and not attention.norms_span_heads else 0
    kill_units(Backbone(bundle.model), dead_block=0, heads=0)  # So that every pattern of layers shifts.
    method = {"kind": "structured", "tokens": 400, "multiple": 8, "layers": 0.25, "heads": heads, "ffn": 0.3}
    training.compress(bundle.model, method, steps=0)
    parelm.export(bundle, tmp_path / "hf", format="hf")
    parelm.export(bundle, tmp_path / "a.gguf", weights="f32")
    ids, reloaded = families.probe(), transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    wanted = families.our_log_probs(bundle.model, ids)
    assert count_parameters(reloaded) < 0.8 * count_parameters(network)
    assert torch.allclose(families.log_probs_of(reloaded, ids), wanted, atol=1e-4)
    assert families.errors(families.llama_cpp_log_probs(tmp_path / "a.gguf", ids), wanted).max() < 0.01


@pytest.mark.parametrize("model_type", [name for name in families.DECODERS if PLAIN.get(name) != {}])
def test_a_model_whose_blocks_are_not_plain_is_not_cut(model_type, tmp_path):
    with pytest.raises(UserError, match="not plain attention and one FFN"):
        training.compress(
            loaded(tmp_path, model_type)[0].model, {"kind": "structured", "layers": 0.25}, steps=0
        )


def test_heads_that_share_a_norm_are_not_removed(tmp_path):
    with pytest.raises(UserError, match="across all heads"):
        training.compress(loaded(tmp_path, "olmo2")[0].model, {"kind": "structured", "heads": 0.5}, steps=0)


def test_a_model_with_long_rope_reloads_with_fewer_heads(tmp_path):
    bundle, _ = loaded(tmp_path, "phi3", **families.long_rope(32))
    training.compress(bundle.model, {"kind": "structured", "heads": 0.5, "tokens": 200}, steps=0)
    assert torch.equal(
        predictions(parelm.load(bundle.save(tmp_path / "cut")).model), predictions(bundle.model)
    )


def divergence(model, wanted):
    return float((wanted.exp() * (wanted - predictions(model))).sum(-1).mean())


@pytest.mark.parametrize("model_type", STANDING_ALONE)
def test_a_refit_mends_output_projections_that_were_spoiled(model_type, tmp_path):
    original = loaded(tmp_path, model_type)[0].model
    model, wanted = copy.deepcopy(original), predictions(original)
    backbone = Backbone(model)
    spoiled = {layer.weight for block in backbone.blocks for layer in backbone.output_projections(block)}
    for parameter in spoiled:
        parameter.data *= 1 + 0.5 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))
    before = divergence(model, wanted)
    weights = [weight for weight in weights_of(model).values() if weight.parameter in spoiled]
    reconstruction = ResidualReconstruction(Backbone(original), [batch_for(model, 32)])
    reconstruction.refit(backbone, weights, range(len(backbone.blocks)))
    assert divergence(model, wanted) < before / 100


@pytest.mark.sweep
@every_decoder
def test_calibration_beats_plain_quantization(model_type, tmp_path):
    plain = loaded(tmp_path, model_type)[0].model
    for weight in weights_of(plain).values():
        if weight.is_embedding:  # Error feedback needs inputs that are alike, as a trained model's are.
            weight.parameter.data += 0.5 * torch.randn(weight.inputs)
    plain.logit_cap = None  # A tied head would now saturate it.
    calibrated, wanted = copy.deepcopy(plain), predictions(plain)
    training.compress(plain, {"kind": "qat", "bits": 4, "embeddings": False}, steps=0)
    training.compress(calibrated, {"kind": "gptq", "bits": 4, "embeddings": False, "tokens": 1000}, steps=0)
    assert record_of(calibrated).quantized.keys() == record_of(plain).quantized.keys()
    assert divergence(calibrated, wanted) < 0.5 * divergence(plain, wanted)


@pytest.mark.slow
@every_decoder
def test_a_run_tunes_distills_and_quantizes_and_its_model_reloads_everywhere(model_type, text, tmp_path):
    source, _ = families.checkpoint(tmp_path / "source", model_type)
    quick = {
        "steps": 3,
        "batch_size": 4,
        "optimizer": {"kind": "adamw", "lr": 3e-3},
        "validation": {"max_tokens": 64},
    }
    recipe = tiny.recipe(
        quick
        | {"name": "distill", "model": str(source), "objective": {"kind": "distill", "teacher": "base"}},
        {"name": "quantize", "steps": 0, "methods": [{"kind": "gptq", "size": "1MB", "tokens": 256}]},
        model=str(source),
        **quick,
    )
    # The runtime's 8-bit activations can send a token to another expert, which a short text does not average out.
    settings = {"data.tokenizer": {"kind": "model"}, "report.max_tokens": 1024, "export": ["gguf", "hf"]}
    run = parelm.train(recipe, settings, data=text, out=tmp_path / "run")
    original, losses = (
        run.report["originals"][0]["valid"]["loss"],
        [row["valid"]["loss"] for row in run.report["stages"]],
    )
    assert max(losses) < original
    assert run.report["exports"][0].get("valid", {"loss": losses[-1]})["loss"] == pytest.approx(
        losses[-1], rel=0.01
    )
    ids, reloaded = families.probe(), transformers.AutoModelForCausalLM.from_pretrained(run.folder / "hf")
    ours = families.our_log_probs(parelm.load(run).model, ids)
    assert torch.allclose(families.log_probs_of(reloaded, ids), ours, atol=1e-4)
