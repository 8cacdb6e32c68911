"""Takes a model through a store, a batch at a time. What is measured there is its task's to say."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from parelm.core.group import ALONE, Group
from parelm.data.batch import Batch, TaskName
from parelm.data.chat.packing import CPU_PASS_TOKENS
from parelm.data.collate import Collator, content_of
from parelm.data.stores.examples import ExampleStore, Store
from parelm.data.tokenizers.base import Tokenizer
from parelm.evaluation.perplexity import check_windows
from parelm.evaluation.task_scores import AnyScores, check_lengths
from parelm.models.native.electra import Electra
from parelm.runtimes.base import BATCH_TOKENS, Runtime
from parelm.tasks.registry import task_named

_MOST_REPLIES, _FEWEST_REPLIES, _TOKENS_FOR_REPLY = 300, 8, 256

T = TypeVar("T")


def reported_replies(max_tokens: int | None) -> int:
    """They are decoded one at a time, and each takes as long as scoring some hundreds of tokens."""
    affordable = _MOST_REPLIES if max_tokens is None else max_tokens // _TOKENS_FOR_REPLY
    return max(_FEWEST_REPLIES, min(_MOST_REPLIES, affordable))


@dataclass(frozen=True)
class Scorer:
    """Scores any model of a task on one store. Masks and draws are fixed, so all models meet the same."""

    store: Store
    tokenizer: Tokenizer
    context: int
    max_tokens: int | None = None
    batch_size: int | None = None
    beams: int | None = None  # With these, targets are also decoded and compared with their references.
    group: Group = ALONE
    decoded_replies: int = 0  # Of a dialogue model, for BLEU; or a chat model's answers, for exact match.

    def __call__(self, runtime: Runtime, electra: Electra | None = None) -> AnyScores:
        check_windows(runtime, self.context, None, False)
        check_lengths(self.store, runtime.max_context)
        return task_named(runtime.task).score(self, runtime, electra)

    def units(self, task: TaskName) -> Sequence[int]:
        """The windows or examples that are scored."""
        return Collator(task, self.store, self.tokenizer).scoring_units(self.context, self.max_tokens)

    def opening(self, runtime: Runtime, tokens: int) -> Batch:
        """The first batch, of about so many tokens."""
        collator = Collator(runtime.task, self.store, self.tokenizer)
        return collator.for_scoring(collator.scoring_units(self.context, tokens), self.context)

    def of_each_batch(self, runtime: Runtime, work: Callable[[Batch, Sequence[int]], T]) -> list[T]:
        """`work` is also told which windows or examples the batch holds."""
        collator, units = Collator(runtime.task, self.store, self.tokenizer), self.units(runtime.task)
        longest = self.store.longest if isinstance(self.store, ExampleStore) else self.context
        # Other tasks download every logit, so their batches do not grow with the device.
        is_chats = content_of(self.store) == "chats"
        tokens = runtime.batch_tokens(2 * CPU_PASS_TOKENS) if is_chats else BATCH_TOKENS
        rows = self.batch_size or max(1, tokens // longest)
        parts = (units[start : start + rows] for start in range(0, len(units), rows))
        return self.group.divided(lambda part: work(collator.for_scoring(part, self.context), part), parts)

    def over_batches(self, runtime: Runtime, work: Callable[[Batch], tuple[Tensor, ...]]) -> list[Tensor]:
        results = self.of_each_batch(runtime, lambda batch, _: work(batch))
        return [torch.cat(parts) for parts in zip(*results, strict=True)]

    @cached_property
    def items(self) -> list[Any]:
        """The examples, dialogues or conversations as they were written, in the store's order."""
        assert isinstance(self.store, ExampleStore)
        return self.store.items()
