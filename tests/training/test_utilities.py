"""Limits on gradients, the moving average, slanted lrs, momentum, penalties and callbacks."""

import copy

import pytest
import torch
from torch import nn

import parelm
from parelm.core.clock import Clock
from parelm.core.errors import UserError
from parelm.models.blocks import depths_of
from parelm.optim.config import OptimizerConfig
from parelm.optim.gradients import limit_gradients
from parelm.optim.groups import ParameterGroup
from parelm.optim.schedules import ScheduleConfig

from support import examples, tiny, training


def embedding_with_gradient(sparse):
    torch.manual_seed(0)
    embedding = nn.Embedding(6, 3, sparse=sparse)
    (embedding(torch.tensor([1, 4, 1, 1])) * torch.randn(4, 3)).sum().backward()
    return embedding.weight


@pytest.mark.parametrize("most_norm", [None, 0.5, 100])
@pytest.mark.parametrize("most_value", [None, 0.4])
def test_a_sparse_gradient_with_repeated_ids_is_limited_as_pytorch_limits_a_dense_one(most_norm, most_value):
    ours, theirs = embedding_with_gradient(True), embedding_with_gradient(False)
    assert limit_gradients([ours], most_norm, most_value) == pytest.approx(float(theirs.grad.norm()))
    nn.utils.clip_grad_value_(theirs, most_value or torch.inf)
    nn.utils.clip_grad_norm_(theirs, most_norm or torch.inf)
    assert ours.grad.is_sparse
    assert torch.allclose(ours.grad.to_dense(), theirs.grad)


def test_a_model_with_a_sparse_embedding_trains_as_a_dense_one_does():
    dense, sparse = tiny.model(tie=False), tiny.model(tie=False)
    sparse.embedding.sparse = True
    for model in (dense, sparse):
        list(training.trainer(model, steps=3, clip=0.1, optimizer="sgd").steps())
    assert torch.allclose(sparse.embedding.weight, dense.embedding.weight, atol=1e-6)


def test_clamping_does_not_hide_an_overflow():
    weight = embedding_with_gradient(False)
    weight.grad[1, 0] = torch.inf
    assert limit_gradients([weight], 1, 1).isinf()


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


def test_the_slanted_learning_rate_is_a_32nd_at_both_ends_and_whole_at_the_cut():
    schedule = ScheduleConfig.model_validate("slanted")
    factors = [schedule.factor(Clock(200, step=step)) for step in (0, 10, 20, 110, 200)]
    assert factors == pytest.approx([1 / 32, 16.5 / 32, 1, 16.5 / 32, 1 / 32])


def test_layers_open_from_the_top_at_falling_learning_rates_with_a_triangle_for_each_span():
    model = tiny.model(tie=False)
    settings = {
        "schedule": {"kind": "slanted", "unfreeze": 10},
        "optimizer": {"kind": "sgd", "lr": 0.1, "layer_decay": 0.38},
    }
    loop, before = training.trainer(model, steps=40, **settings), copy.deepcopy(model.state_dict())
    names, moved, lrs = (
        ("head.weight", "blocks.1.ffn.up.weight", "blocks.0.ffn.up.weight", "embedding.weight"),
        {},
        [],
    )
    for step, _ in enumerate(loop.steps()):
        lrs.append(loop.groups["model"].lr)
        for name in names:
            if not torch.equal(model.get_parameter(name), before[name]):
                moved.setdefault(name, step)
    assert [moved[name] for name in names] == [0, 0, 10, 20]
    assert [step for step, lr in enumerate(lrs) if lr == pytest.approx(0.1)] == [1, 11, 22]
    peaks = {
        parameter: part.defaults["lr"]
        for part in loop.groups["model"].optimizers
        for parameter in part.param_groups[0]["params"]
    }
    assert [peaks[model.get_parameter(name)] for name in names] == pytest.approx([0.1, 0.1, 0.038, 0.01444])


@pytest.mark.parametrize("family", ["gpt2", "bert", "t5", "encoder_decoder"])
def test_the_embedding_is_the_lowest_layer_in_every_family(family):
    model = tiny.model(family)
    depths = depths_of(model)
    assert (depths[model.linear_head().weight], set(depths.values())) == (2, {0, 1, 2})
    assert depths.keys() == set(model.parameters())


def test_a_discriminators_head_is_its_top_layer():
    model = tiny.model("electra")
    assert depths_of(model)[model.detector] == 0


def test_momentum_falls_to_a_tenth_and_returns_an_epoch_at_a_time():
    parameters, schedule = (
        {"a": nn.Parameter(torch.ones(1))},
        ScheduleConfig(momentum={"cool_down": 2, "warm_up": 3}),
    )
    group, found = ParameterGroup(parameters, OptimizerConfig(kind="sgd", momentum=0.8), schedule), []
    for step in range(0, 28, 2):
        group.set_learning_rate(Clock(28, steps_per_epoch=4, step=step))
        found.append(group.optimizers[0].param_groups[0]["momentum"])
    assert found[::2] == found[1::2] == pytest.approx([0.8, 0.44, 0.08, 0.32, 0.56, 0.8, 0.8])
    with pytest.raises(UserError, match="needs an optimizer with momentum"):
        ParameterGroup(parameters, OptimizerConfig(kind="adam"), schedule)


def test_penalties_cover_the_parameters_that_their_patterns_name():
    model = tiny.model()
    methods = [
        {"kind": "weight_penalty", "l1": 0.1, "targets": "blocks.0.ffn.up"},
        {"kind": "weight_penalty", "l2": 0.01, "targets": "final_norm"},
    ]
    parelm.attach(model, methods, steps=1).penalty().backward()
    up, gain = model.blocks[0].ffn.up.weight, model.final_norm.weight
    assert torch.allclose(up.grad, 0.1 * up.sign())
    assert torch.allclose(gain.grad, 0.02 * gain)
    assert sum(parameter.grad is not None for parameter in model.parameters()) == 2


def after_four(progress):
    return progress.step == 4


def test_callbacks_see_every_step_and_can_end_a_stage(text, tmp_path):
    seen = []
    recipe = tiny.recipe({"name": "next", "steps": 2}, steps=50, validation={"every": 3})
    run = parelm.train(
        recipe, {"callbacks": f"{__name__}:after_four"}, data=text, out=tmp_path, callbacks=[seen.append]
    )
    assert [(progress.stage, progress.step) for progress in seen] == [
        (row["stage"], row["step"]) for row in tiny.metrics(tmp_path)
    ]
    assert [progress.values["loss"] for progress in seen] == [row["loss"] for row in tiny.metrics(tmp_path)]
    assert [progress.validation is not None for progress in seen[:4]] == [False, False, True, False]
    assert [run.report["stages"][0]["training"][key] for key in ("steps", "kept_step")] == [4, 4]
    with pytest.raises(UserError, match="no function"):
        parelm.train(recipe, {"callbacks": "math:pi"}, data=text, out=tmp_path / "other")
