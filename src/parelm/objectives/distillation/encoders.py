"""Distills an encoder on its teacher's logits, or on its vectors and their similarities, and on hidden states."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from parelm.data.batch import IGNORED, Batch, real_tokens
from parelm.data.collate import Collator
from parelm.data.labeled.scheme import scheme_of
from parelm.data.task_spec import head_for, reads_rows
from parelm.models.base import LanguageModel, evaluation_mode, normalized
from parelm.models.blocks import blocks_of, outputs_of
from parelm.models.heads import yes_or_no
from parelm.models.task_model import Coded, TaskModel
from parelm.objectives.base import Objective, ObjectiveSetting, Result, Term

_PROBED_TOKENS, _FEWEST_PROBED = 512, 8
_SIMILARITY_WEIGHT = 10.0  # An error in two vectors moves their cosine far less than it moves either.


class Teaching(NamedTuple):
    weight: Callable[[], float]  # The teacher's share at present.
    temperature: float
    hidden_weight: float
    cache_bytes: int = 0
    dropout: bool = True
    embedding_weight: float = 0.0
    token_dropout: float = 0.0


class _Taught(NamedTuple):
    """What the teacher gives for some sequences."""

    outputs: Tensor  # [decisions, outputs]
    embeddings: Tensor  # [decisions, width], if they are taught.
    hidden: Tensor  # [tokens, the student's blocks, width], over `_Scales.hidden`.


class _Scales(NamedTuple):
    """Measured once, on the same examples however a run is split or resumed."""

    counterparts: Tensor  # The teacher's block for each of the student's.
    hidden: Tensor  # [blocks, width]. A few coordinates of an encoder are huge, and would else be all that counts.
    outputs: Tensor  # The variance of a score.


class TaughtEncoder(Objective):
    def __init__(
        self, task: Objective, teacher: TaskModel, setting: ObjectiveSetting, teaching: Teaching
    ) -> None:
        self._task, self._teacher, self._teaching = task, teacher.eval().requires_grad_(False), teaching
        # transformers' pipeline reads a tag from every token, and ours only from a word's first.
        self._tags_every_token = not reads_rows(teacher.task) and scheme_of(setting.tokenizer).from_checkpoint
        collator = Collator(teacher.task, setting.train, setting.tokenizer)
        units = collator.scoring_units(setting.context, _PROBED_TOKENS)
        tokens = _PROBED_TOKENS * max(1, _FEWEST_PROBED // len(units))
        self._probe = collator.for_scoring(collator.scoring_units(setting.context, tokens), setting.context)
        self._scales: _Scales | None = None
        self._cache: dict[bytes, _Taught] = {}
        self._room = teaching.cache_bytes

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        decisions = self._decided(self._teacher.sequences(batch)).sum()
        return self._task.counts(batch) | {
            "decisions": decisions,
            "positions": batch.targets.new_tensor(batch.tokens),
        }

    def __call__(self, model: LanguageModel, batch: Batch, state: Any) -> Result:
        assert isinstance(model, TaskModel)
        weight, sequences = 1.0 if batch.unlabeled else self._teaching.weight(), model.sequences(batch)
        scales = self._scales = self._scales or self._measured(model)
        taught, batch = self._taught(sequences, scales), _with_tokens_dropped(batch, self._teaching)
        with (
            nullcontext() if self._teaching.dropout else evaluation_mode(model),
            outputs_of(self._blocks(model)) as states,
        ):
            result = self._task(model, batch, state) if weight < 1 else Result({}, model.read(batch))
        terms = {
            name: term if name in self._task.untaught else term._replace(weight=term.weight * (1 - weight))
            for name, term in result.terms.items()
        }
        assert isinstance(result.output, Coded)
        samples = result.output.samples
        outputs, embeddings = self._outputs(model, result.output, sequences.repeated(samples))
        distance = self._distance(outputs, taught.outputs.repeat(samples, 1), scales.outputs)
        terms["teacher_loss"] = Term(distance / samples, "decisions", weight)
        if self._teaching.embedding_weight:
            distances = 1 - functional.cosine_similarity(embeddings, taught.embeddings.repeat(samples, 1))
            terms["embedding_loss"] = Term(
                distances.sum() / samples, "decisions", self._teaching.embedding_weight
            )
        if states:
            errors = _of_real_tokens(states, sequences) / scales.hidden - taught.hidden
            terms["hidden_loss"] = Term(
                errors.square().mean((1, 2)).sum(), "positions", self._teaching.hidden_weight
            )
        return Result(terms, result.output)

    def _blocks(self, model: LanguageModel) -> list[torch.nn.Module]:
        return blocks_of(model) if self._teaching.hidden_weight else []

    def _decided(self, sequences: Batch) -> Tensor:
        if self._tags_every_token:
            return real_tokens(sequences.inputs, sequences.present)
        return sequences.targets != IGNORED

    def _outputs(self, model: TaskModel, output: Coded, sequences: Batch) -> tuple[Tensor, Tensor]:
        """For each decision, what the head gives and what it reads."""
        codes, decided = output.hidden, self._decided(sequences)
        if self._tags_every_token:
            assert output.tokens is not None
            codes = model.pooler(output.tokens)
        logits = model.head(codes, sequences)["logits"]
        embeddings = codes.view(*decided.shape, -1)[..., : None if self._teaching.embedding_weight else 0]
        return logits.view(*decided.shape, -1)[decided].float(), embeddings[decided].float()

    def _distance(self, ours: Tensor, theirs: Tensor, variance: Tensor) -> Tensor:
        """Summed over the decisions."""
        outputs, temperature = head_for(self._teacher.task).outputs, self._teaching.temperature
        if outputs == "number":
            return ((ours - theirs).square() / variance).mean(1).sum()
        if outputs == "vector":
            errors = (ours - theirs).square().sum(1) / theirs.square().sum(1).clamp_min(1e-12)
            given, wanted = (functional.normalize(vectors, dim=1) for vectors in (ours, theirs))
            return (
                errors.sum()
                + _SIMILARITY_WEIGHT * (given @ given.T - wanted @ wanted.T).square().mean(1).sum()
            )
        as_log_probs = yes_or_no if outputs == "sigmoid" else normalized
        given, wanted = as_log_probs(ours / temperature), as_log_probs(theirs / temperature)
        return functional.kl_div(given, wanted, reduction="sum", log_target=True) * temperature**2

    @torch.no_grad()
    def _read(self, model: TaskModel, sequences: Batch) -> tuple[Tensor, Tensor, list[Tensor]]:
        with evaluation_mode(model), outputs_of(self._blocks(model)) as states:
            return *self._outputs(model, model.read(sequences), sequences), states

    def _measured(self, model: TaskModel) -> _Scales:
        """Each block is matched with the teacher's that it is nearest to at the start, and the last with the last."""
        sequences = model.sequences(self._probe.to(model.device))
        outputs, _, theirs = self._read(self._teacher, sequences)
        variance = outputs.var(0, correction=0).clamp_min(1e-4 * outputs.square().mean(0) + 1e-12)
        if not theirs:
            return _Scales(outputs.new_zeros(0).long(), outputs.new_zeros(0), variance)
        wanted, given = (
            _of_real_tokens(states, sequences) for states in (theirs, self._read(model, sequences)[2])
        )
        spread = wanted.std(0, correction=0)
        spread = spread.clamp_min(spread.median(1, keepdim=True).values + 1e-6)
        errors = torch.stack(
            [((block[:, None] - wanted) / spread).square().mean((0, 2)) for block in given.unbind(1)]
        )
        counterparts = errors.argmin(1)
        counterparts[-1] = len(theirs) - 1
        return _Scales(counterparts, spread[counterparts], variance)

    def _taught(self, sequences: Batch, scales: _Scales) -> _Taught:
        keys = self._keys(sequences) if self._teaching.cache_bytes else []
        if keys and all(key in self._cache for key in keys):
            parts = zip(*map(self._cache.__getitem__, keys), strict=True)
            device = sequences.inputs.device
            with torch.autocast("cpu", enabled=False):  # In bfloat16, it refuses to join float16 tensors.
                return _Taught(*(torch.cat(part).to(device).float() for part in parts))
        outputs, embeddings, states = self._read(self._teacher, sequences)
        chosen = [states[index] for index in scales.counterparts.tolist()]
        hidden = (
            _of_real_tokens(chosen, sequences) / scales.hidden
            if chosen
            else outputs.new_zeros(sequences.tokens, 0)
        )
        if keys and self._room > 0:
            tokens = real_tokens(sequences.inputs, sequences.present).sum(1).tolist()
            decisions = self._decided(sequences).sum(1).tolist()
            rows = (
                outputs.cpu().split(decisions),
                embeddings.half().cpu().split(decisions),
                hidden.half().cpu().split(tokens),
            )
            self._cache.update(zip(keys, map(_Taught, *rows), strict=True))
            self._room -= 4 * outputs.numel() + 2 * (embeddings.numel() + hidden.numel())
        return _Taught(outputs, embeddings, hidden)

    def _keys(self, sequences: Batch) -> list[bytes]:
        """All of a row that the teacher reads, without its padding."""
        rows = sequences.to(torch.device("cpu"))
        assert rows.words is not None
        real, scored = real_tokens(rows.inputs, rows.present), rows.targets != IGNORED
        return [
            torch.cat([ids[is_real], words[is_scored]]).numpy().tobytes()
            for ids, is_real, words, is_scored in zip(rows.inputs, real, rows.words, scored, strict=True)
        ]

    def metrics(self) -> dict[str, float]:
        return {"teacher_weight": self._teaching.weight()}

    def state_dict(self) -> dict[str, Any]:
        return {"scales": None if self._scales is None else self._scales._asdict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (stored := state["scales"]) is not None:
            self._scales = _Scales(
                **{name: tensor.to(self._teacher.device) for name, tensor in stored.items()}
            )


def _with_tokens_dropped(batch: Batch, teaching: Teaching) -> Batch:
    """They are masked like padding, so that all others keep their places. A row's first token stays."""
    if not teaching.token_dropout:
        return batch
    kept = torch.rand(batch.inputs.shape, device=batch.inputs.device) >= teaching.token_dropout
    kept[:, 0] = True
    return replace(batch, present=real_tokens(batch.inputs, batch.present) & kept)


def _of_real_tokens(states: list[Tensor], sequences: Batch) -> Tensor:
    """[tokens, blocks, width]"""
    return torch.stack(states, 2)[real_tokens(sequences.inputs, sequences.present)].float()
