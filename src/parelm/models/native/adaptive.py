"""What MicroNet, the SRU and Transformer-XL share: an adaptive vocabulary, carried state and a neural cache."""

import itertools
from abc import abstractmethod
from typing import Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from parelm.core.config import Config, Length, Size
from parelm.layers.adaptive import AdaptiveVocabulary
from parelm.layers.cache import NeuralCache
from parelm.models.base import LanguageModel, LinearHead, ModelConfig, Output


class CacheConfig(Config):
    size: Length = 2000
    """The number of recent positions that it holds."""
    theta: PositiveFloat = 0.016
    """The initial θ, which scales the similarity of two hidden states. It is learned."""
    share: float = Field(0.07, gt=0, lt=1)
    """The initial λ, the cache's share of each probability. It is learned."""


class AdaptiveConfig(ModelConfig):
    width: Size = 128
    """The hidden size."""
    cutoffs: list[PositiveInt] = Field(default_factory=list)
    """Where the clusters of a tied adaptive embedding and softmax end. Ids must be in order of frequency, as the
    `word` tokenizer's are. With none, the softmax is plain."""
    cluster_widths: list[Size] | None = None
    """By default, `width` over `ratio` to the power of the cluster's index."""
    ratio: PositiveInt = 4
    """How much narrower each further cluster is."""
    tie_projections: bool = False
    """Whether a cluster's input and output projections are one."""
    cache: CacheConfig | None = None
    """A neural cache (Grave et al., 2017)."""

    @model_validator(mode="after")
    def _check_clusters(self) -> Self:
        if any(low >= high for low, high in itertools.pairwise(self.cutoffs)):
            raise ValueError("cutoffs must rise")
        if self.cluster_widths is not None and len(self.cluster_widths) != len(self.cutoffs) + 1:
            raise ValueError(f"{len(self.cutoffs)} cutoffs need {len(self.cutoffs) + 1} cluster_widths")
        return self

    def vocabulary(self, vocab_size: int) -> AdaptiveVocabulary:
        """Clusters that a small vocabulary does not reach are left out."""
        bounds = [0, *(cutoff for cutoff in self.cutoffs if cutoff < vocab_size), vocab_size]
        widths = self.cluster_widths or [
            max(1, self.width // self.ratio**index) for index in range(len(bounds))
        ]
        return AdaptiveVocabulary(bounds, widths[: len(bounds) - 1], self.width, self.tie_projections)


class AdaptiveModel(LanguageModel):
    carries_state = True

    def __init__(self, config: AdaptiveConfig, vocab_size: int) -> None:
        super().__init__(config, vocab_size, config.width)
        self.vocabulary = config.vocabulary(vocab_size)
        self.skips_parameters = len(self.vocabulary.parts) > 1
        self.cache = None if config.cache is None else NeuralCache(**config.cache.model_dump())

    def add_cache(self, config: CacheConfig) -> NeuralCache:
        self.config = self.config.model_copy(update={"cache": config})
        self.cache = NeuralCache(**config.model_dump()).to(self.device)
        return self.cache

    @abstractmethod
    def encode(self, x: Tensor, past: list[Tensor] | None) -> tuple[Tensor, list[Tensor]]:
        """Embeddings and each layer's state, to hidden states and each layer's next state."""

    def forward(self, ids: Tensor, state: Any = None, *, remember: bool = False) -> Output:
        past, cached = state or (None, None)
        hidden, layers = self.encode(self.vocabulary.embed(ids), past)
        if self.cache is None:
            return Output(hidden, [layers, None] if remember else None)
        recall = self.cache.recall(hidden, ids, cached)
        return Output(hidden, [layers, self.cache.carried(recall)] if remember else None, recall)

    def linear_head(self) -> LinearHead | None:
        first = self.vocabulary.parts[0]
        is_plain = self.cache is None and self.vocabulary.chooser is None and first.widen is None
        return LinearHead(first.table.weight, first.bias) if is_plain else None

    def log_probs(self, hidden: Tensor) -> Tensor:
        return self.vocabulary.log_probs(hidden)

    def selected_log_probs(self, hidden: Tensor, ids: Tensor) -> Tensor:
        return self.vocabulary.selected_log_probs(hidden, ids)

    def likeliest(self, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return self.vocabulary.likeliest(hidden, k)

    def cluster_of(self, ids: Tensor) -> Tensor:
        return self.vocabulary.cluster_of(ids)

    def with_cache(self, output: Output, log_probs: Tensor, targets: Tensor) -> Tensor:
        if self.cache is None or output.recall is None:
            return log_probs
        return self.cache.mix_targets(output.recall, log_probs, targets)

    def next_log_probs(self, output: Output) -> Tensor:
        log_probs = super().next_log_probs(output)
        if self.cache is None or output.recall is None:
            return log_probs
        return self.cache.mix_next(output.recall, log_probs)

    def metrics(self) -> dict[str, float]:
        if self.cache is None:
            return {}
        return {"cache/theta": self.cache.theta.item(), "cache/lambda": self.cache.share.item()}
