"""A finished model in some runtime. Scoring, generation and timing are written once, against this."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from parelm.data.batch import Batch, TaskName
from parelm.data.tokenizers.base import Codec, Tokenizer
from parelm.models.heads import Logits

BATCH_TOKENS = 4096  # Scored or labeled at once.


class Runtime(ABC):
    name: str
    codec: Codec
    context: int  # The one that it was trained with.
    max_context: int | None
    carries_state = False
    task: TaskName = "causal"
    # If so, each token costs a pass over its files, which says nothing of the model's speed.
    decodes_slowly = False
    decodes_rows = False  # Whether it has `begin_rows`, `feed_rows` and `keep_rows`.

    @property
    def tokenizer(self) -> Tokenizer:
        """The codec of any runtime but llama.cpp, which runs causal models alone."""
        assert isinstance(self.codec, Tokenizer)
        return self.codec

    def ready_to_decode(self) -> AbstractContextManager[None]:
        """Surrounds much decoding, for which it may take more memory."""
        return nullcontext()

    def batch_tokens(self, on_cpu: int = BATCH_TOKENS) -> int:
        """How many to score at once. A GPU takes more."""
        return on_cpu

    def to_time(self) -> "Runtime":
        """The same model where its speed is measured."""
        return self

    @abstractmethod
    def losses(self, inputs: Tensor, targets: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """[rows, length] twice, to the nats of each target and the state after the inputs."""

    def window_logits(self, ids: Sequence[int]) -> Tensor:
        """[length, vocabulary], after each of some tokens that are read from a fresh start.

        Models that carry state keep to this form, a token at a time, so that all runtimes see the same memory.
        """
        self.reset(len(ids))
        return torch.stack([self.feed([token]) for token in ids])

    def last_logits(self, ids: Sequence[int], count: int) -> Tensor:
        """The last rows of `window_logits`."""
        return self.window_logits(ids)[-count:]

    def each_last_logits(self, windows: Sequence[tuple[Sequence[int], int]]) -> Iterator[Tensor]:
        """The `last_logits` of each in turn. A GPU reads several at once."""
        return (self.last_logits(ids, count) for ids, count in windows)

    @abstractmethod
    def reset(self, room: int) -> None:
        """Forget what was fed, and prepare for up to `room` tokens."""

    @abstractmethod
    def feed(self, ids: Sequence[int]) -> Tensor:
        """Append to the sequence, and give the logits of the next token."""

    def begin_rows(self, prefix: Sequence[int], rows: int, room: int) -> None:
        """Start so many sequences of up to `room` tokens, each with `prefix`, which is read once."""
        raise NotImplementedError

    def feed_rows(self, ids: Sequence[Sequence[int]]) -> Tensor:
        """Append equally many tokens to each sequence, and give the logits of each one's next."""
        raise NotImplementedError

    def keep_rows(self, rows: Sequence[int]) -> None:
        """Go on with those sequences alone."""
        raise NotImplementedError

    def predictions(self, batch: Batch) -> Tensor:
        """For tasks but the causal: log-probabilities [scored positions, tokens or classes]."""
        raise NotImplementedError

    def logits(self, batch: Batch) -> Logits:
        """Of a task model: what its head gives."""
        raise NotImplementedError

    def begin_targets(self, source: Tensor, present: Tensor | None) -> None:
        """Of an encoder-decoder: start an empty target for each row."""
        raise NotImplementedError

    def extend_targets(self, tokens: Tensor) -> Tensor:
        """Append one token to each row, and give the log-probabilities of the next."""
        raise NotImplementedError

    def keep_targets(self, rows: Tensor) -> None:
        """Go on with those rows, some perhaps twice."""
        raise NotImplementedError
