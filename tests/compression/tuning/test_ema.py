import copy

import torch

from support import examples, tiny, training


def test_the_average_follows_its_formula_and_is_swapped_in_only_to_validate_and_save():
    model = tiny.model()
    loop = training.trainer(model, methods=[{"kind": "moving_average", "decay": 0.3}], steps=4)
    weight = model.embedding.weight
    average = weight.detach().clone()
    for _, decay in zip(loop.steps(), (2 / 11, 3 / 12, 0.3, 0.3), strict=True):
        raw = weight.detach().clone()
        average = decay * average + (1 - decay) * raw
        with loop.methods.evaluating():
            assert torch.allclose(weight, average, atol=1e-7)
        assert torch.equal(weight, raw)
    loop.methods.finalize()
    assert torch.allclose(weight, average, atol=1e-7)
    assert not torch.allclose(weight, raw, atol=1e-5)


def test_an_average_revives_no_pruned_weight_and_what_is_validated_is_what_is_saved():
    model = tiny.model()
    loop = training.trainer(model, methods=["moving_average", examples.PRUNE, {"kind": "qat", "bits": 4}])
    list(loop.steps())
    raw = copy.deepcopy(model.state_dict())
    with loop.methods.evaluating():
        validated = copy.deepcopy(model.state_dict())
    assert tiny.same_tensors(model.state_dict(), raw)
    loop.methods.finalize()
    assert tiny.same_tensors(model.state_dict(), validated)
    assert not tiny.same_tensors(validated, raw)
    assert (model.blocks[0].ffn.up.weight == 0).float().mean() > 0.599
