import pytest
import torch
from torch import nn

from parelm.core.errors import UserError
from parelm.optim import adam
from parelm.optim.muon import Muon, orthogonalize

from support import tiny, training


def test_orthogonalizing_keeps_singular_vectors_and_evens_their_values():
    matrices = torch.randn(3, 16, 40)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    in_their_basis = left.mT @ orthogonalize(matrices) @ right.mT
    values = in_their_basis.diagonal(dim1=1, dim2=2)
    assert values.min() > 0.6
    assert values.max() < 1.25
    assert (in_their_basis - values.diag_embed()).abs().max() < 0.06


@pytest.mark.parametrize("kind", ["Adam", "AdamW"])
def test_adam_is_pytorchs_bit_for_bit(kind):
    ours, theirs = (nn.Parameter(torch.linspace(-1, 1, 20)) for _ in range(2))
    settings = 0.1, (0.8, 0.9), 1e-6, 0.3
    optimizers = (
        getattr(adam, kind)([ours], *settings),
        getattr(torch.optim, kind)([theirs], *settings, fused=True),
    )
    for _ in range(4):
        ours.grad = theirs.grad = torch.randn(20)
        for optimizer in optimizers:
            optimizer.step()
    assert torch.equal(ours, theirs)


def test_batched_muon_follows_pytorchs():
    starts = [torch.randn(shape) for shape in ((8, 24), (24, 8), (16, 16))]
    ours, theirs = ([nn.Parameter(start.clone()) for start in starts] for _ in range(2))
    reference = torch.optim.Muon(theirs, lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    optimizer = Muon(ours, lr=0.01, weight_decay=0.1)
    for _ in range(4):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        optimizer.step()
        reference.step()
    for start, a, b in zip(starts, ours, theirs, strict=True):
        assert (a - b).norm() < 0.05 * (b - start).norm()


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


def test_a_group_that_matches_nothing_is_refused():
    with pytest.raises(UserError, match="'layers' matches no parameter"):
        settings_by_name(tiny.model(), {"groups": [{"match": "layers", "lr": 1}]})


def test_a_learning_rate_of_zero_freezes_all_but_the_groups_with_their_own():
    model, before = tiny.model(), tiny.model().state_dict()
    list(training.trainer(model, optimizer={"lr": 0, "groups": {"match": "final_norm", "lr": 0.1}}).steps())
    assert [name for name, tensor in model.state_dict().items() if not torch.equal(tensor, before[name])] == [
        "final_norm.weight"
    ]
