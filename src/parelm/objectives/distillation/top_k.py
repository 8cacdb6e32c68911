"""Distillation from a teacher's stored top-k predictions, so that the teacher runs once and is then let go."""

from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import model_validator
from torch import Tensor

from parelm.core.clock import Clock
from parelm.core.config import Fraction, Size
from parelm.core.errors import UserError
from parelm.data.batch import IGNORED, Batch, TaskName
from parelm.data.stores.examples import Store
from parelm.data.stores.tokens import TokenStore
from parelm.data.tokenizers.base import Tokenizer
from parelm.models.base import LanguageModel, Output
from parelm.models.weights import weights_fingerprint
from parelm.objectives.base import OBJECTIVES, Objective, ObjectiveSetting, Result, Term
from parelm.objectives.chunked import chunked_loss, scored_rows
from parelm.objectives.distillation.live import AnnealedConfig
from parelm.objectives.distillation.teacher_cache import LiveTeacher, TeacherCache, write_teacher_cache

Support = Literal["gold_and_head", "gold", "all"]

_WORTH_STORING = 0.1  # Epochs.


@OBJECTIVES.register
class TopKConfig(AnnealedConfig):
    # Masks and draws are new each time, so cannot be stored.
    tasks: ClassVar[tuple[TaskName, ...]] = ("causal",)
    kind: str = "distill_top_k"
    """Offline distillation of a causal model, from the teacher's likeliest tokens, which are cached on disk."""
    teacher: str | None = None
    """An earlier stage, a folder or a hub name. A `cache` that has been made needs none."""
    cache: str | None = None
    """A folder that other runs can reuse. By default it is in the run's `data/`."""
    k: Size = 30
    """The tokens kept at each position. Each takes 4 bytes, or 6 in a vocabulary of over 65,536."""
    context: Size | None = None
    """The longest window that the teacher reads. By default, its own."""
    final_weight: Fraction | None = 0.05
    support: Support = "gold_and_head"
    """With an adaptive softmax, the clusters whose words count: the target's, also the head, or all. Fewer are
    faster."""

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.teacher is None and self.cache is None:
            raise ValueError("name a 'teacher', or the 'cache' that one has made")
        return self

    def models(self) -> list[str]:
        return [] if self.teacher is None else [self.teacher]

    def works_in_episodes(self) -> bool:
        return False

    def rehearse(self, tokenizer: Tokenizer, train: Store) -> None:
        if not isinstance(train, TokenStore):
            raise UserError("A teacher's predictions are stored for running text only. Use `distill`.")
        if self.cache is None:
            return
        if _holds_files(folder := Path(self.cache).expanduser()):
            TeacherCache(folder, tokenizer, train, min(self.k, tokenizer.vocab_size))
        elif self.teacher is None:
            raise UserError(f"There is no teacher cache at {folder}. Name a 'teacher' to make it.")

    def build(self, setting: ObjectiveSetting) -> "TopKDistill":
        assert isinstance(setting.train, TokenStore)
        k = min(self.k, setting.tokenizer.vocab_size)
        if self.teacher is None:
            folder = Path(str(self.cache)).expanduser()
            return TopKDistill(self, TeacherCache(folder, setting.tokenizer, setting.train, k), setting.clock)
        teacher = setting.load_model(self.teacher)
        teacher = replace(teacher, context=min(self.context or teacher.context, teacher.context))
        fingerprint = weights_fingerprint(teacher.model)
        name = f"teacher-{fingerprint[:12]}-top-{k}" + (f"-in-{self.context}" if self.context else "")
        folder = Path(self.cache or setting.work_folder / name).expanduser()
        if not _holds_files(folder):
            teacher.model.to(setting.device)
            if self.cache is None and _is_brief_trial(setting.clock):
                return TopKDistill(self, LiveTeacher(teacher, setting.train, k), setting.clock)
            write_teacher_cache(folder, teacher, setting.train, k)
        cache = TeacherCache(folder, setting.tokenizer, setting.train, k)
        if cache.teacher != fingerprint:
            raise UserError(f"The teacher cache {folder} was made by another teacher. Give another folder.")
        return TopKDistill(self, cache, setting.clock)


def _is_brief_trial(clock: Clock) -> bool:
    """Whether `--steps` has cut the stage to so little that nearly all of a cache would go unread."""
    return clock.span_scale < 1 and clock.total < _WORTH_STORING * clock.steps_per_epoch


def _holds_files(folder: Path) -> bool:
    return folder.is_file() or (folder.is_dir() and any(folder.iterdir()))


def soft_targets(
    model: LanguageModel, gold: Tensor, ids: Tensor, probs: Tensor, support: Support
) -> tuple[Tensor, Tensor]:
    """Ids and probabilities [tokens, 1 + k] that sum to 1. The gold word is first, and takes all if none is left."""
    gold = gold[:, None]
    if support != "all":
        clusters = model.cluster_of(ids)
        counted = (clusters == model.cluster_of(gold)) | ((clusters == 0) & (support == "gold_and_head"))
        ids, probs = torch.where(counted, ids, gold), probs * counted
    probs = torch.cat([(probs.sum(1, keepdim=True) == 0).to(probs.dtype), probs], 1)
    return torch.cat([gold, ids], 1), probs / probs.sum(1, keepdim=True)


class TopKDistill(Objective):
    def __init__(self, config: TopKConfig, cache: TeacherCache | LiveTeacher, clock: Clock) -> None:
        self._config = config
        self._cache = cache
        self._clock = clock
        self._weight = config.weight

    def __call__(self, model: LanguageModel, batch: Batch, state: Any) -> Result:
        assert batch.starts is not None
        self._weight = self._config.weight_at(self._clock)
        output = model(batch.inputs, state, remember=model.carries_state)
        stored = (
            part.flatten(0, 1).to(model.device)
            for part in self._cache.rows(batch.starts, batch.targets.shape[1])
        )
        ids, probs = soft_targets(
            model, batch.targets.flatten().clamp_min(0), next(stored), next(stored), self._config.support
        )
        scored = batch.targets.flatten() != IGNORED
        if model.linear_head() is not None:
            hidden = scored_rows(output.hidden, batch.targets)
            mixed, labels, soft = self._through_linear_head(model, hidden, ids[scored], probs[scored])
        else:
            labels, soft = _through_any_head(model, output, ids, probs, scored)
            mixed = (1 - self._weight) * labels + self._weight * soft
        # Less the teacher's own entropy, the soft term is the divergence that live distillation reports.
        entropy = torch.special.entr(probs[scored]).sum()
        logged = {"label_loss": Term(labels, weight=0), "teacher_loss": Term(soft - entropy, weight=0)}
        return Result({"mixed_loss": Term(mixed - self._weight * entropy), **logged}, output)

    def _through_linear_head(
        self, model: LanguageModel, hidden: Tensor, ids: Tensor, probs: Tensor
    ) -> tuple[Tensor, ...]:
        blend = self._weight * probs
        blend[:, 0] += 1 - self._weight

        def chunk_loss(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            log_probs = torch.log_softmax(logits, -1, out=logits)
            chosen = log_probs.gather(1, ids[rows])
            sums = -torch.stack(
                [(blend[rows] * chosen).sum(), chosen[:, 0].sum(), (probs[rows] * chosen).sum()]
            )
            return sums, log_probs.exp_().scatter_add_(1, ids[rows], -blend[rows])

        return chunked_loss(hidden, model, chunk_loss, sums=3)

    def metrics(self) -> dict[str, float]:
        return {"teacher_weight": self._weight}


def _through_any_head(
    model: LanguageModel, output: Output, ids: Tensor, probs: Tensor, scored: Tensor
) -> tuple[Tensor, Tensor]:
    """The labels' loss includes the neural cache, and the soft term does not."""
    log_probs = model.selected_log_probs(output.hidden.flatten(0, 1), ids)
    shape = output.hidden.shape[:2]
    gold = model.with_cache(output, log_probs[:, 0].view(shape), ids[:, 0].view(shape))
    return -gold.flatten()[scored].sum(), -(probs * log_probs)[scored].sum()
