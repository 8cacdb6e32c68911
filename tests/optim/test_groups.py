import numpy as np
import pytest
import torch

from parelm.core.errors import UserError

from support import tiny, training


@pytest.mark.parametrize("kind", ["adamw", "adam", "sgd", "adadelta", "muon"])
def test_every_optimizer_lowers_the_loss(kind):
    steps = training.trainer(tiny.model(), optimizer={"kind": kind}, steps=40).steps()
    losses = [float(step.values["loss"]) for step in steps]
    assert sum(losses[-8:]) < 0.97 * sum(losses[:8])


def settings_by_name(model, optimizer):
    group = training.trainer(model, optimizer=optimizer).groups["model"]
    found = [
        (name, (type(optimizer).__name__, optimizer.defaults["lr"], optimizer.defaults["weight_decay"]))
        for name, parameter in model.named_parameters()
        for optimizer in group.optimizers
        if any(parameter is owned for owned in optimizer.param_groups[0]["params"])
    ]
    assert len(found) == len(list(model.parameters()))  # Each has exactly one optimizer.
    return dict(found)


def test_groups_override_and_muon_takes_only_hidden_matrices():
    groups = [{"match": "blocks.1.ffn", "lr": 0.5, "kind": "sgd"}, {"match": "blocks.1", "weight_decay": 0.3}]
    found = settings_by_name(
        tiny.model(), {"kind": "muon", "lr": 0.01, "weight_decay": 0.1, "groups": groups}
    )
    assert found["embedding.weight"] == ("AdamW", 0.01, 0.1)
    assert found["blocks.0.ffn_norm.weight"] == ("AdamW", 0.01, 0.0)
    assert found["blocks.0.ffn.up.weight"] == ("Muon", 0.01, 0.1)
    assert found["blocks.1.ffn.up.weight"] == ("SGD", 0.5, 0.1)
    assert found["blocks.1.attention.key.weight"] == ("Muon", 0.01, 0.3)


def test_a_relative_rate_moves_each_tensor_by_a_share_of_its_median():
    model = tiny.model()
    up, down, out = (
        model.blocks[0].ffn.up.weight,
        model.blocks[0].ffn.down.weight,
        model.blocks[1].ffn.down.weight,
    )
    with torch.no_grad():
        up.mul_(10)
        down[::2] = down[1::4] = 0
        out.zero_()
    before = [weight.detach().clone() for weight in (up, down, out)]
    optimizer = {"kind": "adamw", "lr": 0.01, "relative": True, "weight_decay": 0, "eps": 1e-20}
    next(training.trainer(model, optimizer=optimizer, schedule={"warmup": 0}).steps())
    sizes = [np.median(np.abs(old[old != 0].numpy())) for old in before[:2]] + [1e-3]
    # Adam's first update is the sign of the gradient.
    for weight, old, size in zip((up, down, out), before, sizes, strict=True):
        assert float((weight.detach() - old).abs().max()) == pytest.approx(0.01 * size, rel=0.02)


def test_a_group_that_matches_nothing_is_refused():
    with pytest.raises(UserError, match="'layers' matches no parameter"):
        settings_by_name(tiny.model(), {"groups": [{"match": "layers", "lr": 1}]})


def test_a_learning_rate_of_zero_freezes_all_but_the_groups_with_their_own():
    model, before = tiny.model(), tiny.model().state_dict()
    list(training.trainer(model, optimizer={"lr": 0, "groups": {"match": "final_norm", "lr": 0.1}}).steps())
    assert [name for name, tensor in model.state_dict().items() if not torch.equal(tensor, before[name])] == [
        "final_norm.weight"
    ]
