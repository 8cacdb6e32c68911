import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import parelm
from parelm.compression.pruning.masks import drop_lowest, pruned_count
from parelm.compression.pruning.schedule import schedule_progress
from parelm.core.errors import UserError
from parelm.core.yaml_text import parse_yaml
from parelm.models.record import record_of
from parelm.models.weights import weights_of

from support import tiny, training


def prune(sparsity, **settings):
    return {"kind": "gradual_magnitude", "sparsity": sparsity, **settings}


def zeros(model):
    masks = record_of(model).masks
    return {
        name: float((parameter == 0).float().mean())
        for name, parameter in model.named_parameters()
        if name in masks
    }


@pytest.mark.parametrize(("step", "expected"), [(0, 0.05), (5, 0.79375), (10, 0.9), (99, 0.9)])
def test_the_sparsity_schedule_has_distillers_values(step, expected):
    assert 0.05 + 0.85 * schedule_progress(step, 0, 11, 1) == pytest.approx(expected)


def test_the_sparsity_schedule_moves_only_at_its_updates():
    assert [schedule_progress(step, 2, 9, 3) for step in range(10)] == [None] * 2 + [0] * 3 + [0.875] * 3 + [
        1
    ] * 2


@given(st.lists(st.integers(0, 3), min_size=1, max_size=30), st.data())
def test_exactly_the_lowest_are_dropped_even_among_ties(values, data):
    count = data.draw(st.integers(0, len(values)))
    dropped = (~drop_lowest(torch.tensor(values).float(), count)).nonzero().flatten().tolist()
    assert dropped == sorted(sorted(range(len(values)), key=values.__getitem__)[:count])


def test_counts_survive_rounding_error():
    assert [pruned_count(0.29, 100), pruned_count(0.7, 10), pruned_count(0.0, 10)] == [29, 7, 0]


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_pruned_weights_stay_zero_under_momentum_and_decay(kind):
    model = tiny.model()
    loop = training.trainer(model, methods=[prune(0.5, end=5)], optimizer={"kind": kind, "weight_decay": 0.1})
    history = [zeros(model) for _ in loop.steps()]
    assert 0 < history[0]["blocks.0.ffn.up.weight"] < 0.5
    assert all(set(step.values()) == {0.5} for step in history[4:])
    assert all(name.startswith("blocks") and "norm" not in name for name in history[-1])


def test_global_pruning_ranks_all_tensors_together():
    model = tiny.model()
    model.blocks[0].ffn.up.weight.data *= 0.01
    magnitudes = {name: parameter.detach().abs() for name, parameter in model.named_parameters()}
    masks = record_of(training.compress(model, prune(0.25, scope="global"), steps=0)).masks
    kept, dropped = (
        torch.cat([magnitudes[name][mask == keep] for name, mask in masks.items()]) for keep in (1, 0)
    )
    assert dropped.max() <= kept.min()
    assert 3 * len(dropped) == len(kept)
    assert zeros(model)["blocks.0.ffn.up.weight"] == 1


def test_a_sparse_model_is_pruned_on_from_where_it_is():
    model = training.compress(tiny.model(), prune(0.7))
    before, history = dict(record_of(model).masks), []
    for _ in training.trainer(model, methods=[prune(0.9, start=2)]).steps():
        assert all(not model.get_parameter(name)[~mask].any() for name, mask in before.items())
        history.append(min(zeros(model).values()))
    assert history == sorted(history)
    assert (history[0], history[-1]) == pytest.approx((0.7, 0.9), abs=0.002)


def test_targets_take_biases_only_when_they_name_them():
    by_block = training.compress(
        tiny.model("gpt2"), prune(0.5, targets="transformer.h.0", exclude="*.mlp"), steps=0
    )
    assert set(zeros(by_block)) == {f"transformer.h.0.attn.{name}.weight" for name in ("c_attn", "c_proj")}
    by_name = training.compress(tiny.model("gpt2"), prune(0.5, targets="*.0.mlp.c_fc.bias"), steps=0)
    assert set(zeros(by_name)) == {"transformer.h.0.mlp.c_fc.bias"}


@pytest.mark.parametrize("settings", [{"targets": "*.q_proj"}, {"exclude": "blocks"}, {"exclude": "lm_head"}])
def test_a_step_that_matches_no_layer_is_refused(settings):
    with pytest.raises(UserError, match="matches no"):
        training.compress(tiny.model(), prune(0.5, **settings))


def test_tensors_can_have_their_own_sparsity():
    found = zeros(
        training.compress(tiny.model(), prune(0.5, per_tensor={"*.0.ffn.up": 0.75, "*.ffn": "25%"}))
    )
    assert [found[f"blocks.0.{name}.weight"] for name in ("ffn.up", "ffn.down", "attention.out")] == [
        0.75,
        0.25,
        0.5,
    ]


@pytest.mark.parametrize("family", ["own", "gpt2"])
def test_two_of_every_four_inputs_are_kept(family):
    (method,) = parse_yaml("[{kind: gradual_magnitude, pattern: 2:4}]", "methods")
    at_once, gradually = tiny.model(family), tiny.model(family)
    original = {
        name: weight.matrix.abs().reshape(-1, 4)
        for name, weight in weights_of(at_once).items()
        if weight.parameter.ndim > 1
    }
    training.compress(at_once, method, steps=0)
    history = [min(zeros(gradually).values()) for _ in training.trainer(gradually, methods=[method]).steps()]
    assert 0 < history[0] < history[-1] == 0.5
    for name in record_of(at_once).masks:
        kept, slowly_kept = (
            weights_of(model)[name].matrix.reshape(-1, 4) != 0 for model in (at_once, gradually)
        )
        assert torch.equal(kept, original[name] > original[name].median(1, keepdim=True).values)
        assert (slowly_kept.sum(1) == 2).all()


def test_whole_blocks_go_and_the_weakest_first():
    model = tiny.model()
    weight = model.blocks[0].ffn.up.weight
    strength = weight.detach().abs().view(16, 4, 4, 8).sum((1, 3))
    training.compress(model, prune(0.5, pattern="4x8"), steps=0)
    live = (weight != 0).view(16, 4, 4, 8).sum((1, 3))
    assert torch.equal(live, 32 * (strength > strength.median()))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pattern": "5x5"}, "tiles of 5 by 5"),
        ({"pattern": "1:4"}, "fixes the sparsity"),
        ({"pattern": "4:2"}, "no pattern"),
    ],
)
def test_a_pattern_that_cannot_hold_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        parelm.attach(tiny.model(), [prune(0.5, **settings)], steps=1)


@pytest.mark.parametrize(
    ("settings", "message"), [({"end": 1000}, "only 6 steps"), ({"start": "80%"}, "Set a later end")]
)
def test_a_sparsity_schedule_that_does_not_fit_its_stage_is_refused(settings, message, text, tmp_path):
    with pytest.raises(UserError, match=message):
        parelm.train(tiny.recipe(methods=[prune(0.5, **settings)]), data=text, out=tmp_path)


def test_an_adaptive_vocabulary_is_spared_whole_by_default():
    assert all(
        name.startswith("blocks") for name in zeros(training.compress(tiny.model("micronet"), prune(0.5)))
    )
