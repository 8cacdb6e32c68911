"""A model for a task: an encoder or a causal model as its body, and a head."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn
from torch.nn import functional

from parelm.core.errors import UserError, warn_once
from parelm.data.batch import IGNORED, Batch, TaskName, real_tokens
from parelm.data.labeled.scheme import scheme_of
from parelm.data.task_spec import spec_of
from parelm.data.tokenizers.base import Tokenizer
from parelm.layers.bottleneck import Bottleneck
from parelm.layers.linear import Linear
from parelm.models.base import (
    MODELS,
    AnyStoredModel,
    HuggingFaceLayout,
    LanguageModel,
    LinearHead,
    ModelConfig,
    Output,
)
from parelm.models.heads import AnyHead, EmbedderConfig, Head, Logits, PooledConfig, yes_or_no
from parelm.models.hf import HuggingFaceModel
from parelm.models.pooling import PoolerLayer, build_pooler, pool
from parelm.models.record import record_of

_LABEL_WEIGHT = "head.labels.weight"


@MODELS.register
class TaskModelConfig(ModelConfig):
    kind: str = "task_model"
    """A body with a task's head, as it is stored. A recipe makes one by giving a stage a `head`."""
    body: AnyStoredModel
    """The model under the head."""
    head: AnyHead
    """The head."""
    labels: list[str] = Field(default_factory=list)
    """The labels' names."""
    segments: NonNegativeInt = 0
    """The number of segment embeddings that are added to the tokens'."""
    pooler: list[PoolerLayer] = Field(default_factory=list)
    """A fine-tuned checkpoint's layers before its head."""
    token_types: bool = False
    """Whether such a checkpoint tells a pair's texts apart by their type."""

    def task(self) -> TaskName:
        return self.head.task

    def build(self, vocab_size: int) -> "TaskModel":
        return self.on(self.body.build(vocab_size))

    def on(self, body: LanguageModel) -> "TaskModel":
        return (spec_of(self.task()).model_class or TaskModel)(self, body)


@dataclass(frozen=True)
class Coded(Output):
    divergences: dict[str, Tensor] = field(default_factory=dict)  # A bottleneck's.
    tokens: Tensor | None = None  # The body's states, [rows, length, width].


def _pools_a_decoder(head: AnyHead, body: LanguageModel) -> bool:
    """Only a causal model's last token has read the whole text. An embedder may pool in any way that it was taught."""
    reads_all = isinstance(head, EmbedderConfig) or (
        isinstance(head, PooledConfig) and head.pooling == "last"
    )
    return reads_all and isinstance(body, HuggingFaceModel) and body.task == "causal"


class TaskModel(LanguageModel):
    """Its hidden states are those of words, or of whole texts for a classifier."""

    _body_tasks: ClassVar[tuple[TaskName, ...]] = ("masked", "replaced")
    _usual_body = "an encoder, such as bilstm or a BERT"
    _mark_scale = 1.0  # Relative to an embedding.

    def __init__(self, config: TaskModelConfig, body: LanguageModel) -> None:
        super().__init__(config, body.vocab_size, body.width)
        if _pools_a_decoder(config.head, body):
            assert isinstance(body, HuggingFaceModel)
            # Calibration runs a block again, which would extend a cache.
            body.change_config({"use_cache": False})
        elif body.task not in self._body_tasks or body.carries_state:
            raise UserError(
                f"The model is {spec_of(body.task).noun} ({body.config.kind}), and the head '{config.head.kind}' "
                f"needs {self._usual_body}. Give that as the model."
            )
        narrowing, table = config.head.bottleneck, body.input_table()
        if not spec_of(self.task).decodes:
            body.drop_head()
        self.marks = nn.Embedding(config.segments, table.embedding_dim) if config.segments else None
        if self.marks is not None:
            nn.init.normal_(self.marks.weight, std=float(table.weight.detach().std()) * self._mark_scale)
            self.marks.weight.data[0] = 0
        self.body = body
        poolings = len(config.head.pooling) if isinstance(config.head, EmbedderConfig) else 1
        self.pooler, pooled = build_pooler(config.pooler, poolings * body.width)
        self.width = pooled if narrowing is None else narrowing.width
        self.bottleneck = None if narrowing is None else Bottleneck(narrowing, pooled, table.embedding_dim)
        self.head: Head = config.head.build(self.width, len(config.labels))
        self.max_context, self.skips_parameters = body.max_context, body.skips_parameters
        self.logit_cap = body.logit_cap

    @property  # type: ignore[override]
    def config(self) -> TaskModelConfig:
        """A cut changes the body's."""
        return (
            self._config.model_copy(update={"body": self.body.config})
            if hasattr(self, "body")
            else self._config
        )

    @config.setter
    def config(self, config: Any) -> None:
        self._config: TaskModelConfig = config

    def forward(
        self,
        ids: Tensor,
        state: Any = None,
        *,
        remember: bool = False,
        present: Tensor | None = None,
        segments: Tensor | None = None,
    ) -> Output:
        """The body's states, one for each token."""
        if isinstance(self.body, HuggingFaceModel) and self.body.is_headless and self.marks is None:
            return Output(self.body.read_tokens(ids, present, segments if self._config.token_types else None))
        x = self.body.input_table()(ids)
        if self.marks is not None and segments is not None:
            x = x + self.marks(segments)
        return self.body.read_embedded(x, present, state, remember)

    def read(self, batch: Batch, state: Any = None) -> Coded:
        tokens = self(batch.inputs, present=batch.present, segments=batch.segments).hidden
        states = self.pooler(self._of_words(tokens, batch))
        states = functional.dropout(states, self._config.head.dropout, self.training)
        if self.bottleneck is None:
            return Coded(states, tokens=tokens)
        reads_types = self.bottleneck.type_coder is not None
        embedded = self._of_words(self.body.input_table()(batch.inputs), batch) if reads_types else None
        codes, divergences = self.bottleneck(states, embedded, batch.targets != IGNORED, batch.task_name)
        return Coded(codes, samples=len(codes) // len(states), divergences=divergences)

    def _of_words(self, states: Tensor, batch: Batch) -> Tensor:
        head = self._config.head
        if not isinstance(head, PooledConfig):
            assert batch.words is not None
            return states.take_along_dim(batch.words[..., None], 1)
        if head.pooling == "first":
            return states[:, :1]
        real = real_tokens(batch.inputs, batch.present)
        if head.pooling == "last":
            return pool(states, real, "last")
        return (states * real[..., None]).sum(1, keepdim=True) / real.sum(1)[:, None, None]

    def sequences(self, batch: Batch) -> Batch:
        """With a row for each sequence that the body reads."""
        return batch

    def logits(self, batch: Batch) -> Logits:
        return self.head(self.read(batch).hidden, batch)

    def predictions(self, output: Output, batch: Batch) -> Tensor:
        found = self.head(output.hidden, batch)
        if self._config.head.outputs == "number":
            # Only its gradient is of use, and a sigmoid would flatten that.
            return yes_or_no(found["logits"] - found["logits"].detach())
        return self._config.head.decisions(found, batch)

    def input_table(self) -> nn.Embedding:
        return self.body.input_table()

    def position_tables(self) -> list[nn.Parameter]:
        own = [] if self.marks is None else list(self.marks.parameters())
        own += [] if self.bottleneck is None else [self.bottleneck.priors]
        own += self.head.labels.parameters() if hasattr(self.head, "labels") else ()
        return [*self.body.position_tables(), *own]

    def check_pad_id(self, pad_id: int) -> None:
        self.body.check_pad_id(pad_id)

    def huggingface_layout(self) -> HuggingFaceLayout:
        raise UserError(
            f"transformers and llama.cpp have no counterpart of {spec_of(self.task).noun} of ours."
        )

    def relabel(self, labels: list[str]) -> None:
        """A label that it knows keeps its weights."""
        if labels == (known := self._config.labels):
            return
        old, record = self.head.labels, record_of(self)
        if _LABEL_WEIGHT in record.masks | record.quantized or not isinstance(old, Linear):
            raise UserError(
                "The data has new labels, and the model's layer for them is compressed. Use its original."
            )
        new = Linear(old.in_features, old.out_features // len(known) * len(labels), device=old.weight.device)
        for ours, theirs in zip(new.parameters(), old.parameters(), strict=True):
            rows, before = ours.data.view(len(labels), -1), theirs.data.view(len(known), -1)
            for index, label in enumerate(labels):
                rows[index] = before[known.index(label)] if label in known else rows[index]
        self.head.labels, self.config = new, self._config.model_copy(update={"labels": labels})


class Embedder(TaskModel):
    """Its hidden states are a text's vector, or a query's and then its passage's."""

    def sequences(self, batch: Batch) -> Batch:
        if batch.source is None:
            return batch
        assert batch.words is not None
        length = max(batch.inputs.shape[1], batch.source.shape[1])

        def in_turn(queries: Tensor, passages: Tensor) -> Tensor:
            both = [functional.pad(side, (0, length - side.shape[1])) for side in (queries, passages)]
            return torch.stack(both, 1).flatten(0, 1)

        present = real_tokens(batch.inputs, batch.present), real_tokens(batch.source, batch.source_present)
        return Batch(
            in_turn(batch.inputs, batch.source),
            batch.targets.repeat_interleave(2, 0),
            present=in_turn(*present),
            words=batch.words.reshape(-1, 1),
        )

    def read(self, batch: Batch, state: Any = None) -> Coded:
        texts = self.sequences(batch)
        tokens = self(texts.inputs, present=texts.present).hidden
        vectors = self.vectors(tokens, real_tokens(texts.inputs, texts.present), texts.words)
        return Coded(vectors.view(len(batch.inputs), -1, self.width), tokens=tokens)

    def vectors(self, tokens: Tensor, mask: Tensor, skipped: Tensor | None) -> Tensor:
        """[rows, 1, width]. `skipped` [rows, 1] counts the tokens of a prompt that pooling leaves out."""
        head = self._config.head
        assert isinstance(head, EmbedderConfig)
        mask = mask.long() if skipped is None else mask * (mask.cumsum(1) > skipped)
        pooled = torch.cat([pool(tokens, mask, pooling) for pooling in head.pooling], 2)
        return self.pooler(functional.dropout(pooled, head.dropout, self.training))


class DialogueModel(TaskModel):
    """Its hidden states are those of tokens. The body's head writes a reply, and its own chooses among some."""

    _body_tasks = ("causal",)
    _usual_body = "a causal Transformer, such as gpt2"
    _mark_scale = 0.2  # Faint, as every token has one.

    def read(self, batch: Batch, state: Any = None) -> Coded:
        return Coded(self(batch.inputs, segments=batch.segments).hidden)

    def choice_logits(self, batch: Batch, hidden: Tensor) -> Tensor:
        """[rows, candidates], with the true reply first. `hidden` is what `read` gave for that."""
        assert batch.words is not None and batch.distractors is not None and batch.distractor_ends is not None
        ids, segments = batch.distractors.flatten(0, 1).unbind(1)
        wrong = self(ids, segments=segments).hidden.take_along_dim(batch.distractor_ends.view(-1, 1, 1), 1)
        ends = torch.cat(
            [hidden.take_along_dim(batch.words[..., None], 1), wrong.view(len(hidden), -1, self.width)], 1
        )
        return self.head.labels(functional.dropout(ends, self._config.head.dropout, self.training))[..., 0]

    def predictions(self, output: Output, batch: Batch) -> Tensor:
        return LanguageModel.predictions(self, output, batch)

    def linear_head(self) -> LinearHead | None:
        return self.body.linear_head()


def chooses_rightly(choice_logits: Tensor) -> Tensor:
    """For each row. A tie with a distractor counts as wrong."""
    return (choice_logits[:, :1] > choice_logits[:, 1:]).all(1)


def body_of(model: LanguageModel) -> LanguageModel:
    return model.body if isinstance(model, TaskModel) else model


def has_token_types(body: LanguageModel) -> bool:
    return isinstance(body, HuggingFaceModel) and body.config.config.get("type_vocab_size", 0) > 1


def _keeps_head(model: TaskModel, head: AnyHead | None, tokenizer: Tokenizer) -> bool:
    """A recipe's bare kind stands for whichever head of that kind a checkpoint has."""
    own = model.config.head
    return head in (None, own) or (head == type(own)() and scheme_of(tokenizer).from_checkpoint)


def with_head(model: LanguageModel, head: AnyHead | None, tokenizer: Tokenizer) -> LanguageModel:
    """The model as a stage trains it. A task model keeps its head, unless `head` describes another."""
    if isinstance(model, TaskModel) and _keeps_head(model, head, tokenizer):
        model.relabel(scheme_of(tokenizer).labels)
        return model
    if head is None:
        return model
    scheme, body = scheme_of(tokenizer), body_of(model)
    if isinstance(model, TaskModel):
        warn_once(
            f"The stage's head is not the model's own {model.config.head.kind}, so a new one replaces that"
        )
    config = TaskModelConfig(
        body=body.config,
        head=head,
        labels=scheme.labels,
        segments=scheme.segments,
        token_types=scheme.token_types and has_token_types(body),
    )
    headed, old = config.on(body), record_of(model)
    names, prefix = dict(headed.named_parameters()), "body." * (body is model)
    for part, entries in vars(old).items():
        kept = {
            prefix + name: entry for name, entry in entries.items() if (prefix + name).startswith("body.")
        }
        setattr(record_of(headed), part, {name: entry for name, entry in kept.items() if name in names})
    vars(record_of(body)).update(masks={}, quantized={})
    return headed
