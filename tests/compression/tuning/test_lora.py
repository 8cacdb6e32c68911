"""LoRA trains every family's linear layers and nothing else, and stacks with pruning and quantization."""

import pytest
import torch
from torch import nn

import parelm
from parelm.models.io.loading import load_frozen
from parelm.models.record import record_of
from parelm.models.weights import weights_of
from parelm.objectives.cross_entropy import label_loss

from support import families, tiny


def loss_of(model, batch):
    return label_loss(model, model.read(batch), batch.targets)


def train(model, methods, steps=3):
    attached, batch = parelm.attach(model, methods, steps=steps), tiny.batch()
    optimizer = torch.optim.Adam(attached.parameters(), 0.01)
    for _ in range(steps):
        loss_of(model, batch).backward()
        attached.step(optimizer)
    return attached, batch


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", families.DECODERS)
def test_every_linear_layer_of_a_family_learns_and_merging_changes_no_loss(model_type, tmp_path):
    model = parelm.load(families.checkpoint(tmp_path, model_type)[0]).model
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    attached, batch = train(model, [{"kind": "lora", "rank": 2}], steps=1)
    assert all(torch.equal(model.get_parameter(name), values) for name, values in before.items())
    apart = loss_of(model, batch)
    weights = weights_of(attached.finalize())
    torch.testing.assert_close(loss_of(model, batch), apart, rtol=1e-4, atol=0)
    assert weights.keys() == before.keys()
    for name, weight in weights.items():
        is_linear = weight.is_compressible and weight.parameter.ndim == 2 and not weight.is_embedding
        change = weight.parameter - before[name]
        assert bool(change.any()) == is_linear, name
        assert not is_linear or torch.linalg.matrix_rank(change, atol=1e-5) <= 2


@pytest.mark.parametrize("model_type", families.DECODERS)
def test_a_base_in_its_stored_precision_computes_what_its_float32_copy_does(model_type, tmp_path):
    tokenizer = tiny.tokenizer()
    # Gemma scales embeddings by the width's root, which for this width bfloat16 would round.
    changes = {"hidden_size": 96} if "gemma" in model_type else {}
    families.saved(tmp_path, families.network(model_type, tokenizer, **changes).bfloat16(), tokenizer)
    narrow, wide, batch = load_frozen(tmp_path).model, parelm.load(tmp_path).model, tiny.batch()
    assert narrow.output_layer.weight.dtype == torch.bfloat16
    results = []
    for model in (narrow.requires_grad_(False), wide.requires_grad_(False)):
        gain = next(parameter for parameter in model.parameters() if parameter.ndim == 1).requires_grad_()
        loss = loss_of(model, batch)
        results.append((loss, torch.autograd.grad(loss, gain)))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)


def test_with_pruning_and_quantization_the_saved_model_is_the_one_that_trained():
    model, plain = tiny.model(), tiny.model()
    others = [{"kind": "gradual_magnitude", "sparsity": 0.5, "end": 0}, {"kind": "qat", "bits": 8}]
    attached, batch = train(model, ["lora", *others], steps=10)
    trained = loss_of(model, batch)
    attached.finalize()
    parelm.attach(plain, others, steps=0).finalize()
    assert loss_of(model, batch) == trained < 0.8 * loss_of(plain, batch)
    assert record_of(model).quantized.keys() == record_of(plain).quantized.keys()
    for name, mask in record_of(plain).masks.items():
        assert not model.get_parameter(name)[~mask].any()


def test_merged_and_apart_it_takes_the_same_steps():
    apart, merged = tiny.model(), tiny.model()
    for model, others in ((apart, []), (merged, [{"kind": "weight_penalty", "l2": 1e-30}])):
        torch.manual_seed(1)
        train(model, ["lora", *others])[0].finalize()
    torch.testing.assert_close(apart.state_dict(), merged.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("methods", "cause"),
    [([{"kind": "lora", "targets": "0"}], "0.weight is none"), (["lora", "lora"], "share a stage")],
)
def test_what_it_cannot_adapt_is_refused(methods, cause):
    with pytest.raises(parelm.UserError, match=cause):
        parelm.attach(nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4)), methods, steps=1)
