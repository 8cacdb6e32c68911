"""The one scheduler: a pure function from a job and a budget to a recipe's stages.

Work is counted in passes: one is a token's forward pass through a parameter. Each piece gets the tokens that it wants,
or under a deadline as many as its share of the time pays for, and training gets the time that is left.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from parelm.compression.calibration.activation_cache import activation_bytes
from parelm.compression.quantization.gptq import sensitivity_tokens
from parelm.evaluation.chat_scores import token_allowance
from parelm.planner.measure import WINDOW, Counts, DataFacts, Pace
from parelm.recipes.budget import BudgetConfig, StageEstimate

Stage = dict[str, Any]

TEACHER, MEANS, TUNE = "teacher", "means", "tune"  # The names of those stages.
TRAINING_MINUTES = 10.0  # The deadline of a plan that trains, if none is given.
QUICK_TRAINING_MINUTES = 3.0

# Calibration tokens. KL divergence stops falling near 8,192, as the benchmark `calibration-tokens` shows.
QUICK_TOKENS = 2048
USUAL_TOKENS = 10_240
_BATCH_TOKENS = 1024  # Every count of tokens is a multiple of this.
_MOST_TOKENS_PER_INPUT = 100  # Of the widest layer. Its Hessian is then as good as exact.
# To rank and refit on, at most. The time is better spent on training.
_MOST_PRUNING_TOKENS = 32_768
_SCORING_WORK = 2.8e11  # For each split, in passes.
# More would hardly narrow the interval of a perplexity.
_MOST_SCORED_TOKENS = 16_384
_FEWEST_LABELED_TOKENS = 8192  # To score. An example gives one verdict, where a window gives hundreds.
_TOKENS_FOR_LOSS = 90  # Divided by a limit on the loss, so many make its standard error 15% of that limit.

# The passes that a token costs in each kind of work.
_CALIBRATION_PASSES = 3.0
_SENSITIVITY_PASSES = 4.5
_GENERATION_PASSES = 2.0
_TRAINING_PASSES = 3.6
_CHAT_TRAINING_PASSES = 5.5  # Attention also reads each chat's shared prefix, and short rows suit it badly.
_FILE_PASSES = 2.0  # A runtime's integer kernels are made for one token, and read a prompt more slowly.
# The passes that a parameter costs whatever the tokens: to search its codes, and to write, check and time its file.
_SEARCH_PASSES = 5000
_EXPORT_PASSES = 5000
# Of the original's answers, each of which may run to its limit: two splits, and samples.
_ANSWERING_ROUNDS = 4
_FIXED_SECONDS = 15.0  # To start, and to open the models and the data.
_ENCODER_REPORT_SECONDS = 10.0  # To trace two graphs, and to fit a bag of words.
_BATCHING_SECONDS = 3e-4  # A token of short examples, whose many small batches each have a cost.
_TOKENIZING_SECONDS = 4e-6  # A token, which fitting a vocabulary reads again.

# Shares of the time, at most.
_SMALL_SHARE = 0.05  # For scoring, and for calibration after training.
_GENERATING_SHARE = 0.25
_TUNING_SHARE = 0.15
_ENCODER_TUNING_SHARE = 0.5  # A student is no better than its teacher, and far cheaper to train.
TRAINING_SHARE = 0.75  # What is usually left for training.

_MOST_STEPS = 4000  # Beyond these, more time goes into larger batches.
# A stage with time for fewer steps is not trained, since those would only disturb it.
_FEWEST_STEPS = 10
_FEWEST_TUNING_STEPS = 4
_MOST_TAUGHT_TOKENS = 1_000_000  # Their stored predictions take about 1 GB.
# For each parameter: weights, gradients, AdamW's state, the master and best copies, and a teacher.
_TRAINING_BYTES = 40


class Pruning(NamedTuple):
    method: Stage
    passes: float  # Through the original, for each token.
    share: float  # Of the time, at most.


@dataclass(frozen=True)
class Training:
    settings: Stage  # The objective, the optimizer and any other keys of its stage.
    epochs: float  # The most that help.
    step_tokens: int
    fewest_rows: int = 1
    teacher_parameters: int = 0  # That run in each step.
    validation: Stage = field(default_factory=dict)


class Student(NamedTuple):
    name: str
    counts: Counts
    pruning: tuple[Pruning, ...]
    distillation: Training | None = None


class Distilling(NamedTuple):
    """Each student is pruned from an encoder and learns from it, after any tuning of that."""

    students: tuple[Student, ...]
    tuning: Training | None = None
    labeled_tokens: int = 0
    # If so, they are tried in turn, and the tuned model last, until one comes so near that model's score.
    within: float | None = None
    start: Stage | None = None  # With no steps. It gives the encoder its head, before the tuning.


@dataclass(frozen=True)
class Job:
    """What is to be done to a model, without the tokens and minutes."""

    source: str
    original: Counts
    student: Counts
    data: DataFacts | None  # Without any, the model generates it.
    row_tokens: int
    quantizing: Stage  # Its last method is `gptq`.
    generates: bool = False  # Whether half of the calibration text is to be self-generated.
    pruning: tuple[Pruning, ...] = ()
    training: Training | None = None
    # The original with the student's vocabulary, and how the student learns from that once it is tuned.
    teacher: Counts | None = None
    distillation: Training | None = None
    common: Stage = field(default_factory=dict)  # Keys of every stage.
    distilling: Distilling | None = None

    @property
    def trains(self) -> bool:
        return self.training is not None or self.distilling is not None


class Design(NamedTuple):
    """A job, and what else its recipe needs."""

    job: Job
    size: int  # The most that its file takes.
    reason: str  # For its shape.
    data: Callable[[int], dict[str, Any]]  # The recipe's `data`, given the tokens to score.
    held_bytes: int  # Of weights and statistics at once, while it quantizes.


class Schedule(NamedTuple):
    stages: list[Stage]
    scored_tokens: int
    generated_tokens: int  # Before the run: as its data, or to replay.
    seconds: float
    estimates: dict[str, StageEstimate]
    training_bytes: int
    untrained: list[str]  # The stages that were to train, and have no time.


def deadline_minutes(budget: BudgetConfig, trains: bool) -> float | None:
    if budget.minutes is not None or not trains:
        return budget.minutes
    return QUICK_TRAINING_MINUTES if budget.quick else TRAINING_MINUTES


def training_work(data: DataFacts, budget: BudgetConfig, minutes: float, pace: Pace) -> float:
    """Parameters times tokens of the data that so many minutes can train."""
    seconds = max(0.0, TRAINING_SHARE * 60 * minutes - _FIXED_SECONDS) * (1 - budget.replay) ** 2
    return seconds / pace.device / _training_passes(data.is_chats)


def _training_passes(is_chats: bool) -> float:
    return _CHAT_TRAINING_PASSES if is_chats else _TRAINING_PASSES


def schedule(job: Job, budget: BudgetConfig, minutes: float | None, pace: Pace, memory: int) -> Schedule:
    """With no `minutes`, neither the pace nor the `memory` changes any stage."""
    total = math.inf if minutes is None else 60 * minutes
    scored, report_seconds = _report(job, budget, total, pace)
    data_tokens = 0 if job.data is None else job.data.tokens
    spent = _FIXED_SECONDS + _TOKENIZING_SECONDS * data_tokens * (1 + budget.specialize) + report_seconds

    generating = _GENERATION_PASSES * job.original.working * pace.device
    spent += generating * scored if job.data is None else 0.0

    # A file that loses too much is made again, which takes the other half of the time.
    share = _SMALL_SHARE if job.trains else 1.0 if budget.max_loss is None else 0.5
    quantizing, calibrated = _quantizing(job, budget, share * (total - spent), pace, memory)
    spent += quantizing.seconds

    generated = 0
    if job.data is None and job.training is None:
        generated = calibrated + scored
    elif job.data is None:
        data_tokens = _affordable(_GENERATING_SHARE * total, generating, job.student.working)
        generated = data_tokens + scored
        spent += generating * data_tokens
    elif budget.replay:
        epoch = round(data_tokens * budget.replay / (1 - budget.replay))
        generated = _affordable(min(_GENERATING_SHARE, budget.replay) * total, generating, epoch)
        spent += generating * generated

    planned = [quantizing]
    if job.training is not None:
        planned[:0] = _training_stages(
            job, job.training, budget, data_tokens, scored, total - spent, pace, memory
        )
    elif job.distilling is not None:
        planned[:0] = _distilling_stages(job, job.distilling, data_tokens, scored, total - spent, pace)
    seconds = spent + sum(one.seconds for one in planned[:-1])
    estimates = {
        one.stage["name"]: StageEstimate(
            unit_seconds=float(f"{one.unit_seconds:.3g}"),
            later_seconds=round(report_seconds + (0.0 if one is quantizing else quantizing.seconds), 1),
        )
        for one in planned
    }
    stages = [one.stage | job.common | {"keep_context": True} for one in planned]
    stages[0]["model"] = job.source
    if job.data is not None and job.data.is_chats:
        # A teacher has something to say at every token, and the data only at answers.
        has_teacher = not budget.specialize or stages[0]["name"] == TEACHER
        stages = [stage | {"train_on": "all" if has_teacher else "answers"} for stage in stages]
    untrained = [one.stage["name"] for one in planned if one.is_untrained]
    most_bytes = max(one.training_bytes for one in planned)
    return Schedule(stages, scored, generated, seconds, estimates, most_bytes, untrained)


class _Planned(NamedTuple):
    stage: Stage
    seconds: float
    unit_seconds: float
    training_bytes: int = 0
    is_untrained: bool = False


def _affordable(seconds: float, token_seconds: float, wanted: float) -> int:
    tokens = min(wanted, seconds / token_seconds) if token_seconds else wanted
    return max(2, int(tokens) // _BATCH_TOKENS) * _BATCH_TOKENS


def _report(job: Job, budget: BudgetConfig, total: float, pace: Pace) -> tuple[int, float]:
    """The tokens to score of each split, and the seconds of the export and the report."""
    original, student = job.original, job.student
    # The original and the file each read two or three splits.
    token_seconds = 2.5 * (original.working * pace.device + _FILE_PASSES * student.working * pace.cpu)
    wanted = min(_MOST_SCORED_TOKENS, _SCORING_WORK / original.working / (4 if budget.quick else 1))
    wanted = min(wanted, _SMALL_SHARE * total / token_seconds)
    if job.data is not None and job.data.is_labeled:
        wanted = max(wanted, _FEWEST_LABELED_TOKENS, 30 * job.row_tokens)
    if budget.max_loss is not None:
        wanted = max(wanted, min(3 * _MOST_SCORED_TOKENS, _TOKENS_FOR_LOSS / budget.max_loss))
    tokens = WINDOW * max(1, round(wanted / WINDOW))
    seconds = (
        tokens * token_seconds + _EXPORT_PASSES * pace.cpu * (original.parameters + student.parameters) / 2
    )
    if job.data is not None and (judged := job.data.judged_examples * job.row_tokens) > tokens:
        # The original gives only a few of a chat's answers, and decoding takes the file twice as long as reading.
        passes = 2 * _FILE_PASSES * student.working * pace.cpu
        seconds += judged * (passes if job.data.is_chats else token_seconds / 2.5)
        if job.data.is_chats:
            steps = _ANSWERING_ROUNDS * token_allowance(job.data.answer_tokens)
            seconds += min(steps * original.working * pace.decoding, _GENERATING_SHARE * total)
    return tokens, seconds + (0.0 if job.distilling is None else _ENCODER_REPORT_SECONDS)


def _quantizing(
    job: Job, budget: BudgetConfig, seconds: float, pace: Pace, memory: int
) -> tuple[_Planned, int]:
    """That stage, and the tokens that it calibrates on."""
    student, has_data = job.student, job.data is not None
    given_share = 0.5 if job.generates else 1.0
    wanted = float(QUICK_TOKENS if budget.quick else USUAL_TOKENS)
    if math.isfinite(seconds) and not budget.quick and not job.trains:
        # Their activations are read fast only while the system can cache them.
        wanted = memory / 3 / activation_bytes(1, student.width, student.widest_input)
    wanted = min(wanted, _MOST_TOKENS_PER_INPUT * student.widest_input)
    if job.data is not None and not job.generates:
        wanted = min(wanted, job.data.tokens + _BATCH_TOKENS - 1)

    def parts(tokens: int) -> tuple[int, int]:
        """Those of the data, and the self-generated ones that make up the rest."""
        given = _BATCH_TOKENS * math.ceil(given_share * tokens / _BATCH_TOKENS)
        if job.data is not None and job.generates:
            given = min(given, _BATCH_TOKENS * max(1, job.data.tokens // _BATCH_TOKENS))
        return given, tokens - given

    def block_seconds(tokens: int) -> float:
        passes = _CALIBRATION_PASSES * tokens * student.in_blocks
        small_batches = _BATCHING_SECONDS * tokens if job.data is not None and job.data.is_labeled else 0.0
        return passes * pace.device + _SEARCH_PASSES * student.parameters * pace.cpu + small_batches

    def all_seconds(tokens: int) -> float:
        generated = parts(tokens)[1] if has_data else tokens * (job.training is None)
        passes = _SENSITIVITY_PASSES * sensitivity_tokens(tokens) + _GENERATION_PASSES * generated
        return block_seconds(tokens) + passes * student.working * pace.device

    options = range(2 * _BATCH_TOKENS, max(2 * _BATCH_TOKENS, int(wanted)) + 1, _BATCH_TOKENS)
    tokens = options[max(0, bisect.bisect_right(options, seconds, key=all_seconds) - 1)]
    given, generated = parts(tokens)
    *before, gptq = job.quantizing["methods"]
    method = gptq | {"tokens": given, "written_tokens": generated}
    stage = job.quantizing | {"name": "quantize", "methods": [*before, method], "steps": 0, "batch_size": 1}
    return _Planned(stage, all_seconds(tokens), block_seconds(tokens)), tokens


def _training_stages(
    job: Job,
    training: Training,
    budget: BudgetConfig,
    data_tokens: int,
    scored: int,
    seconds: float,
    pace: Pace,
    memory: int,
) -> list[_Planned]:
    """Any teacher's, and then the one that prunes and trains."""
    methods, pruning_seconds = _pruning(job, job.pruning, data_tokens, seconds, pace)
    seconds -= pruning_seconds
    planned = []
    if job.distillation is not None and (
        teacher := _teacher(job, data_tokens, scored, seconds, pace, memory)
    ):
        planned, training, seconds = [teacher], job.distillation, seconds - teacher.seconds
    epoch = round(data_tokens / (1 - budget.replay))
    own = _training(job, training, job.student, epoch, scored, seconds, pace)
    stage = {"name": "prune" if methods else TUNE, "methods": methods} | own.stage
    return [*planned, own._replace(stage=stage, seconds=own.seconds + pruning_seconds)]


def _pruning(
    job: Job, steps: Sequence[Pruning], data_tokens: int, seconds: float, pace: Pace
) -> tuple[list[Stage], float]:
    """The methods with their tokens, and the seconds that they take of so many."""
    methods, spent = [], 0.0
    for method, passes, share in steps:
        token_seconds = passes * job.original.working * pace.device
        wanted = min(method.get("tokens", _MOST_PRUNING_TOKENS), data_tokens)
        tokens = _affordable(share * seconds, token_seconds, wanted)
        methods.append(method | {"tokens": tokens} if passes else method)
        spent += tokens * token_seconds
    return methods, spent


def _distilling_stages(
    job: Job, distilling: Distilling, data_tokens: int, scored: int, seconds: float, pace: Pace
) -> list[_Planned]:
    (students, tuning, labeled_tokens, within, start), planned = distilling, []
    if start is not None:
        reading = start["methods"][0]["tokens"] * job.original.working * pace.device
        planned.append(_Planned(start | {"steps": 0, "batch_size": 1}, reading, 1.0))
    if tuning is not None:
        share = _ENCODER_TUNING_SHARE if any(one.distillation for one in students) else TRAINING_SHARE
        tuned = _training(job, tuning, job.original, labeled_tokens, scored, share * seconds, pace)
        # Even with no time to train, it needs its head.
        head = {key: tuning.settings[key] for key in ("head" if start is None else "objective", "methods")}
        planned.append(tuned._replace(stage={"name": TUNE} | head | tuned.stage))
    condition = {"model": TUNE, "only_if_behind": within}
    for index, student in enumerate(students):
        left = seconds - sum(one.seconds for one in planned)
        left *= student.counts.working / sum(other.counts.working for other in students[index:])
        methods, fixed = _pruning(job, student.pruning, data_tokens, left, pace)
        if student.distillation is None:
            stage = {"name": student.name, "methods": methods, "steps": 0, "batch_size": 1}
            planned.append(_Planned(stage | {"objective": job.quantizing["objective"]}, fixed, 1.0))
            continue
        # The teacher reads each text once, unless there is no time for a whole epoch.
        fixed += min(data_tokens * job.original.working * pace.device, left / 2)
        own = _training(job, student.distillation, student.counts, data_tokens, scored, left - fixed, pace)
        stage = {"name": student.name, "methods": methods} | own.stage | (condition if index else {})
        stage.setdefault("objective", job.quantizing["objective"])
        if "minutes" in stage:  # The deadline ends it in time, and the estimates above may be too high.
            stage["minutes"] = round(left / 60, 2)
        planned.append(own._replace(stage=stage, seconds=own.seconds + fixed))
    if within is not None and students:
        planned.append(_Planned({"name": "whole", "steps": 0, "batch_size": 1} | condition, 0.0, 1.0))
    return planned


def _training(
    job: Job, training: Training, model: Counts, epoch: int, scored: int, seconds: float, pace: Pace
) -> _Planned:
    """For so many seconds, unless its epochs end sooner."""
    passes = _training_passes(job.data is not None and job.data.is_chats)
    token_seconds = (passes * model.working + training.teacher_parameters) * pace.device
    validating = 6 * scored * model.working * pace.device
    tokens = min((seconds - validating) / token_seconds, training.epochs * epoch)
    step_tokens = max(training.step_tokens, tokens / _MOST_STEPS, pace.step_tokens(tokens))
    rows = max(training.fewest_rows, math.ceil(step_tokens / job.row_tokens))
    rows = max(1, min(rows, epoch // job.row_tokens // 4))  # A short text needs some steps too.
    step_seconds = rows * job.row_tokens * token_seconds
    fewest = _FEWEST_STEPS if training.epochs > 1 else _FEWEST_TUNING_STEPS
    if seconds - validating < fewest * step_seconds:
        return _Planned({"steps": 0, "batch_size": 1}, 0.0, step_seconds, is_untrained=True)
    epochs = max(training.epochs, fewest * rows * job.row_tokens / max(1, epoch))
    validation = {"every": "25%", "max_tokens": scored, "at_start": True} | training.validation
    if training.settings.get("objective") == "causal" and tokens > 2 * epoch:
        # A text that is read several times can be memorized, so validation looks more often, and may stop it.
        validation |= {"every": "10%", "patience": 3}
    length = {"epochs": float(f"{epochs:.3g}"), "minutes": max(0.01, round(seconds / 60, 2))}
    stage = training.settings | length | {"batch_size": rows, "validation": validation}
    return _Planned(
        stage, tokens * token_seconds + validating, step_seconds, _TRAINING_BYTES * model.parameters
    )


def _teacher(job: Job, epoch: int, scored: int, seconds: float, pace: Pace, memory: int) -> _Planned | None:
    """The original, tuned for up to an epoch. There is none if it would leave its student under two epochs.

    A student with time for several epochs would memorize its text. With less, the labels alone teach more.
    """
    teacher, student = job.teacher, job.distillation
    assert teacher is not None and student is not None
    settings = {
        "name": TEACHER,
        "objective": "causal",
        "optimizer": {"kind": "adamw", "lr": 1e-3, "relative": True},
    }
    tuning = Training(settings, 1, student.step_tokens, student.fewest_rows, validation={"every": "100%"})
    planned = _training(job, tuning, teacher, epoch, scored // 3, _TUNING_SHARE * seconds, pace)
    if planned.stage.get("steps") == 0 or epoch > _MOST_TAUGHT_TOKENS or planned.training_bytes > memory:
        return None
    planned.stage["validation"]["max_tokens"] = scored
    reading = epoch * teacher.working * pace.device
    # Its predictions on running text are stored once. Those on chats are made anew in each epoch.
    planned = planned._replace(seconds=planned.seconds + (0.0 if student.teacher_parameters else reading))
    passes = _training_passes(job.data is not None and job.data.is_chats)
    student_epoch = epoch * (passes * job.student.working + student.teacher_parameters) * pace.device
    is_affordable = reading <= _GENERATING_SHARE * seconds and planned.seconds + 2 * student_epoch <= seconds
    return planned if is_affordable else None
