"""Shares the time out among the steps that a shape needs, as a recipe's stages."""

import bisect
import functools
import logging
import math
from typing import Any, NamedTuple

from parelm.compression.calibration.base import widest_input
from parelm.compression.calibration.spool import spooled_bytes
from parelm.core.devices import memory_bytes
from parelm.core.units import format_bytes
from parelm.models.base import LanguageModel
from parelm.models.weights import count_parameters
from parelm.planner.file_size import FileFormat, least_tensor_bytes
from parelm.planner.model_profile import ModelProfile
from parelm.planner.sizing import TRAINING_SHARE, Sizing
from parelm.planner.teacher import MOST_TAUGHT_EPOCHS, TEACHER, Teacher, distillation
from parelm.planner.throughput import (
    FILE_PASSES,
    PRUNING_PASSES,
    working_parameters,
)
from parelm.recipes.budget import BudgetConfig, Estimate
from parelm.report.measuring import DECODING_BUDGET
from parelm.runner.memory import quantizing_bytes

log = logging.getLogger(__name__)

Stage = dict[str, Any]

_PLANNED_SHARE = 0.96  # Of the time. The rest covers errors in the estimates.
_TRIALS_SHARE, _SEARCH_SHARE, _NOTABLY_EARLY = 0.3, 0.08, 0.1
_SECONDS_OF_ANY_RUN = 8.0
# To calibrate on, in batches of the fewest.
_FEWEST_TOKENS, _MOST_PRUNING_TOKENS = 2048, 32_768
_TOKENS_STEP = 512
_MOST_TOKENS_PER_INPUT = 100  # Of the widest layer. Its Hessian is then as good as exact.
_WRITTEN_SHARE = 0.3  # At the least.
_WRITING_SHARE, _SLOW_WRITING_PASSES = 0.25, 1.8  # For a cut model with no data to learn from.
_REPLAY_WRITING = 0.75  # The share of the time for writing, relative to the share of the batches that replay.
_MOST_TOKENS_PER_PARAMETER = 1
_MOST_SCORED_TOKENS = 50_000
_TOKENS_FOR_LOSS = 90  # Divided by a limit on the loss, so many make its standard error 15% of that limit.
PROGRAM_BYTES = 600_000_000
_LOGIT_COPIES, _SPARE_FACTOR = 4, 2
_FEWEST_TASK_TOKENS = 8000  # To score. An example gives one verdict, where a window gives hundreds.
_STEP_TOKENS = 1024
_CHAT_STEP_TOKENS = 440  # One pass on a CPU. A file of chats is small, and needs steps more than large ones.
_MOST_STEPS = 4000  # Beyond these, more time goes into larger batches.
_MOST_EPOCHS = {True: 4, False: 10}  # With labels and without: a teacher's outputs are harder to overfit.
_FEWEST_STEPS, _FEWEST_CHATS = 10, 4
_VALIDATIONS, _WATCHFUL_VALIDATIONS, _PATIENCE = 4, 10, 3
_MOST_ANSWER_TOKENS = 1000
# Tokens a parameter. Fewer are too few steps to move a weight to another code.
_WORTHWHILE_RECOVERY = 1 / 100
# For each parameter: weights, gradients, AdamW's state, the master and best copies, and a teacher.
_TRAINING_BYTES = 40
# AdamW's learning rate, relative to the typical weight. Models differ tenfold in that.
_REBUILDING_LR, _TUNING_LR, _PRECONDITIONED_LR = 5e-3, 1e-3, 2.5e-2
_DEPTH_OF_CUT_POWER = 5  # A high rate would erase what a mild cut has kept.
_AMPLE_TOKENS = 200_000  # The labels of fewer could not make up for what the full rate erases.
# With fewer tokens than one for so many parameters, a smaller model would have learned more in the time.
_MOST_PARAMETERS_PER_TOKEN = 50
_LEAST_TAUGHT_SHARE, _ORIGINALS_WEIGHT = 0.8, 0.5  # Of the text, and beside the labels.
_WHITENED_DIRECTIONS = 16
_SHORT_WINDOWS, _SHORTEST_DIVIDED = 0.75, 256


class _Lesson(NamedTuple):
    objective: str | dict[str, Any]
    epochs: int  # The most that help.
    runs_teacher: bool  # In each step.


_FROM_LABELS = _Lesson("causal", _MOST_EPOCHS[True], runs_teacher=False)


def _from_teacher(teacher: str) -> _Lesson:
    objective = {"kind": "distill", "teacher": teacher, "weight": 1.0, "hidden_weight": 1.0}
    return _Lesson(objective, _MOST_EPOCHS[False], runs_teacher=True)


def training_cost(original: ModelProfile, text_tokens: int, budget: BudgetConfig) -> float:
    """For each parameter, the share of the time that it would take to train for as long as that helps."""
    return _MOST_EPOCHS[budget.specialize] * text_tokens / _training_work(original, budget)


def trainable_parameters(original: ModelProfile, text_tokens: int, budget: BudgetConfig) -> int | None:
    """The most that the time can train: for as long as that helps, or on enough tokens for each."""
    assert budget.minutes is not None
    if 60 * budget.minutes <= _SECONDS_OF_ANY_RUN:
        return None  # Nothing would be trained, so a deeper cut would only lose more.
    work = TRAINING_SHARE * _training_work(original, budget)
    enough = math.sqrt(work / _MOST_PARAMETERS_PER_TOKEN)
    return round(work / min(enough, _MOST_EPOCHS[budget.specialize] * max(1, text_tokens)))


def _training_work(original: ModelProfile, budget: BudgetConfig) -> float:
    """Parameters times tokens of the data, if all the time went to that."""
    assert budget.minutes is not None
    seconds = 60 * budget.minutes * (1 - _replay_writing_share(budget)) * (1 - budget.replay)
    return seconds / original.throughput.seconds(1, 1, original.training_passes)


def _replay_writing_share(budget: BudgetConfig) -> float:
    return min(_WRITING_SHARE, _REPLAY_WRITING * budget.replay)


def can_try_a_cut(original: ModelProfile, model: LanguageModel, tokens: int, budget: BudgetConfig) -> bool:
    """Whether two trials take little of the time, and the cut model could be trained afterwards."""
    assert budget.minutes is not None
    throughput = original.cpu_throughput
    trial = throughput.quantizing(model, budget.size) + throughput.calibrating(model, tokens)
    seconds = 2 * trial + throughput.seconds(original.parameters, tokens, PRUNING_PASSES)
    fits = _TRAINING_BYTES * original.parameters < memory_bytes(original.device)
    return fits and seconds < _TRIALS_SHARE * 60 * budget.minutes


def seconds_to_search(original: ModelProfile, tokens: int, budget: BudgetConfig) -> float:
    """For trials of shapes on so many tokens each. It is 0 if there is no time or memory for two."""
    assert budget.minutes is not None
    seconds = _SEARCH_SHARE * 60 * budget.minutes
    fits = _TRAINING_BYTES * original.parameters < 2 * memory_bytes(original.device)
    return seconds * (
        fits and original.throughput.seconds(original.parameters, 2 * tokens, PRUNING_PASSES) < seconds
    )


class TimeBudget:
    """Each step takes its share of the seconds that are left, and training takes what remains."""

    def __init__(
        self, original: ModelProfile, sizing: Sizing, budget: BudgetConfig, text_tokens: int, seconds: float
    ) -> None:
        self._original, self._sizing, self._budget, self._text_tokens = original, sizing, budget, text_tokens
        self._throughput, self._parameters = original.throughput, working_parameters(sizing.bundle.model)
        self._training_bytes = _TRAINING_BYTES * count_parameters(sizing.bundle.model)
        # A task model has learned from this data already, so it is the best teacher of its cut.
        self._learns_afresh = budget.specialize and not original.is_task_model
        self._trains_first = bool(sizing.cut) or self._learns_afresh
        self._trains = self._trains_first
        self._limit = "would take too long"  # Why there are no more to calibrate on.
        self._seconds = self._left = _PLANNED_SHARE * seconds
        # The original and each stage are scored on up to three texts, and so is the file, on the CPU.
        reported = [original.parameters, *[self._parameters] * (1 + self._trains_first)]

        def reporting(tokens: int) -> float:
            return self._throughput.reporting(reported, 3 * tokens) + original.cpu_throughput.reporting(
                [self._parameters], round(3 * FILE_PASSES * tokens)
            )

        affordable = int(0.05 * self._seconds / (reporting(1) - reporting(0)))
        # Two, unless those take a fifth of the time.
        windows = 2 if 4 * affordable >= 2 * original.context else 1
        for_loss = 0 if budget.max_loss is None else round(_TOKENS_FOR_LOSS / budget.max_loss)
        self.scored_tokens = min(
            _MOST_SCORED_TOKENS,
            max(
                windows * original.context, _FEWEST_TASK_TOKENS * original.is_task_model, affordable, for_loss
            ),
        )
        self._left -= _SECONDS_OF_ANY_RUN + reporting(self.scored_tokens)
        self._left -= original.cpu_throughput.timing_as_file(original.parameters)
        if original.reads_chats:  # The report has the original answer, and about as much again the others.
            decoded = min(DECODING_BUDGET, _MOST_ANSWER_TOKENS * original.parameters)
            self._left -= 3 * self._throughput.decoding * decoded

    def write_own_text(self) -> int:
        """The tokens that a model with no data is to write: to be scored on, and to calibrate or train on."""
        original = self._original
        affordable = self._throughput.tokens(
            original.parameters, _WRITING_SHARE * self._left, _SLOW_WRITING_PASSES
        )
        useful = _MOST_TOKENS_PER_PARAMETER * self._parameters
        self._text_tokens = max(_FEWEST_TOKENS, min(affordable, useful) if self._trains_first else 0)
        tokens = self._text_tokens + self.scored_tokens
        self._left -= self._throughput.seconds(original.parameters, tokens, _SLOW_WRITING_PASSES)
        return tokens

    def write_replay_text(self) -> int:
        """Up to as many tokens as one epoch of the data replays."""
        original, share = self._original, self._budget.replay
        affordable = self._throughput.tokens(
            original.parameters,
            _replay_writing_share(self._budget) * self._left,
            _SLOW_WRITING_PASSES,
        )
        tokens = max(_FEWEST_TOKENS, min(affordable, round(self._text_tokens * share / (1 - share))))
        self._left -= self._throughput.seconds(original.parameters, tokens, _SLOW_WRITING_PASSES)
        return tokens

    def estimate(self, spent: float, own_text_tokens: int) -> Estimate:
        """Once the stages are planned. `spent` is the seconds before them."""
        model = self._sizing.bundle.model
        largest = self._sizing.overhead + least_tensor_bytes(model, ["q8_0"]).total
        held = self._training_bytes if self._trains else _SPARE_FACTOR * quantizing_bytes(model)
        logits = _LOGIT_COPIES * 4 * self._original.context * model.vocab_size
        return Estimate(
            size=min(self._budget.size, largest),
            minutes=round((spent + self._seconds - self._left) / 60, 1),
            memory=PROGRAM_BYTES + held + logits,
            own_text_tokens=own_text_tokens,
        )

    def stages(self, file_format: FileFormat, choices: list[str]) -> list[Stage]:
        original, cut = self._original, self._sizing.cut
        size = self._budget.size - self._sizing.overhead
        self._left -= original.cpu_throughput.quantizing(self._sizing.bundle.model, size)
        gptq = {
            "kind": "gptq",
            "size": size,
            "choices": choices,
            "together": file_format == "onnx",
        }
        gptq |= self._calibration(0.02 if self._trains_first else 1.0)
        stages: list[Stage] = [{"name": "round", "methods": [gptq], "steps": 0, "batch_size": 1}]
        if self._trains_first:
            first: Stage = {"name": "cut" if cut else "tune"}
            if cut:
                share = 0.06 if original.reads_chats and self._learns_afresh else 0.12
                first["methods"] = [cut.method() | {"tokens": self._pruning_tokens(share)}]
            removed = 1 - self._parameters / original.parameters
            lr = _TUNING_LR + (_REBUILDING_LR - _TUNING_LR) * removed * bool(cut)
            tuning = self._teacher_tuning()
            if tuning:
                lesson = _Lesson(distillation(original), MOST_TAUGHT_EPOCHS, original.reads_chats)
            else:
                lesson = (
                    self._lesson_without_tuning() if self._learns_afresh else _from_teacher(original.source)
                )
            first |= self._training(lesson, lr)
            if cut and self._learns_afresh and first.get("steps") != 0:
                first |= self._retraining(removed, is_taught=bool(tuning))
            stages = [*tuning, first, *stages]
            self._warn_of(first)
        if self._left < -(1 - _PLANNED_SHARE) * self._seconds:
            log.warning(
                "Even the shortest plan takes about %.1f minutes more than were given", -self._left / 60
            )
        self._left -= self._throughput.reporting([self._parameters], 3 * self.scored_tokens)
        if self._recovery_is_worthwhile():
            teacher = stages[-2]["name"] if self._learns_afresh else original.source
            stages.append({"name": "recover", **self._training(_from_teacher(teacher), _TUNING_LR)})
        elif not self._trains_first and self._left > _NOTABLY_EARLY * self._seconds:
            log.info(
                "More tokens %s, so the run will end about %.0f minutes early", self._limit, self._left / 60
            )
        stages[0]["model"], self._trains = original.source, len(stages) > 1
        # A teacher has something to say at every token, and the data only at answers.
        if original.reads_chats:
            has_teacher = not self._learns_afresh or stages[0]["name"] == TEACHER
            return [stage | {"train_on": "all" if has_teacher else "answers"} for stage in stages]
        # Some prompts begin with the opening token, which a text of few documents would hardly show.
        sampling: Stage = {"fresh_starts": 0.5 if original.reads_fresh_starts else 0.0}
        # Also for a model that would carry its state along the text.
        if self._budget.replay or any(stage.get("short_windows") for stage in stages):
            sampling["sampling"] = "windows"
        return [stage | sampling for stage in stages]

    def _teacher_tuning(self) -> list[Stage]:
        """That stage, or none if the time is better spent on the text itself."""
        original, room = self._original, self._sizing.room
        # Replayed text has no stored predictions.
        if room is None or self._budget.replay or not original.knows_text:
            return []
        teacher = Teacher(original, working_parameters(room.bundle.model), self._text_tokens, self._rows(0))
        scoring = self._throughput.reporting([teacher.parameters], 6 * self.scored_tokens)
        steps, needed = (
            teacher.steps(self._left - scoring, self._parameters),
            _TRAINING_BYTES * teacher.parameters,
        )
        if not steps or needed > memory_bytes(original.device):
            return []
        self._left -= scoring + teacher.seconds(steps)
        self._training_bytes = needed
        return [teacher.stage(steps, self.scored_tokens)]

    def _lesson_without_tuning(self) -> _Lesson:
        """A second epoch of labels would overwrite what a mild cut knows of such a text. Spare time buys a teacher."""
        original, sizing = self._original, self._sizing
        if not (sizing.cut and original.knows_text) or sizing.rebuilding or original.reads_chats:
            return _FROM_LABELS
        if self._affordable_tokens(original.parameters) < _LEAST_TAUGHT_SHARE * self._text_tokens:
            return _FROM_LABELS._replace(epochs=1)
        objective = {"kind": "distill", "teacher": original.source, "weight": _ORIGINALS_WEIGHT}
        return _Lesson(objective, epochs=2, runs_teacher=True)

    def _retraining(self, removed: float, is_taught: bool) -> Stage:
        """For a cut model that learns from the data. Refitting has left its tensors of very unlike sizes."""
        lr = _TUNING_LR + (_PRECONDITIONED_LR - _TUNING_LR) * removed**_DEPTH_OF_CUT_POWER
        if self._original.knows_text and not is_taught:
            lr *= min(1.0, self._text_tokens / _AMPLE_TOKENS) ** 0.5
        optimizer = {"kind": "adamw", "lr": float(f"{lr:.2g}"), "relative": True}
        divides = not self._original.reads_chats and self._original.context >= _SHORTEST_DIVIDED
        return {
            "optimizer": optimizer,
            "precondition": _WHITENED_DIRECTIONS,
            "short_windows": _SHORT_WINDOWS * divides,
        }

    def _calibration(self, share: float) -> Stage:
        """As many tokens as a share of the time left pays for, and as help."""
        model = self._sizing.bundle.model
        # A model that was trained on the text is to be right on that alone.
        writes = model.task == "causal" and not self._trains_first
        own = _FEWEST_TOKENS * max(1, self._text_tokens // _FEWEST_TOKENS)
        useful = _MOST_TOKENS_PER_INPUT * widest_input(model)
        most = min(useful, self._most_in_memory())

        def parted(tokens: int) -> tuple[int, int]:
            """The user's text comes in whole batches, and written text makes up the rest."""
            batches = max(1, int((1 - _WRITTEN_SHARE * writes) * tokens / _FEWEST_TOKENS))
            given = min(own, batches * _FEWEST_TOKENS)
            return (tokens, tokens - given) if writes else (given, 0)

        options = list(map(parted, range(_FEWEST_TOKENS, max(most, _FEWEST_TOKENS) + 1, _TOKENS_STEP)))
        seconds = functools.partial(self._throughput.calibrating, model)
        affordable = bisect.bisect_right(options, share * self._left, key=lambda option: seconds(*option))
        tokens, written = options[max(0, affordable - 1)]
        self._left -= seconds(tokens, written)
        if affordable == len(options):
            self._limit = "would not help" if most == useful else "would not fit in memory"
        return {"tokens": tokens - written} | ({"written_tokens": written} if written else {})

    def _most_in_memory(self) -> int:
        """The tokens whose hidden states there is room for. On a CPU they go to a file, which is read fast only
        while the system can cache it.
        """
        model, device = self._sizing.bundle.model, self._original.device
        room = memory_bytes(device) / 3
        return int(room / spooled_bytes(1, model.width, widest_input(model)))

    def _pruning_tokens(self, share: float) -> int:
        parameters = self._original.parameters
        affordable = self._throughput.tokens(parameters, share * self._left, PRUNING_PASSES)
        tokens = _FEWEST_TOKENS * max(
            1, min(_MOST_PRUNING_TOKENS, self._text_tokens, affordable) // _FEWEST_TOKENS
        )
        self._left -= self._throughput.seconds(parameters, tokens, PRUNING_PASSES)
        return tokens

    def _affordable_tokens(self, teacher_parameters: int) -> int:
        return self._throughput.tokens(
            round(self._original.training_passes * self._parameters + teacher_parameters), self._left
        )

    def _fits_in_memory(self) -> bool:
        return self._training_bytes < memory_bytes(self._original.device)

    def _recovery_is_worthwhile(self) -> bool:
        tokens = min(
            self._affordable_tokens(self._original.parameters), _MOST_EPOCHS[False] * self._text_tokens
        )
        return tokens >= _WORTHWHILE_RECOVERY * self._parameters and self._fits_in_memory()

    def _warn_of(self, stage: Stage) -> None:
        if stage.get("steps") == 0:
            log.warning(
                "No time is left to train in '%s', so the model will be poorer. Raise --minutes",
                stage["name"],
            )
        elif not self._fits_in_memory():
            needed = format_bytes(self._training_bytes)
            log.warning(
                "Training may need %s, more than this device has. A smaller --size needs less", needed
            )

    def _rows(self, tokens: int) -> int:
        """In a batch of a stage that trains on so many."""
        context, reads_chats = self._original.context, self._original.reads_chats
        rows = math.ceil(
            max(_CHAT_STEP_TOKENS if reads_chats else _STEP_TOKENS, tokens / _MOST_STEPS) / context
        )
        rows = max(rows, _FEWEST_CHATS) if reads_chats else rows
        return max(1, min(rows, self._text_tokens // context // 2))

    def _training(self, lesson: _Lesson, lr: float) -> Stage:
        """For all the time that is left, unless the text is used up sooner."""
        context = self._original.context
        self._left -= self._throughput.seconds(self._parameters, self.scored_tokens, passes=_VALIDATIONS + 2)
        affordable = self._affordable_tokens(self._original.parameters * lesson.runs_teacher)
        epoch = round(self._text_tokens / (1 - self._budget.replay))
        useful = lesson.epochs * epoch
        rows = self._rows(min(affordable, useful))
        length: Stage = {"minutes": round(self._left / 60, 2)}
        if affordable < _FEWEST_STEPS * rows * context or length["minutes"] <= 0:
            length, self._left = {"steps": 0}, min(0.0, self._left)
        elif useful < affordable / 2:  # Steps make the run repeatable, where they are sure to fit the time.
            length = {"steps": max(_FEWEST_STEPS, useful // (rows * context))}
            self._left *= 1 - 2 * useful / affordable
        else:
            length["minutes"] = max(0.01, round(length["minutes"] * min(1.0, useful / affordable), 2))
            self._left -= 60 * length["minutes"]
        # A text that is read several times can be memorized, so there validation looks more often, and may stop it.
        repeats = lesson is _FROM_LABELS and min(affordable, useful) > 2 * epoch
        looks = _WATCHFUL_VALIDATIONS if repeats else _VALIDATIONS
        return {
            "objective": lesson.objective,
            **length,
            "batch_size": rows,
            "optimizer": {"kind": "adamw", "lr": float(f"{lr * self._original.typical_weight:.2g}")},
            "validation": {
                "every": f"{100 // looks}%",
                "patience": _PATIENCE if repeats else None,
                "max_tokens": self.scored_tokens,
                "at_start": True,
            },
        }
