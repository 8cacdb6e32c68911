import copy

import pytest
import torch

import parelm

from support import tiny, training


def update(model, hidden, targets, attached=None, **settings):
    attached = attached or parelm.attach(model, [{"kind": "hebbian", **settings}], steps=9)
    attached.observe(hidden, torch.tensor(targets))
    attached.step(torch.optim.SGD(model.parameters(), lr=0))
    return attached


@pytest.mark.parametrize("word", [3, 12, 44])
def test_a_first_sighting_turns_the_row_to_the_hidden_state_and_moves_nothing_else(word):
    model, hidden = tiny.model("micronet"), torch.randn(1, 16)
    before = copy.deepcopy(model)
    update(model, hidden, [word])
    index = int(model.cluster_of(torch.tensor([word])))
    cluster, old = model.vocabulary.parts[index], before.vocabulary.parts[index].table.weight
    direction = torch.nn.functional.normalize(cluster.project(hidden))[0]
    assert torch.allclose(
        cluster.table.weight[word - cluster.start], direction * old[word - cluster.start].norm(), atol=1e-6
    )
    changed = sum(int((a != b).sum()) for a, b in zip(model.parameters(), before.parameters(), strict=True))
    assert changed == cluster.components


def test_the_rate_falls_to_its_floor_and_ends_at_the_limit():
    model, attached = tiny.model(), None
    for sightings, rate in [(2, 1), (2, 1 / 3), (1, 0.25), (4, 0.25), (1, 0)]:
        hidden, old = torch.randn(sightings + 1, 32), model.embedding.weight[7].clone()
        attached = update(model, hidden, [7] * sightings + [-100], attached, floor=0.25, limit=10)
        mean = sum(state / state.norm() * old.norm() for state in hidden[:-1]) / sightings
        assert torch.allclose(model.embedding.weight[7], (1 - rate) * old + rate * mean, atol=1e-6)
    assert torch.equal(model.embedding.weight[7], old)
    assert attached.state_dict()["methods"]["hebbian"]["counts"].tolist() == [1] * 7 + [11] + [1] * 42


def test_in_the_loop_it_moves_weights_and_counts_accumulated_batches():
    model = tiny.model("micronet")
    before = copy.deepcopy(model.vocabulary.parts[1].table.weight)
    loop = training.trainer(model, methods=["hebbian"], optimizer={"lr": 0}, accumulation=2, steps=3)
    list(loop.steps())
    assert not torch.equal(model.vocabulary.parts[1].table.weight, before)
    assert loop.methods.state_dict()["hebbian"]["counts"].sum() == 50 + loop.tokens


def test_a_stage_that_continues_a_trained_model_refuses_it(text, tmp_path):
    with pytest.raises(parelm.UserError, match="only on a new model"):
        parelm.train(tiny.recipe({"steps": 1, "methods": ["hebbian"]}), data=text, out=tmp_path)
