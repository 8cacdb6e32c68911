"""Adaptive embedding and softmax (Grave et al., 2017; Baevski and Auli, 2019): rare words get narrow rows."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from parelm.core.derivatives import checkpointed
from parelm.layers.gates import Gateable
from parelm.layers.linear import Linear, linear

_MOST_HELD_LOGITS = 1 << 24  # More than this are computed in chunks, and again for the backward pass.


class Cluster(Gateable):
    """The words from `start` up to `stop`. One matrix, `table`, serves as their embedding and their output layer."""

    def __init__(self, start: int, stop: int, width: int, model_width: int, tie_projections: bool) -> None:
        super().__init__()
        self.start, self.stop = start, stop
        self.table = nn.Embedding(stop - start, width)
        self.bias = nn.Parameter(torch.zeros(stop - start))
        nn.init.normal_(self.table.weight, std=0.02)
        projected = start > 0 or width != model_width
        self.widen = Linear(width, model_width, bias=False) if projected else None
        self.narrow = Linear(model_width, width, bias=False) if projected and not tie_projections else None
        for projection in (self.widen, self.narrow):
            if projection is not None:
                nn.init.normal_(projection.weight, std=projection.in_features**-0.5)

    def holds(self, ids: Tensor) -> Tensor:
        return (ids >= self.start) & (ids < self.stop)

    def embed(self, ids: Tensor) -> Tensor:
        rows = self.table(ids - self.start)
        return rows if self.widen is None else self.widen(self.gated(rows))

    def project(self, hidden: Tensor) -> Tensor:
        """Hidden states as the embedding matrix's rows meet them."""
        if self.widen is None:
            return hidden
        projected = hidden @ self.widen.weight if self.narrow is None else self.narrow(hidden)
        return self.gated(projected, redraw=False)

    def output_rows(self) -> Tensor:
        return self.table.weight

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(self.project(hidden), self.table.weight, self.bias)

    @property
    def components(self) -> int:
        return self.table.embedding_dim

    def component_norms(self) -> Tensor:
        assert self.widen is not None
        return self.table.weight.detach().norm(dim=0) * self.widen.weight.detach().norm(dim=0)

    def component_costs(self) -> dict[str, int]:
        assert self.widen is not None
        width = self.widen.out_features
        return {"embedding": self.stop - self.start + width, "output": 0 if self.narrow is None else width}

    def fold(self, factors: Tensor) -> None:
        assert self.widen is not None
        live = factors != 0
        self.table = nn.Embedding.from_pretrained(self.table.weight.detach()[:, live], freeze=False)
        self.widen = Linear.holding((self.widen.weight * factors)[:, live])
        if self.narrow is not None:
            self.narrow = Linear.holding((self.narrow.weight * factors[:, None])[live])


class AdaptiveVocabulary(nn.Module):
    """The head is one softmax over the first cluster's words and one logit for each other cluster."""

    def __init__(
        self, bounds: Sequence[int], widths: Sequence[int], width: int, tie_projections: bool
    ) -> None:
        super().__init__()
        self.width = width
        self.parts = [  # The same as `clusters`, with a type.
            Cluster(start, stop, cluster_width, width, tie_projections)
            for (start, stop), cluster_width in zip(itertools.pairwise(bounds), widths, strict=True)
        ]
        self.clusters = nn.ModuleList(self.parts)
        self.chooser = Linear(width, len(widths) - 1) if len(widths) > 1 else None

    def embed(self, ids: Tensor) -> Tensor:
        if self.chooser is None:
            return self.parts[0].embed(ids).to(self.parts[0].bias.dtype) * self.width**0.5
        embedded = self.parts[0].bias.new_zeros(*ids.shape, self.width)
        for cluster in self.parts:
            here = cluster.holds(ids)
            embedded[here] = cluster.embed(ids[here]).to(embedded.dtype)
        return embedded * self.width**0.5

    def cluster_of(self, ids: Tensor) -> Tensor:
        return torch.bucketize(
            ids.contiguous(), ids.new_tensor([part.stop for part in self.parts]), right=True
        )

    def _within(self, index: int, hidden: Tensor) -> Tensor:
        """Log-probabilities inside a cluster. The head's are followed by the tails', last tail first."""
        logits = self.parts[index].logits(hidden)
        if index == 0 and self.chooser is not None:
            logits = torch.cat([logits, self.chooser(hidden)], -1)
        return logits.log_softmax(-1, dtype=self.parts[0].bias.dtype)

    def log_probs(self, hidden: Tensor) -> Tensor:
        """[..., width] to [..., vocabulary]."""
        head = self._within(0, hidden)
        tails = [head[..., -index, None] + self._within(index, hidden) for index in range(1, len(self.parts))]
        return torch.cat([head[..., : self.parts[0].stop], *tails], -1) if tails else head

    def likeliest(self, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """As `log_probs(hidden).topk(k)`, but a tail is ranked only where its best word could be among them."""
        head = self._within(0, hidden)
        if k > self.parts[0].stop:
            return self.log_probs(hidden).topk(k)
        best, ids = head[:, : self.parts[0].stop].topk(k)
        for index, cluster in enumerate(self.parts[1:], start=1):
            inside = self._within(index, hidden)
            rows = (head[:, -index] + inside.amax(1) > best[:, -1]).nonzero()[:, 0]
            found, where = inside[rows].topk(min(k, inside.shape[1]))
            merged, order = torch.cat([best[rows], found + head[rows, -index, None]], 1).topk(k)
            best[rows], ids[rows] = merged, torch.cat([ids[rows], where + cluster.start], 1).gather(1, order)
        return best, ids

    def selected_log_probs(self, hidden: Tensor, ids: Tensor) -> Tensor:
        """[tokens, width] and [tokens, k] to [tokens, k]. A tail is evaluated only for tokens that need it."""
        clusters = self.cluster_of(ids)
        head_size = self.parts[0].stop + len(self.parts) - 1
        result = self._gather(0, hidden, torch.where(clusters == 0, ids, head_size - clusters))
        for index, cluster in enumerate(self.parts[1:], start=1):
            here = clusters == index
            rows = here.any(1).nonzero()[:, 0]
            inside = self._gather(index, hidden[rows], (ids[rows] - cluster.start) * here[rows])
            result = result.index_add(0, rows, inside * here[rows])
        return result

    def _gather(self, index: int, hidden: Tensor, columns: Tensor) -> Tensor:
        def gather(some_hidden: Tensor, their_columns: Tensor) -> Tensor:
            return self._within(index, some_hidden).gather(1, their_columns)

        size = max(1, _MOST_HELD_LOGITS // len(self.parts[index].bias))
        if len(hidden) <= size:
            return gather(hidden, columns)
        chunks = zip(hidden.split(size), columns.split(size), strict=True)
        return torch.cat([checkpointed(gather, *chunk) for chunk in chunks])
