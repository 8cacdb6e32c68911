"""The scheduler is a pure function, so it is tested on the counts of real models, with no model."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from parelm.planner.measure import Counts, DataFacts, Pace
from parelm.planner.schedule import QUICK_TOKENS, USUAL_TOKENS, Job, Pruning, Training, schedule
from parelm.recipes.budget import BudgetConfig

SMALL = Counts(135_000_000, 135_000_000, 106_000_000, 1536, 576, 49_152)
TINY = Counts(12_000_000, 12_000_000, 9_000_000, 768, 256, 6000)
PACE, MEMORY = Pace(8e-12, 8e-12), 16 * 10**9
TEXT = DataFacts(600_000, 512, 512)
QUANTIZING = Job("original", SMALL, SMALL, TEXT, 512, {"methods": [{"kind": "gptq"}]}, generates=True)
SPECIALIZING = replace(
    QUANTIZING,
    student=TINY,
    generates=False,
    pruning=(Pruning({"kind": "structured"}, 2.4, 0.08),),
    training=Training({"objective": "causal"}, 4, 1024),
)


def planned(job, minutes=None, pace=PACE, memory=MEMORY, **asked):
    return schedule(job, BudgetConfig(size="80MB", minutes=minutes, **asked), minutes, pace, memory)


def calibration(plan):
    (gptq,) = plan.stages[-1]["methods"]
    return gptq["tokens"], gptq["written_tokens"]


@given(st.floats(1e-14, 1e-8), st.integers(10**8, 10**12), st.booleans())
def test_with_no_deadline_the_machine_changes_no_stage(pace, memory, quick):
    found, usual = (
        planned(QUANTIZING, None, Pace(pace, pace), memory, quick=quick),
        planned(QUANTIZING, quick=quick),
    )
    assert (found.stages, found.scored_tokens) == (usual.stages, usual.scored_tokens)
    assert sum(calibration(found)) == (QUICK_TOKENS if quick else USUAL_TOKENS)


def test_only_minutes_buy_more_tokens_and_only_while_they_help_and_fit():
    tokens = [sum(calibration(planned(QUANTIZING, minutes))) for minutes in (0.1, 3, 10, 1000)]
    assert tokens[0] == 2048 < tokens[1] < tokens[2] < tokens[3] == 100 * SMALL.widest_input
    assert tokens[2] > USUAL_TOKENS
    assert sum(calibration(planned(QUANTIZING, 1000, memory=10**9))) < tokens[2]
    assert sum(calibration(planned(QUANTIZING, 1000, quick=True))) == QUICK_TOKENS


def test_self_generated_text_makes_up_what_a_short_text_lacks():
    short = replace(QUANTIZING, data=DataFacts(1500, 187, 187))
    assert calibration(planned(short)) == (1024, USUAL_TOKENS - 1024)
    plan = planned(replace(QUANTIZING, data=None, generates=False))
    assert calibration(plan) == (USUAL_TOKENS, 0)
    assert plan.generated_tokens == USUAL_TOKENS + plan.scored_tokens


@given(st.sampled_from([QUANTIZING, SPECIALIZING]), st.floats(2, 600), st.sampled_from([0.0, 0.3]))
def test_a_plan_ends_by_its_deadline(job, minutes, replay):
    plan = planned(job, minutes, replay=replay if job.training else 0.0)
    assert plan.seconds <= 60 * minutes + 1
    assert sum(stage.get("minutes", 0) for stage in plan.stages) < minutes
    assert list(plan.estimates) == [stage["name"] for stage in plan.stages]


def test_training_gets_the_time_that_is_left_unless_its_epochs_end_sooner():
    short, ample = planned(SPECIALIZING, 10), planned(SPECIALIZING, 600)
    assert short.seconds == pytest.approx(600)
    assert short.stages[0]["minutes"] > 7
    assert ample.seconds < 3600
    assert short.stages[0]["epochs"] == ample.stages[0]["epochs"] == 4
    assert planned(SPECIALIZING, 0.1).stages[0]["steps"] == 0


@pytest.mark.parametrize(("tokens", "is_taught"), [(20_000, True), (600_000, False)])
def test_a_teacher_is_tuned_where_it_leaves_its_student_two_epochs(tokens, is_taught):
    job = replace(
        SPECIALIZING,
        data=DataFacts(tokens, 512, 512),
        teacher=SMALL,
        distillation=Training({"objective": "distill"}, 6, 1024),
    )
    objectives = [stage.get("objective") for stage in planned(job, 10).stages]
    assert objectives == (["causal", "distill", None] if is_taught else ["causal", None])
    assert len(planned(job, 10, memory=10**9).stages) == 2
    estimates = planned(job, 10).estimates.values()
    assert max(one.later_seconds for one in estimates) < 100  # The student's training can be cut short.


def test_a_limit_on_the_loss_leaves_time_to_make_the_file_again():
    assert planned(QUANTIZING, 10, max_loss=0.03).seconds < 0.6 * planned(QUANTIZING, 10).seconds
