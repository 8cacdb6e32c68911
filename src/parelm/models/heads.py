"""The heads of task models. Each maps the states of words, [rows, words, width], to named logits."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import torch
from pydantic import BeforeValidator, Field, SerializeAsAny
from torch import Tensor, nn
from torch.nn import functional

from parelm.core.config import Config, OneOrMany, ProperFraction, Size, expand_bare_kind
from parelm.core.errors import suggest
from parelm.data.batch import IGNORED, Batch, TaskName
from parelm.data.labeled.scheme import UPOS
from parelm.data.task_spec import head_for, task_specs
from parelm.layers.bottleneck import BottleneckConfig
from parelm.layers.linear import Linear
from parelm.models.base import normalized
from parelm.models.pooling import Pooling

IMPOSSIBLE = -1e4  # A logit that float16 can still hold.

Logits = dict[str, Tensor]
# What the last axis of `logits` holds: one choice among labels, a yes or no for each, numbers, or a vector.
# A head whose predictions are more than its `logits` has `other`.
OutputKind = Literal["softmax", "sigmoid", "number", "vector", "other"]


class Head(nn.Module):
    labels: Linear  # The layer whose outputs go by label, with equally many for each.


class HeadConfig(Config):
    """A task names its head's config, and a subclass gives `kind` its default."""

    if TYPE_CHECKING:
        kind: str = ""
    outputs: ClassVar[OutputKind] = "softmax"
    dropout: ProperFraction = 0.1
    """On the head's input."""
    bottleneck: BottleneckConfig | None = None
    """A variational information bottleneck before the head."""

    def build(self, width: int, labels: int) -> Head:
        return Labeller(width, labels)

    @property
    def task(self) -> TaskName:
        return next(name for name, spec in task_specs().items() if spec.head is type(self))

    @classmethod
    def decisions(cls, found: Logits, batch: Batch) -> Tensor:
        """[words, choices] log-probabilities.

        A number is a choice of two, and a vector's coordinates are choices. So a change in either can be measured.
        """
        if cls.outputs in ("sigmoid", "number"):
            return yes_or_no(found["logits"])
        if cls.outputs == "vector":
            vectors = functional.normalize(found["logits"].flatten(0, 1), dim=-1)
            return normalized(vectors * vectors.shape[1] ** 0.5)
        return normalized(found["logits"][batch.targets != IGNORED])


class PooledConfig(HeadConfig):
    pooling: Literal["mean", "first", "last"] = "mean"
    """The hidden state that stands for a text: the mean, the first token's or the last's."""


class ClassifierConfig(PooledConfig):
    kind: Literal["classifier"] = "classifier"
    """One label for a text or a pair."""


class MultiLabelConfig(PooledConfig):
    outputs: ClassVar[OutputKind] = "sigmoid"
    kind: Literal["multi_label"] = "multi_label"
    """Any number of labels for a text."""


class RegressorConfig(PooledConfig):
    outputs: ClassVar[OutputKind] = "number"
    kind: Literal["regressor"] = "regressor"
    """One or more numbers for a text."""


class EmbedderConfig(HeadConfig):
    outputs: ClassVar[OutputKind] = "vector"
    kind: Literal["embedder"] = "embedder"
    """A vector for a text."""
    dropout: ProperFraction = 0.0
    bottleneck: None = None
    pooling: Annotated[list[Pooling], OneOrMany, Field(min_length=1)] = ["mean"]  # noqa: RUF012
    """The vectors of several are joined end to end."""

    def build(self, width: int, labels: int) -> Head:
        return Vectors()


class RerankerConfig(PooledConfig):
    outputs: ClassVar[OutputKind] = "number"
    kind: Literal["reranker"] = "reranker"
    """A score for a query with a passage."""

    def build(self, width: int, labels: int) -> Head:
        return Labeller(width, 1)


class TaggerConfig(HeadConfig):
    kind: Literal["tagger"] = "tagger"
    """A BIO tag for each word, decoded by Viterbi."""
    every_token: bool = False
    """Whether its ONNX graph is the hub's, which tags every token and so needs no `word_starts`."""


class RoleTaggerConfig(HeadConfig):
    kind: Literal["role_tagger"] = "role_tagger"
    """Each word's semantic role for a predicate."""
    pair_width: Size | None = 256
    """The width of a layer that reads each word beside the predicate. `null` leaves it out."""

    def build(self, width: int, labels: int) -> Head:
        return (
            Labeller(width, labels)
            if self.pair_width is None
            else RoleLabeller(width, self.pair_width, labels)
        )


class ParserConfig(HeadConfig):
    outputs: ClassVar[OutputKind] = "other"
    kind: Literal["parser"] = "parser"
    """A biaffine dependency parser (Dozat and Manning, 2017), which decodes a tree with one root."""
    arc_width: Size = 128
    """The width of the arcs' representation."""
    label_width: Size = 32
    """That of the relations'."""
    predicts_tags: bool = False
    """Whether it also predicts parts of speech."""

    def build(self, width: int, labels: int) -> Head:
        return Biaffine(self, width, labels)

    @classmethod
    def decisions(cls, found: Logits, batch: Batch) -> Tensor:
        """A choice is a head and a label together."""
        arcs = normalized(found["arc_logits"][batch.targets != IGNORED])
        return (super().decisions(found, batch) + arcs[..., None]).flatten(1)


class DialogueConfig(HeadConfig):
    outputs: ClassVar[OutputKind] = "other"
    kind: Literal["dialogue"] = "dialogue"
    """A language-modeling head and a multiple-choice head, for replies."""
    bottleneck: None = None

    def build(self, width: int, labels: int) -> Head:
        return Labeller(width, 1)


def head_configs() -> dict[str, type[HeadConfig]]:
    """By kind."""
    heads = (spec.head for spec in task_specs().values() if spec.head is not None)
    return {head.model_fields["kind"].default: head for head in heads}


def _parse_head(value: Any) -> HeadConfig:
    if isinstance(value, HeadConfig):
        return value
    value, known = expand_bare_kind(value), head_configs()
    if not isinstance(value, Mapping) or not isinstance(kind := value.get("kind"), str):
        raise ValueError(f"a head needs a 'kind': {', '.join(sorted(known))}")
    if kind not in known:
        raise ValueError(f"unknown head '{kind}'. {suggest(kind, known)}")
    return known[kind].model_validate(value)


AnyHead = Annotated[SerializeAsAny[HeadConfig], BeforeValidator(_parse_head)]


class Labeller(Head):
    def __init__(self, width: int, labels: int) -> None:
        super().__init__()
        self.labels = Linear(width, labels)

    def forward(self, states: Tensor, batch: Batch) -> Logits:
        return {"logits": self.labels(states)}


class Vectors(Head):
    def forward(self, states: Tensor, batch: Batch) -> Logits:
        return {"logits": states}


class RoleLabeller(Head):
    def __init__(self, width: int, pair_width: int, labels: int) -> None:
        super().__init__()
        self.pairs = Linear(3 * width, pair_width)
        self.labels = Linear(pair_width, labels)

    def forward(self, states: Tensor, batch: Batch) -> Logits:
        assert batch.segments is not None and batch.words is not None
        marked = (batch.segments.gather(1, batch.words) * (batch.targets != IGNORED))[..., None]
        predicate = (states * marked).sum(1, keepdim=True) / marked.sum(1, keepdim=True).clamp_min(1)
        paired = torch.cat([states, predicate.expand_as(states), states * predicate], -1)
        return {"logits": self.labels(functional.gelu(self.pairs(paired)))}


class Biaffine(Head):
    """Dozat and Manning (2017). The biases of `arcs` and `labels` are the terms that read a head alone."""

    def __init__(self, config: ParserConfig, width: int, labels: int) -> None:
        super().__init__()
        self.root = nn.Parameter(0.1 * torch.randn(width))
        self.arc_dependent, self.arc_head = Linear(width, config.arc_width), Linear(width, config.arc_width)
        self.label_dependent, self.label_head = (
            Linear(width, config.label_width),
            Linear(width, config.label_width),
        )
        self.arcs = Linear(config.arc_width, config.arc_width)
        self.labels = Linear(config.label_width, labels * (config.label_width + 1))
        self.tags = Linear(width, len(UPOS)) if config.predicts_tags else None

    def forward(self, states: Tensor, batch: Batch, heads: Tensor | None = None) -> Logits:
        """`arc_logits` is [rows, words, 1 + words]. `logits` has the labels for each of those, or for `heads`."""
        rooted = torch.cat([self.root.expand(len(states), 1, -1).to(states.dtype), states], 1)
        arcs = (
            self.arcs(functional.elu(self.arc_dependent(states))) @ functional.elu(self.arc_head(rooted)).mT
        )
        real = functional.pad(batch.targets != IGNORED, (1, 0), value=True)
        others = ~torch.eye(rooted.shape[1], dtype=torch.bool, device=states.device)[1:]
        found = {"arc_logits": arcs.masked_fill(~(real[:, None] & others), IMPOSSIBLE)}

        as_head = functional.pad(functional.elu(self.label_head(rooted)), (0, 1), value=1.0)
        as_dependent = self.labels(functional.elu(self.label_dependent(states))).unflatten(
            -1, (-1, as_head.shape[2])
        )
        if heads is None:
            found["logits"] = torch.einsum("rwlk,rhk->rwhl", as_dependent, as_head)
        else:
            found["logits"] = (as_dependent * as_head.take_along_dim(heads[..., None], 1)[:, :, None]).sum(-1)
        return found if self.tags is None else found | {"tag_logits": self.tags(states)}


def yes_or_no(logits: Tensor) -> Tensor:
    """[all logits, 2]: the log-probabilities that a sigmoid gives."""
    return normalized(functional.pad(logits.reshape(-1, 1), (1, 0)))


def decisions(found: Logits, batch: Batch, task: TaskName) -> Tensor:
    """For a runtime, which may know no more of its model than the task."""
    return head_for(task).decisions(found, batch)
