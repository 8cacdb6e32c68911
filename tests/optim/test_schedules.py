import math

import pytest

from parelm.core.clock import Clock
from parelm.optim.schedules import ScheduleConfig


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
