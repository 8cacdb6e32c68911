"""What the rest of parelm needs from a language model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, Self

import torch
from pydantic import BeforeValidator, SerializeAsAny
from torch import Tensor, nn

from parelm.core.errors import UserError
from parelm.core.registry import PartConfig, Registry
from parelm.core.trees import map_tensors
from parelm.data.batch import IGNORED, Batch, TaskName
from parelm.layers.cache import Recall
from parelm.layers.linear import linear

# Logits held at once: 16 MB of float32, whatever the batch and context.
_CHUNK_ELEMENTS = 1 << 22
_FEWEST_CHUNK_ROWS = 512  # Below this, reading the head's weights costs more than using them.
LOGIT_BYTES = 16  # For each logit of a backward pass: its float32 copies, and their gradients.


def chunk_rows(vocab_size: int) -> int:
    return max(_FEWEST_CHUNK_ROWS, _CHUNK_ELEMENTS // vocab_size)


def normalized(logits: Tensor) -> Tensor:
    """Log-probabilities, in at least float32."""
    return logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)


def capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else cap * (logits / cap).tanh()


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)


@dataclass(frozen=True)
class Output:
    hidden: Tensor  # [rows, length, width], as the head reads it.
    state: Any = None  # What the model needs to go on after these positions.
    recall: Recall | None = None  # What a neural cache can look back on.
    # A bottleneck draws several in training, and `hidden` then has all rows once for each.
    samples: int = field(default=1, kw_only=True)


class LinearHead(NamedTuple):
    weight: Tensor  # [vocabulary, width], without any padding rows.
    bias: Tensor | None


class HuggingFaceLayout(NamedTuple):
    """A model as transformers would hold it, which is also what GGUF is converted from."""

    config: dict[str, Any]
    names: dict[str, str]  # Our name for each parameter, to its name there.


class ModelConfig(PartConfig):
    def build(self, vocab_size: int) -> "LanguageModel":
        raise NotImplementedError

    def task(self) -> TaskName:
        """What the model predicts, which decides its batches and its scores."""
        return "causal"

    def for_context(self, context: int) -> Self:
        """With any size filled in that follows from the longest context of a recipe."""
        return self


MODELS = Registry("model", ModelConfig, package="parelm.models", group="parelm.models")
AnyStoredModel = Annotated[SerializeAsAny[ModelConfig], BeforeValidator(MODELS.parse_stored)]


class LanguageModel(nn.Module, ABC):
    """Maps ids to hidden states. The head is apart, so that losses can apply it a chunk at a time.

    A model with a plain output layer implements `forward` and `linear_head`. Any other overrides
    `log_probs`, and whatever else it can do faster.
    """

    max_context: int | None = None
    logit_cap: float | None = None  # With a cap c, the logits are c·tanh(x/c) of what the linear head gives.
    carries_state = False  # Whether state from one window belongs in the next, in training and scoring.
    skips_parameters = False  # Whether a batch can leave some unused.

    def __init__(self, config: ModelConfig, vocab_size: int, width: int) -> None:
        super().__init__()
        self.config = config
        self.task = config.task()
        self.vocab_size = vocab_size
        self.width = width

    @abstractmethod
    def forward(self, ids: Tensor, state: Any = None, *, remember: bool = False) -> Output:
        """`ids` is [rows, length]. With `remember`, the output's state continues the sequence.

        A bidirectional model also takes `present`, which is False at padding.
        """

    def encode_source(self, source: Tensor, present: Tensor | None) -> Any:
        """Of an encoder-decoder: the state from which `forward` begins a target."""
        raise NotImplementedError

    def select_rows(self, state: Any, rows: Tensor) -> Any:
        """The state of those rows, as beam search needs."""
        return map_tensors(lambda tensor: tensor[rows], state)

    def read(self, batch: Batch, state: Any = None) -> Output:
        """One pass over a batch of the model's task."""
        if batch.source is not None:
            return self(batch.inputs, self.encode_source(batch.source, batch.source_present))
        if self.task == "causal":
            return self(batch.inputs, state, remember=self.carries_state)
        return self(batch.inputs, present=batch.present)

    def predictions(self, output: Output, batch: Batch) -> Tensor:
        """[scored positions, choices]: log-probabilities, from what `read` gave."""
        return self.log_probs(output.hidden[batch.targets != IGNORED])

    def input_table(self) -> nn.Embedding:
        """With `read_embedded` and `drop_head`, what it takes to be the body of a task model."""
        raise UserError(
            f"A '{self.config.kind}' model cannot take a head. Use bilstm, encoder, transformer or a hub model."
        )

    def read_embedded(
        self, x: Tensor, present: Tensor | None, state: Any = None, remember: bool = False
    ) -> Output:
        """From rows of the embedding matrix to the last block's states."""
        raise NotImplementedError

    def drop_head(self) -> None:
        """Remove what only pretraining needs."""
        raise NotImplementedError

    def linear_head(self) -> LinearHead | None:
        return None

    def log_probs(self, hidden: Tensor) -> Tensor:
        """[..., width] to float32 [..., vocabulary]."""
        head = self.linear_head()
        assert head is not None, "a model without a linear head must override log_probs"
        return normalized(capped(linear(hidden, head.weight, head.bias), self.logit_cap))

    def selected_log_probs(self, hidden: Tensor, ids: Tensor) -> Tensor:
        """[tokens, width] and [tokens, k] to the log-probabilities of those ids."""
        size = chunk_rows(self.vocab_size)
        chunks = zip(hidden.split(size), ids.split(size), strict=True)
        return torch.cat([self.log_probs(some).gather(1, wanted) for some, wanted in chunks])

    def likeliest(self, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The k highest log-probabilities of each of [tokens, width], in falling order, and their ids."""
        return self.log_probs(hidden).topk(k)

    def cluster_of(self, ids: Tensor) -> Tensor:
        """Each id's cluster in an adaptive softmax. The head is cluster 0."""
        return torch.zeros_like(ids)

    def with_cache(self, output: Output, log_probs: Tensor, targets: Tensor) -> Tensor:
        """The targets' log-probabilities once a neural cache, if there is one, has had its say."""
        return log_probs

    def target_log_probs(self, output: Output, targets: Tensor) -> Tensor:
        """[rows, length]: the log-probability of each target."""
        log_probs = self.selected_log_probs(output.hidden.flatten(0, 1), targets.reshape(-1, 1))
        return self.with_cache(output, log_probs.view_as(targets), targets)

    def next_log_probs(self, output: Output) -> Tensor:
        """[rows, vocabulary]: the distribution of the token after the last position."""
        return self.log_probs(output.hidden[:, -1])

    def metrics(self) -> dict[str, float]:
        """Learned quantities worth logging."""
        return {}

    def position_tables(self) -> list[nn.Parameter]:
        """Small and sensitive, so compression leaves them alone unless asked."""
        return []

    def huggingface_layout(self) -> HuggingFaceLayout:
        raise UserError(
            f"A '{self.config.kind}' model has no counterpart in transformers or llama.cpp, so it cannot be "
            "exported to them."
        )

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def check_pad_id(self, pad_id: int) -> None:
        """Raise UserError if the model takes another of the tokenizer's ids for padding."""

    def check_context(self, context: int, setting: str) -> None:
        if self.max_context is not None and context > self.max_context:
            raise UserError(
                f"{setting} is {context}, but the model has only {self.max_context} positions. "
                f"Set it to {self.max_context} or less."
            )
