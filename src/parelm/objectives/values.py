"""The losses of task models whose targets are numbers: sets of labels, values, and the relevance of passages."""

import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn import functional

from parelm.data.batch import Batch
from parelm.data.labeled.scheme import RELEVANT, scheme_of
from parelm.models.pooling import COSINE_SCALE, similarities
from parelm.models.task_model import TaskModel
from parelm.objectives.base import OBJECTIVES, Objective, ObjectiveSetting, PlainObjectiveConfig, Term
from parelm.objectives.labeled import OnCodes


@OBJECTIVES.register
class MultiLabelLossConfig(PlainObjectiveConfig):
    kind: str = "multi_label"
    """Binary cross-entropy of each label."""

    def build(self, setting: ObjectiveSetting) -> Objective:
        return Pointwise(binary=True)


@OBJECTIVES.register
class RerankConfig(MultiLabelLossConfig):
    kind: str = "rerank"
    """Binary cross-entropy of each pair's relevance."""


@OBJECTIVES.register
class RegressConfig(PlainObjectiveConfig):
    kind: str = "regress"
    """The squared error."""

    def build(self, setting: ObjectiveSetting) -> Objective:
        return Pointwise(binary=False)


@OBJECTIVES.register
class EmbedConfig(PlainObjectiveConfig):
    kind: str = "embed"
    """Each query picks its passage from those of its batch (Henderson et al., 2017)."""
    scale: PositiveFloat | None = None
    """The factor on the similarities. By default 20 for cosines, and otherwise 1."""

    def build(self, setting: ObjectiveSetting) -> Objective:
        similarity = scheme_of(setting.tokenizer).similarity
        return InBatchNegatives(similarity, self.scale or (COSINE_SCALE if similarity == "cosine" else 1.0))


class Pointwise(OnCodes):
    def __init__(self, binary: bool) -> None:
        self._loss = functional.binary_cross_entropy_with_logits if binary else functional.mse_loss

    def _terms(self, model: TaskModel, codes: Tensor, batch: Batch) -> dict[str, Term]:
        assert batch.values is not None
        logits = model.head(codes, batch)["logits"][:, 0]
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return {
            "label_loss": Term(self._loss(logits, batch.values.to(logits), reduction="none").mean(1).sum())
        }


class InBatchNegatives(OnCodes):
    """A pair that is not relevant only lends its passage to the others."""

    def __init__(self, similarity: str, scale: float) -> None:
        self._similarity, self._scale = similarity, scale

    def _terms(self, model: TaskModel, codes: Tensor, batch: Batch) -> dict[str, Term]:
        assert batch.values is not None and batch.source is not None
        queries, passages = codes.to(torch.promote_types(codes.dtype, torch.float32)).unbind(1)
        logits, relevant = (
            self._scale * similarities(queries, passages, self._similarity),
            batch.values[:, 0] >= RELEVANT,
        )
        same_query, same_passage = ((ids[:, None] == ids).all(2) for ids in (batch.inputs, batch.source))
        own = torch.eye(len(logits), dtype=torch.bool, device=logits.device)
        # A copy of a query's passage, or another passage that answers it, is no negative.
        logits = logits.masked_fill((same_passage | (same_query & relevant)) & ~own, -torch.inf)
        hits = (logits.argmax(1) == own.long().argmax(1)) & relevant
        return {
            "label_loss": Term(-logits.log_softmax(1).diagonal()[relevant].sum()),
            "accuracy": Term(hits.sum().to(logits.dtype), weight=0),
        }
