"""Distillation from a live teacher (Hinton et al., 2015), with the teacher's weight annealed."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from parelm.core.clock import Clock
from parelm.core.config import ByteSize, Fraction, ProperFraction
from parelm.core.derivatives import checkpointed, needs_second_order
from parelm.core.errors import UserError
from parelm.core.trees import map_tensors
from parelm.data.batch import IGNORED, Batch, TaskName
from parelm.data.chat.packing import in_rows
from parelm.data.task_spec import head_for, is_labeled, labeled_tasks, spec_of, takes_plain_text
from parelm.models.base import LanguageModel, Output, chunk_rows
from parelm.models.blocks import blocks_of, outputs_of
from parelm.models.task_model import Embedder, TaskModel, body_of
from parelm.objectives.base import OBJECTIVES, Objective, ObjectiveConfig, ObjectiveSetting, Result, Term
from parelm.objectives.chunked import chunked_loss, cross_entropy_with_gradient, scored_rows
from parelm.objectives.cross_entropy import label_loss
from parelm.objectives.distillation.encoders import TaughtEncoder, Teaching
from parelm.objectives.distillation.hidden_states import hidden_state_loss
from parelm.objectives.distillation.task import TaughtTask
from parelm.objectives.electra import ReplacedTokens

Divergence = Literal["forward_kl", "reverse_kl"]

# Stands in for minus infinity, which would give 0·∞ in one direction and an infinite loss in the other.
_LOWEST_LOG_PROB = -80.0


class AnnealedConfig(ObjectiveConfig):
    """Loss = (1 − w)·labels + w·teacher, where w goes linearly from `weight` to `final_weight`."""

    weight: Fraction = 0.5
    """The teacher's share of the loss at the start. The labels have the rest."""
    final_weight: Fraction | None = None
    """Its share at the end, which is reached linearly. With none, `weight` holds."""

    def needs_labels(self) -> bool:
        return self.weight < 1 or self.final_weight not in (None, 1)

    def weight_at(self, clock: Clock) -> float:
        final = self.weight if self.final_weight is None else self.final_weight
        return self.weight + (final - self.weight) * clock.fraction


@OBJECTIVES.register
class DistillConfig(AnnealedConfig):
    kind: str = "distill"
    """Online distillation (Hinton et al., 2015): the teacher runs on every batch."""
    teacher: str
    """An earlier stage, a folder or a hub name, with the same task and token ids."""
    temperature: PositiveFloat = 1.0
    """The teacher's term is T² times the divergence at this temperature T."""
    divergence: Divergence = "forward_kl"
    """`reverse_kl` seeks the teacher's modes."""
    hidden_weight: NonNegativeFloat = 0.0
    """The weight of the squared error between normalized hidden states, each block against the teacher's nearest.
    Widths must match."""

    def models(self) -> list[str]:
        return [self.teacher]

    def check_models(self, model: LanguageModel, others: Mapping[str, LanguageModel]) -> None:
        teacher = others[self.teacher]
        if teacher.task != model.task:
            raise UserError(
                f"{self.teacher} is {spec_of(teacher.task).noun}, and cannot teach {spec_of(model.task).noun}. "
                "Choose a teacher of the student's kind."
            )
        if (
            isinstance(model, TaskModel)
            and isinstance(teacher, TaskModel)
            and model.config.labels != teacher.config.labels
        ):
            raise UserError(f"{self.teacher} has other labels than this run. Train it on this data first.")
        if isinstance(model, Embedder) and model.width != teacher.width:
            raise UserError(
                f"{self.teacher} gives vectors of {teacher.width} numbers, and the student of {model.width}. "
                "Choose a student of the teacher's width."
            )
        model, teacher = body_of(model), body_of(teacher)
        if self.hidden_weight and (
            model.width != teacher.width or not (blocks_of(model) and blocks_of(teacher))
        ):
            raise UserError(
                f"Hidden states can be compared only between models of blocks of one width, and these are "
                f"{model.width} and {teacher.width} wide. Set hidden_weight to 0."
            )

    def teaching(self, clock: Clock) -> Teaching:
        return Teaching(partial(self.weight_at, clock), self.temperature, self.hidden_weight)

    def matches_outputs(self, task: TaskName) -> bool:
        """The outputs of these tasks are no one distribution, and so have no divergence."""
        return head_for(task).outputs in ("sigmoid", "number", "vector")

    def build(self, setting: ObjectiveSetting) -> Objective:
        teacher = setting.load_model(self.teacher).model.to(setting.device)
        if is_labeled(setting.task):
            task = OBJECTIVES.parse(spec_of(setting.task).objective).build(setting)
            if self.matches_outputs(setting.task):
                assert isinstance(teacher, TaskModel)
                return TaughtEncoder(task, teacher, setting, self.teaching(setting.clock))
            divergence, weight = (
                partial(_plain_divergence, config=self),
                partial(self.weight_at, setting.clock),
            )
            return TaughtTask(task, teacher, divergence, weight, self.hidden_weight)
        taught = Distill(self, teacher, setting.clock)
        return ReplacedTokens(taught) if setting.task == "replaced" else taught


@OBJECTIVES.register
class DistillEncoderConfig(DistillConfig):
    kind: str = "distill_encoder"
    """For a task model that was pruned or quantized from its teacher. It has no dropout, and also learns
    `data.unlabeled`."""
    weight: Fraction = 1.0
    temperature: PositiveFloat = 2.0
    divergence: Literal["forward_kl"] = "forward_kl"
    hidden_weight: NonNegativeFloat = 1.0
    cache: ByteSize | None = None
    """Memory for the teacher's outputs, for later epochs, such as `2GB`. Resuming is then exact only up to
    rounding."""
    embedding_weight: NonNegativeFloat = 0.0
    """The weight of the cosine distance between the states that the two heads read."""
    token_dropout: ProperFraction = 0.0
    """The share of tokens that are hidden from the student alone."""

    @property
    def tasks(self) -> tuple[TaskName, ...]:  # type: ignore[override]
        return tuple(
            task for task in labeled_tasks() if takes_plain_text(task) and head_for(task).outputs != "other"
        )

    def teaching(self, clock: Clock) -> Teaching:
        own = self.model_dump(include={"embedding_weight", "token_dropout"})
        return super().teaching(clock)._replace(cache_bytes=self.cache or 0, dropout=False, **own)

    def check_models(self, model: LanguageModel, others: Mapping[str, LanguageModel]) -> None:
        super().check_models(model, others)
        if self.embedding_weight and model.width != (width := others[self.teacher].width):
            raise UserError(
                f"The student's embeddings are {model.width} wide, and the teacher's {width}. "
                "Set embedding_weight to 0."
            )

    def uses_unlabeled(self) -> bool:
        return True

    def matches_outputs(self, task: TaskName) -> bool:
        return True

    def works_in_episodes(self) -> bool:
        return False


def divergence_with_gradient(
    logits: Tensor, teacher_log_probs: Tensor, temperature: float, divergence: Divergence
) -> tuple[Tensor, Tensor]:
    """T²·KL at temperature T, summed over tokens, and its gradient on `logits`."""
    if temperature != 1:
        logits, teacher_log_probs = logits / temperature, (teacher_log_probs / temperature).log_softmax(-1)
    student, teacher = logits.log_softmax(-1), teacher_log_probs.clamp_min(_LOWEST_LOG_PROB)
    if divergence == "forward_kl":
        teacher_probs = teacher.exp()
        loss = teacher.sub_(student).mul_(teacher_probs).sum()
        gradient = student.exp_().sub_(teacher_probs)
    else:
        student_probs, gap = student.exp(), student.sub_(teacher)
        per_token = (student_probs * gap).sum(-1, keepdim=True)
        loss, gradient = per_token.sum(), student_probs.mul_(gap.sub_(per_token))
    return loss * temperature**2, gradient if temperature == 1 else gradient.mul_(temperature)


def _plain_divergence(log_probs: Tensor, teacher_log_probs: Tensor, config: DistillConfig) -> Tensor:
    ours, theirs = (
        (values / config.temperature).log_softmax(-1) for values in (log_probs, teacher_log_probs)
    )
    pair = theirs.clamp_min(_LOWEST_LOG_PROB), ours
    wanted, given = pair if config.divergence == "forward_kl" else reversed(pair)
    return (wanted.exp() * (wanted - given)).sum() * config.temperature**2


class Distill(Objective):
    def __init__(self, config: DistillConfig, teacher: LanguageModel, clock: Clock) -> None:
        self._config = config
        self._teacher = teacher.eval().requires_grad_(False)
        self._clock = clock
        self._weight = config.weight
        self._teacher_state: Any = None

    def __call__(self, model: LanguageModel, batch: Batch, state: Any) -> Result:
        self._weight = self._config.weight_at(self._clock)
        with torch.no_grad(), outputs_of(self._compared_blocks(self._teacher)) as theirs:
            carried = self._teacher_state if batch.continues else None
            taught = self._teacher.read(batch, carried)
        self._teacher_state = taught.state
        with outputs_of(self._compared_blocks(model)) as ours:
            output = model.read(batch, state)
        teacher_hidden = scored_rows(taught.hidden, batch.targets)
        if model.linear_head() is not None and not needs_second_order():
            mixed, labels, teacher = self._through_linear_head(model, output, teacher_hidden, batch.targets)
        else:
            labels = label_loss(model, output, batch.targets)
            teacher = self._through_any_head(model, scored_rows(output.hidden, batch.targets), teacher_hidden)
            mixed = (1 - self._weight) * labels + self._weight * teacher
        logged = {"label_loss": Term(labels, weight=0), "teacher_loss": Term(teacher, weight=0)}
        terms = {"mixed_loss": Term(mixed), **logged}
        if self._config.hidden_weight:
            states = (
                [scored_rows(in_rows(hidden, batch), batch.targets) for hidden in (*blocks, last.hidden)]
                for blocks, last in ((ours, output), (theirs, taught))
            )
            terms["hidden_loss"] = Term(hidden_state_loss(*states), weight=self._config.hidden_weight)
        return Result(terms, output)

    def _compared_blocks(self, model: LanguageModel) -> list[nn.Module]:
        return blocks_of(model) if self._config.hidden_weight else []

    def _divergence(self, logits: Tensor, teacher_hidden: Tensor) -> tuple[Tensor, Tensor]:
        config = self._config
        target = self._teacher.log_probs(teacher_hidden)
        return divergence_with_gradient(logits, target, config.temperature, config.divergence)

    def _through_linear_head(
        self, model: LanguageModel, output: Output, teacher_hidden: Tensor, targets: Tensor
    ) -> tuple[Tensor, ...]:
        wanted = targets[targets != IGNORED]

        def chunk_loss(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            teacher, teacher_gradient = self._divergence(logits, teacher_hidden[rows])
            labels, gradient = cross_entropy_with_gradient(logits, wanted[rows])
            sums = torch.stack([labels.lerp(teacher, self._weight), labels, teacher])
            return sums, gradient.lerp_(teacher_gradient, self._weight)

        return chunked_loss(scored_rows(output.hidden, targets), model, chunk_loss, sums=3)

    def _through_any_head(self, model: LanguageModel, hidden: Tensor, teacher_hidden: Tensor) -> Tensor:
        if needs_second_order():
            return _plain_divergence(
                model.log_probs(hidden), self._teacher.log_probs(teacher_hidden), self._config
            )

        def chunk_loss(student_chunk: Tensor, teacher_chunk: Tensor) -> Tensor:
            log_probs = model.log_probs(student_chunk)
            with torch.no_grad():
                loss, gradient = self._divergence(log_probs, teacher_chunk)
            # Has the value of `loss` and the gradient `gradient`.
            return loss + ((log_probs - log_probs.detach()) * gradient).sum()

        size = chunk_rows(model.vocab_size)
        chunks = zip(hidden.split(size), teacher_hidden.split(size), strict=True)
        return torch.stack([checkpointed(chunk_loss, *pair) for pair in chunks]).sum()

    def metrics(self) -> dict[str, float]:
        return {"teacher_weight": self._weight}

    def state_dict(self) -> dict[str, Any]:
        return {"teacher_state": self._teacher_state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._teacher_state = map_tensors(lambda each: each.to(self._teacher.device), state["teacher_state"])
