"""A specialist with time for several epochs would memorize its text, so it learns from the tuned original instead."""

import lzma
import math
from dataclasses import dataclass
from typing import Any

import torch

from parelm.data.collate import evenly
from parelm.data.sources.splits import Split
from parelm.inference.opening import opening_id
from parelm.models.io.folder import Bundle
from parelm.planner.model_profile import ModelProfile
from parelm.runtimes.pytorch import TorchRuntime

TEACHER = "teacher"  # The stage's name.
_FEWEST_TAUGHT_EPOCHS, MOST_TAUGHT_EPOCHS = 2, 6
_TUNING_SHARE, _READING_SHARE = 0.15, 0.25  # Of the time, at most.
_FEWEST_STEPS, _LR = 4, 1e-3
_MOST_TOKENS = 1_000_000  # Their stored predictions take about 1 GB.
_WEIGHT = 0.85  # Beside the labels.
_TOP_K = 256  # Prose spreads a prediction widely, and a short list would make the student overconfident.
_COMPRESSED_CHARACTERS, _PASSAGES, _PASSAGE_CHARACTERS = 1_000_000, 3, 1000
_MOST_OF_LZMA = 2 / 3


@torch.no_grad()
def knows_text(original: Bundle, train: Split) -> bool:
    """Whether it takes far fewer bits a byte than LZMA, which stands for what the text teaches by itself.

    A teacher would hold its student back on a repetitive text, or on one that is foreign to it.
    """
    text, model = "\n".join(train.texts(_COMPRESSED_CHARACTERS)), original.model.eval()
    opening = opening_id(TorchRuntime(original))
    nats = size = 0.0
    for start in evenly(range(max(1, len(text) // _PASSAGE_CHARACTERS)), _PASSAGES):
        passage = text[start * _PASSAGE_CHARACTERS : (start + 1) * _PASSAGE_CHARACTERS]
        own = original.tokenizer.encode(passage)[: original.context - 1]
        ids = torch.tensor([[opening, *own]], device=model.device)
        if own:
            nats -= float(model.target_log_probs(model(ids[:, :-1]), ids[:, 1:]).sum())
            size += len(original.tokenizer.decode(own).encode())
    compressed_bits = 8 * len(lzma.compress(text.encode()))
    return nats / math.log(2) * len(text.encode()) < _MOST_OF_LZMA * compressed_bits * size


@dataclass(frozen=True)
class Teacher:
    """Its predictions on running text are stored once. Those on chats are made anew in each epoch."""

    original: ModelProfile
    parameters: int  # With the specialist's vocabulary.
    text_tokens: int
    rows: int

    @property
    def _reading_seconds(self) -> float:
        return self.original.throughput.seconds(self.parameters, self.text_tokens)

    def _training_seconds(self, parameters: int, tokens: int) -> float:
        return self.original.throughput.seconds(parameters, tokens, self.original.training_passes)

    def seconds(self, steps: int) -> float:
        """Before the student begins."""
        tuning = self._training_seconds(self.parameters, steps * self.rows * self.original.context)
        return tuning + (0.0 if self.original.reads_chats else self._reading_seconds)

    def steps(self, seconds: float, student_parameters: int) -> int:
        """Of tuning, for up to an epoch. There are none if a teacher would leave its student too little time."""
        step_tokens = self.rows * self.original.context
        affordable = int(_TUNING_SHARE * seconds / self._training_seconds(self.parameters, step_tokens))
        steps = min(affordable, max(_FEWEST_STEPS, self.text_tokens // step_tokens))
        epoch = self._training_seconds(student_parameters, self.text_tokens)
        epoch += self._reading_seconds if self.original.reads_chats else 0.0
        is_affordable = (
            steps >= _FEWEST_STEPS
            and self.text_tokens <= _MOST_TOKENS
            and self._reading_seconds <= _READING_SHARE * seconds
            and self.seconds(steps) + _FEWEST_TAUGHT_EPOCHS * epoch <= seconds
        )
        return steps if is_affordable else 0

    def stage(self, steps: int, scored_tokens: int) -> dict[str, Any]:
        return {
            "name": TEACHER,
            "objective": "causal",
            "steps": steps,
            "batch_size": self.rows,
            "optimizer": {"kind": "adamw", "lr": _LR, "relative": True},
            "validation": {"every": "100%", "max_tokens": scored_tokens, "at_start": True},
        }


def distillation(original: ModelProfile) -> dict[str, Any]:
    """The student's objective."""
    kind: dict[str, Any] = (
        {"kind": "distill"}
        if original.reads_chats
        else {"kind": "distill_top_k", "k": _TOP_K, "context": original.context}
    )
    return kind | {"teacher": TEACHER, "weight": _WEIGHT, "final_weight": None}
