import pytest

from parelm.core.clock import Clock, Deadline
from parelm.core.config import parse
from parelm.core.errors import UserError
from parelm.training.config import TrainingConfig, ValidationConfig


@pytest.mark.parametrize(
    ("span", "steps"), [(30, 30), ("10%", 20), ("2.5 %", 5), ("2 epochs", 80), ("1epoch", 40)]
)
def test_spans_become_steps(span, steps):
    assert Clock(200, steps_per_epoch=40).steps(ValidationConfig(every=span).every) == steps


@pytest.mark.parametrize("span", [0.1, -1, "soon", True])
def test_an_unclear_span_is_refused(span):
    with pytest.raises(UserError, match="10%"):
        parse(ValidationConfig, {"every": span}, "validation")


def test_fitting_a_stage_scales_its_absolute_spans():
    clock = TrainingConfig(steps=1000).clock(batches_per_epoch=100, fit_steps=50)
    assert (clock.total, clock.steps(200), clock.steps("10%"), clock.steps("2 epochs")) == (50, 10, 5, 10)
    assert clock.interval(1) == 1


def test_epochs_count_accumulated_batches():
    assert TrainingConfig(epochs=2, accumulation=4).clock(batches_per_epoch=101).total == 51


def test_a_timed_stage_ends_when_its_time_is_spent():
    clock = TrainingConfig(minutes=1).clock(batches_per_epoch=10)
    while not clock.finished:
        clock.advance(2.0 if clock.step < 10 else 4.0)
    assert clock.seconds == 60


@pytest.mark.parametrize(("step_seconds", "steps"), [(1.0, 20), (5.0, 12)])
def test_a_stage_ends_at_its_epochs_or_its_minutes(step_seconds, steps):
    clock = TrainingConfig(epochs=2, minutes=1).clock(batches_per_epoch=10)
    while not clock.finished:
        clock.advance(step_seconds)
    assert clock.step == steps


@pytest.mark.parametrize("slowdown", [1, 2, 3])
@pytest.mark.parametrize("busy_from", [0, 100, 300])
def test_a_stage_leaves_later_work_its_time_on_a_machine_that_gets_busier(slowdown, busy_from, monkeypatch):
    now = 0.0
    monkeypatch.setattr("parelm.core.clock.time.monotonic", lambda: now)
    clock = TrainingConfig(minutes=9).clock(batches_per_epoch=10)
    clock.deadline = Deadline(end=600, later_seconds=60, unit_seconds=0.5)
    while not clock.finished:
        now += (seconds := 0.5 * (slowdown if now >= busy_from else 1))
        clock.advance(seconds)
    assert now + 60 * slowdown == pytest.approx(600, abs=2)


@pytest.mark.parametrize(("unit_seconds", "ends"), [(0.01, 600 - 4 * 60), (None, 540), (9.0, 540)])
def test_a_plan_that_is_wrong_about_the_steps_does_not_waste_the_time(unit_seconds, ends, monkeypatch):
    now = 0.0
    monkeypatch.setattr("parelm.core.clock.time.monotonic", lambda: now)
    clock = TrainingConfig(minutes=10).clock(batches_per_epoch=10)
    clock.deadline = Deadline(600, 60, unit_seconds)
    while not clock.finished:
        now += (seconds := 50 if clock.step == 1 else 0.5)  # The second step stalls.
        clock.advance(seconds)
    assert now == pytest.approx(ends, abs=2)


def test_a_slow_first_step_does_not_hurry_a_timed_stage():
    clock, fractions = TrainingConfig(minutes=1).clock(batches_per_epoch=10), []
    for seconds in (10, 0.05, 0.05):
        clock.advance(seconds)
        fractions.append(clock.fraction)
    assert (clock.total, max(fractions) < 0.004) == (1001, True)
