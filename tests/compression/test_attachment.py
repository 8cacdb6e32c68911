"""Methods in a user's own loop."""

import copy

import pytest
import torch
from torch import nn

import parelm

from support import tiny

GATES = [{"kind": "hard_concrete", "sparsity": 0.5}]
PACKING = [
    {"kind": "gradual_magnitude", "sparsity": 0.5},
    {"kind": "range_qat", "bits": 4, "activation_bits": 8},
]


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv1d(2, 2, 3), nn.BatchNorm1d(2), nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 18)
    )


class Loop:
    def __init__(self, methods, model=None):
        self.model = model or network()
        self.attached = parelm.attach(self.model, methods, steps=20)
        self.optimizer = torch.optim.Adam(self.attached.parameters(), 0.01)
        self.parts = self.model, self.attached, self.optimizer

    def step(self, seed, factor=1.0, scaler=None):
        torch.manual_seed(seed)
        inputs = torch.randn(8, 2, 18)
        loss = factor * (self.model(inputs) - inputs).square().mean() + self.attached.penalty()
        (loss if scaler is None else scaler.scale(loss)).backward()
        return self.attached.step(self.optimizer, clip=1.0, scaler=scaler)

    def finish(self, first_step=0, **options):
        for seed in range(first_step, 20):
            self.step(seed, **options)
        return self.attached.finalize().eval()


@pytest.mark.parametrize("methods", [GATES, PACKING], ids=["gates", "packing"])
def test_three_state_dicts_resume_it_exactly(methods):
    unbroken, resumed = Loop(methods), Loop(methods)
    for seed in range(7):
        unbroken.step(seed)
    for source, target in zip(unbroken.parts, resumed.parts, strict=True):
        target.load_state_dict(copy.deepcopy(source.state_dict()))
    assert tiny.same_tensors(unbroken.finish(7).state_dict(), resumed.finish(7).state_dict())


def test_a_compacted_and_packed_module_reloads_into_a_new_one(tmp_path):
    model = Loop(PACKING, Loop(GATES).finish().train()).finish()
    parelm.save_weights(model, tmp_path / "small.safetensors")
    inputs = torch.randn(3, 2, 18)
    assert torch.equal(
        parelm.load_weights(network(), tmp_path / "small.safetensors").eval()(inputs), model(inputs)
    )
    with pytest.raises(parelm.UserError, match="as it was before compression"):
        parelm.load_weights(nn.Linear(2, 2), tmp_path / "small.safetensors")


def test_a_loss_scale_changes_nothing_and_an_overflow_is_skipped():
    scaler = torch.amp.GradScaler("cpu")
    assert tiny.same_tensors(
        Loop(GATES).finish(scaler=scaler).state_dict(), Loop(GATES).finish().state_dict()
    )
    loop = Loop(GATES)
    before = copy.deepcopy(dict(loop.model.named_parameters()))
    assert not loop.step(0, torch.inf, scaler)
    assert tiny.same_tensors(dict(loop.model.named_parameters()), before)
    assert (scaler.get_scale(), loop.step(1, scaler=scaler)) == (2**15, True)


@pytest.mark.parametrize("made_first", [True, False])
def test_an_optimizer_over_the_wrong_parameters_is_refused(made_first):
    model = network()
    early = torch.optim.SGD(model.parameters())
    attached = parelm.attach(model, GATES, steps=5)
    with pytest.raises(parelm.UserError, match=r"attached\.parameters"):
        attached.step(early if made_first else torch.optim.SGD(model.parameters()))


def test_l0_projection_acts_during_training_by_default():
    loop = Loop(["l0_projection"])
    for seed in range(10):
        loop.step(seed)
    assert loop.attached.metrics()["l0_projection/sparsity"] == pytest.approx(0.9, abs=0.01)


def test_half_precision_weights_are_refused():
    with pytest.raises(parelm.UserError, match=r"model\.float\(\)"):
        parelm.attach(network().bfloat16(), PACKING, steps=5)
