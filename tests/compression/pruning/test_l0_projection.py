import itertools

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import parelm
from parelm.core.errors import UserError
from parelm.recipes.loading import load_recipe

from support import tiny, training


class Toy:
    """Layers with given weights, whose steps apply given changes."""

    def __init__(self, *rows, **settings):
        self.model = nn.ModuleList(nn.Linear(len(row), 1) for row in rows)
        for layer, row in zip(self.model, rows, strict=True):
            layer.weight.data = torch.tensor([row]).float()
        method = {"kind": "l0_projection", "start": 0, "end": "100%", "every": 1, "gradual": False} | settings
        self.attached = parelm.attach(self.model, [method], steps=40, steps_per_epoch=3)

    def step(self, change=None):
        self.model[0].weight.grad = None if change is None else -torch.tensor([change]).float()
        self.attached.step(torch.optim.SGD(self.model.parameters(), lr=1))
        return [value for layer in self.model for value in layer.weight[0].tolist()]


def live(values):
    return sum(value != 0 for value in values)


@pytest.mark.parametrize(("sparsity", "kept"), [(0.7, 3), (0.0, 10), (0.95, 1), (0.25, 8)])
def test_exactly_k_survive_among_ties_and_biases_are_spared(sparsity, kept):
    toy = Toy([1] * 10, sparsity=sparsity)
    assert live(toy.step()) == kept
    assert toy.model[0].bias != 0


def test_the_result_is_the_nearest_sparse_vector_and_stays_so():
    row = torch.randn(7).tolist()
    candidates = [
        [value * (at in kept) for at, value in enumerate(row)] for kept in itertools.combinations(range(7), 3)
    ]
    nearest = min(
        candidates, key=lambda candidate: sum((a - b) ** 2 for a, b in zip(candidate, row, strict=True))
    )
    toy = Toy(row, sparsity=0.6)
    assert toy.step() == toy.step() == nearest


@pytest.mark.parametrize(("scope", "expected"), [("tensor", [0, 2, 0, 4]), ("global", [0, 0, 3, 4])])
def test_the_scope_decides_which_weights_compete(scope, expected):
    assert Toy([1, 2], [3, 4], sparsity=0.5, scope=scope).step() == expected


@pytest.mark.parametrize(("accumulate", "expected"), [(False, [9, 0]), (True, [0, 2])])
def test_a_zeroed_weight_returns_unless_masks_accumulate(accumulate, expected):
    toy = Toy([1, 2], sparsity=0.5, accumulate=accumulate)
    toy.step()
    assert toy.step([9, 0]) == expected


@pytest.mark.parametrize(("remember", "expected"), [(False, [0, 2]), (True, [2.5, 0])])
def test_small_updates_add_up_in_a_zeroed_weight_if_it_is_remembered(remember, expected):
    toy = Toy([1, 2], sparsity=0.5, remember=remember)
    assert [toy.step([0.75, 0]) for _ in range(2)] == [[0, 2], expected]


def test_a_trained_models_weights_are_remembered_by_default():
    recipe = tiny.recipe({"methods": ["l0_projection"], "steps": 5}, methods=["l0_projection"])
    new, trained = (stage.methods[0] for stage in load_recipe(recipe).stages)
    assert (new.remember, trained.remember, trained.start) == (False, True, 0)


def test_it_starts_after_an_epoch_and_keeps_its_frequency():
    toy = Toy([1, 20], sparsity=0.5, start=None, every=2)
    assert [live(toy.step([1, 0])) for _ in range(7)] == [2, 2, 2, 1, 2, 1, 2]
    with toy.attached.evaluating():
        assert toy.model[0].weight.tolist() == [[0, 20]]
    assert toy.model[0].weight.tolist() == [[1, 20]]


def test_the_sparsity_rises_on_the_cubic_schedule_while_weights_return_and_then_the_mask_is_held():
    toy = Toy(list(range(1, 1001)), sparsity=0.8, gradual=True, end=11)
    assert [live(toy.step()) for _ in range(5)] == [784, 610, 475, 373, 300]
    assert toy.step([5000] + [0] * 999)[0] == 5000
    assert [live(toy.step()) for _ in range(5)][-1] == 200
    assert toy.step([0, 5000] + [0] * 998)[1] == 0
    assert toy.attached.metrics()["l0_projection/sparsity"] == pytest.approx(0.8)


def test_weights_return_in_training_and_the_held_mask_hides_the_others_from_the_optimizer():
    model = tiny.model()
    loop = training.trainer(
        model,
        methods=[{"kind": "l0_projection", "remember": True}],
        steps=150,
        optimizer={"kind": "muon", "lr": 0.05},
    )
    loop.last_gradients, weight = {}, model.blocks[0].ffn.up.weight
    zeros = [weight == 0 for _ in loop.steps()]
    assert (torch.stack(zeros[:-1]).any(0) & ~zeros[-1]).sum() > 0.1 * (~zeros[-1]).sum()
    assert torch.equal(zeros[75], zeros[-1])
    assert not loop.last_gradients["blocks.0.ffn.up.weight"][zeros[-1]].any()


def test_accumulated_masks_compound_but_stop_at_the_sparsity():
    toy = Toy(list(range(1, 101)), sparsity=0.9, accumulate=True, rate=0.5)
    assert [live(toy.step()) for _ in range(6)] == [50, 25, 13, 10, 10, 10]
    toy = Toy(list(range(1, 101)), sparsity=0.9, accumulate=True)
    assert [live(toy.step()) for _ in range(3)] == [10, 10, 10]


def test_a_starting_mask_holds_and_only_its_survivors_count(tmp_path):
    save_file({"0.weight": torch.tensor([[1, 1, 1, 1, 0, 0]]).bool()}, tmp_path / "mask.safetensors")
    toy = Toy([1, 2, 3, 4, 5, 6], sparsity=0.5, mask=str(tmp_path / "mask.safetensors"))
    assert toy.step([0, 0, 0, 0, 9, 9]) == [0, 0, 3, 4, 0, 0]
    with pytest.raises(UserError, match=r"of shape \[1, 2\]"):
        Toy([1, 2], mask=str(tmp_path / "mask.safetensors"))
