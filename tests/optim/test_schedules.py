import copy
import math

import pytest
import torch
from torch import nn

from parelm.core.clock import Clock
from parelm.core.errors import UserError
from parelm.optim.config import OptimizerConfig
from parelm.optim.groups import ParameterGroup
from parelm.optim.schedules import ScheduleConfig

from support import tiny, training


def factor(step, **settings):
    return ScheduleConfig(**{"warmup": 10} | settings).factor(
        Clock(110, steps_per_epoch=20, step=step), width=64
    )


@pytest.mark.parametrize(
    ("settings", "step", "expected"),
    [
        ({"kind": "constant"}, 0, 0.1),  # The first update is warmed up too.
        ({"kind": "constant"}, 99, 1.0),
        ({"kind": "constant", "warmup": 0}, 0, 1.0),
        ({"kind": "constant", "start": 50}, 49, 0.0),
        ({"kind": "constant", "start": 50}, 54, 0.5),
        ({"kind": "linear"}, 10, 1.0),
        ({"kind": "linear", "floor": 0.2}, 60, 0.6),
        ({"kind": "cosine"}, 35, (1 + math.cos(math.pi / 4)) / 2),
        ({"kind": "cosine", "floor": 0.1}, 110, 0.1),  # The warm-up counts towards its length.
        ({"kind": "exponential"}, 40, 0.5**1.5),
        ({"kind": "exponential", "staircase": True}, 40, 0.5),
        ({"kind": "inverse_time", "decay": 10}, 40, 0.25),
        ({"kind": "inverse_root"}, 39, 0.5),
        ({"kind": "noam"}, 9, (64 * 10) ** -0.5),
        ({"kind": "noam"}, 0, 10**-1.5 / 8),
        ({"kind": "noam"}, 99, 0.1 / 8),
    ],
)
def test_each_schedule_equals_its_closed_form(settings, step, expected):
    assert factor(step, **settings) == pytest.approx(expected)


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
