import copy

import gguf
import pytest
import torch

import parelm
from parelm.core.errors import UserError
from parelm.formats.gguf import Q4_0
from parelm.models.record import record_of
from parelm.models.weights import weights_of

from support import tiny, training

PRUNE = {"kind": "gradual_magnitude", "sparsity": 0.5}
QAT = {"kind": "qat", "bits": 4}


def test_every_projection_of_gpt2_is_compressed_along_its_inputs():
    model = tiny.model("gpt2")
    original = model.transformer.h[0].mlp.c_fc.weight.detach().T.contiguous().numpy()
    training.compress(model, QAT, steps=0)
    kind = gguf.GGMLQuantizationType.Q4_0
    assert (
        model.transformer.h[0].mlp.c_fc.weight.detach().T.numpy()
        == gguf.dequantize(gguf.quantize(original, kind), kind)
    ).all()
    projections = {
        f"{name}.weight" for name, module in model.named_modules() if type(module).__name__ == "Conv1D"
    }
    assert len(projections) == 8
    assert record_of(model).quantized.keys() == projections | {"transformer.wte.weight"}
    assert record_of(training.compress(tiny.model("gpt2"), PRUNE)).masks.keys() == projections


def test_training_equals_a_straight_through_estimator():
    model = tiny.model()
    reference = copy.deepcopy(model)
    settings = {"optimizer": {"kind": "sgd", "lr": 0.05, "momentum": 0, "weight_decay": 0}, "clip": None}
    loop = training.trainer(
        model, methods=[QAT], schedule={"kind": "constant", "warmup": 0}, steps=3, **settings
    )
    stream = copy.deepcopy(loop._stream)
    for _ in loop.steps():
        batch, floats = next(stream), dict(reference.named_parameters())
        quantized = {
            name: w + (Q4_0.round(w.detach()) - w).detach() if w.ndim > 1 else w for name, w in floats.items()
        }
        hidden = torch.func.functional_call(reference, quantized, (batch.inputs,)).hidden
        loss = torch.nn.functional.cross_entropy((hidden @ quantized["embedding.weight"].T).mT, batch.targets)
        for weight, gradient in zip(
            floats.values(), torch.autograd.grad(loss, list(floats.values())), strict=True
        ):
            weight.data -= 0.05 * gradient
    for name, master in loop.methods.state_dict()["qat"]["unrounded"].items():
        assert torch.allclose(master, floats[name], atol=1e-5)
        assert torch.equal(model.get_parameter(name), Q4_0.round(master))


def test_the_embedding_can_have_more_bits():
    model = training.compress(tiny.model(tie=False), QAT | {"embedding_bits": 8})
    wide = {name for name, quantized in record_of(model).quantized.items() if quantized.format.bits == 8}
    assert wide == {"embedding.weight", "head.weight"}


@pytest.mark.parametrize("family", ["own", "gpt2"])
def test_zeros_and_grid_outlast_later_stages(family):
    model = training.compress(tiny.model(family), PRUNE)
    masks = dict(record_of(model).masks)
    training.compress(model, QAT)
    before = copy.deepcopy(model.state_dict())
    scales = {name: quantized.scales for name, quantized in record_of(model).quantized.items()}
    training.compress(model)
    assert not tiny.same_tensors(before, model.state_dict())
    for name, mask in masks.items():
        weight = weights_of(model)[name]
        assert not weight.parameter[~mask].any()
        assert torch.equal(Q4_0.encode(weight.matrix, scales[name]).values(), weight.matrix)


def test_pruning_after_quantizing_is_refused():
    with pytest.raises(UserError, match="List gradual_magnitude first"):
        training.compress(tiny.model(), QAT, PRUNE)
    with pytest.raises(UserError, match="already quantized"):
        training.compress(training.compress(tiny.model(), QAT), PRUNE)


def test_two_grids_for_one_tensor_are_refused():
    with pytest.raises(UserError, match="Two methods quantize"):
        parelm.attach(tiny.model(), [QAT, {"kind": "qat", "targets": "embedding"}], steps=1)
