"""Removes a task model's heads, FFN channels and blocks by what each costs its outputs, for each parameter saved.

The cost is the Optimal Brain Surgeon's (Hassibi and Stork, 1993), for whole inputs of each output projection as in
ZipLM (Kurtic et al., 2023): what is lost once the remaining inputs have made up for one. The Fisher information of
the projection's outputs makes the costs of all layers comparable, so each block gets a shape of its own.
"""

import logging
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from parelm.compression.base import METHODS, MethodSetting, Phase
from parelm.compression.calibration.base import CalibratedConfig
from parelm.compression.calibration.reconstruction import ResidualReconstruction
from parelm.compression.calibration.regression import Gram
from parelm.compression.stack import sharing_weights
from parelm.core.errors import RunError, UserError
from parelm.core.progress import ProgressBar
from parelm.data.batch import IGNORED, Batch, real_tokens
from parelm.models.base import evaluation_mode
from parelm.models.blocks import inputs_of, outputs_of
from parelm.models.heads import OutputKind
from parelm.models.surgery.backbone import Backbone, indices_of
from parelm.models.task_model import TaskModel
from parelm.models.weights import weights_of

log = logging.getLogger(__name__)

CHANNELS = 32  # Go together, since that is the block of the integer formats.
_TEMPERATURE = 3.0  # A sure model's own probabilities would leave nearly all tokens without a say.
_REMOVED_AT_ONCE = 0.15  # Of a layer's channels, before the rest are ranked again.
_BLOCK_COST = 0.5  # A block's norms and calls take the time of so many width² parameters.


@METHODS.register
class SurgeonConfig(CalibratedConfig):
    phase: ClassVar[Phase] = Phase.RESTRUCTURE
    kind: str = "surgeon"
    """Prunes a task model's heads, channels and blocks by second-order saliency, as in ZipLM (Kurtic et al., 2023).
    It needs no labels."""
    keep: float = Field(0.5, gt=0, lt=1)
    """The largest share of the blocks' matrix weights that stays."""
    refit: bool = True
    """Whether each block is then fitted to the original's hidden states, by least squares."""

    def rehearse(self, model: nn.Module) -> None:
        backbone = _backbone(model)
        alike = [[_Ranking.in_order(branch) for branch in block] for block in _branches(backbone)]
        _cut(backbone, alike, self._counts(backbone, alike))

    def apply(self, model: nn.Module, setting: MethodSetting) -> None:
        backbone, batches = _backbone(model), self.batches(model, setting)
        with evaluation_mode(model):
            original, branches = Backbone(sharing_weights(model)), _branches(backbone)
            curvatures = _curvatures(backbone, branches, batches)
            rankings = [[curvatures[branch].ranking() for branch in block] for block in branches]
            counts = self._counts(backbone, rankings)
            for index, kept in counts.items():
                for branch, ranking, count in zip(branches[index], rankings[index], kept, strict=True):
                    curvatures.pop(branch).make_up_for_all_but(ranking.kept(count))
            curvatures.clear()
            _cut(backbone, rankings, counts)
            shapes = zip(counts, map(backbone.shape, backbone.blocks), strict=True)
            log.info(
                "Blocks that stay, with their heads and channels: %s",
                ", ".join(f"{index} ({shape.heads}, {shape.ffn_width})" for index, shape in shapes),
            )
            if self.refit:
                outputs = {
                    layer.weight for block in backbone.blocks for layer in backbone.output_projections(block)
                }
                weights = [weight for weight in weights_of(model).values() if weight.parameter in outputs]
                ResidualReconstruction(original, batches).refit(backbone, weights, list(counts))

    def _counts(self, backbone: Backbone, rankings: list[list["_Ranking"]]) -> dict[int, list[int]]:
        """For each block that stays, how many groups each branch keeps: all that cost more than one price."""
        budget, overhead = self.keep * block_parameters(backbone), _BLOCK_COST * backbone.body.width**2

        def at(price: float) -> dict[int, list[int]]:
            counts = [[ranking.count_at(price) for ranking in block] for block in rankings]
            worth = [
                sum(ranking.worth(count, price) for ranking, count in zip(block, own, strict=True))
                - price * overhead
                for block, own in zip(rankings, counts, strict=True)
            ]
            surest = 0 if backbone.family.first_block_stays else max(range(len(worth)), key=worth.__getitem__)
            return {
                index: counts[index] for index in range(len(worth)) if worth[index] >= 0 or index == surest
            }

        def size(counts: dict[int, list[int]]) -> int:
            return sum(
                count * ranking.branch.parameters
                for index, own in counts.items()
                for ranking, count in zip(rankings[index], own, strict=True)
            )

        low, high = -100.0, 100.0  # The price's logarithm.
        if (least := size(at(2**high))) > budget:
            raise UserError(
                f"{self.kind}.keep must be at least {least / block_parameters(backbone):.4f}. Raise it."
            )
        for _ in range(50):
            middle = (low + high) / 2
            low, high = (low, middle) if size(at(2**middle)) <= budget else (middle, high)
        counts = at(2**high)
        # A block that went whole has left room, which the dearest of the removed groups take.
        removed = [
            (-cost / ranking.branch.parameters, index, side)
            for index in counts
            for side, ranking in enumerate(rankings[index])
            for cost in ranking.costs[counts[index][side] :].tolist()
        ]
        room = budget - size(counts)
        for _, index, side in sorted(removed):
            if (needed := rankings[index][side].branch.parameters) <= room:
                counts[index][side], room = counts[index][side] + 1, room - needed
        return counts


def _backbone(model: nn.Module) -> Backbone:
    if not isinstance(model, TaskModel) or model.config.head.outputs == "other":
        raise UserError(
            "surgeon cuts a classifier, a tagger, an embedder or a reranker. For others, use structured."
        )
    return Backbone.for_pruning(model)


class _Branch(NamedTuple):
    """The inputs of an output projection come in units, a head or a channel, and those stay or go in groups."""

    layer: Any
    unit: int  # Inputs.
    group: int  # Units.
    parameters: int  # Of a group.

    @property
    def units(self) -> int:
        return self.layer.weight.shape[1] // self.unit


def _branches(backbone: Backbone) -> list[list[_Branch]]:
    found = []
    for block in backbone.blocks:
        shape, (attention, ffn) = backbone.shape(block), backbone.output_projections(block)
        heads = math.gcd(shape.heads, CHANNELS // math.gcd(CHANNELS, backbone.head_size))
        if not backbone.can_remove_heads or shape.heads != shape.kv_heads:
            heads = shape.heads
        channels = math.gcd(CHANNELS, shape.ffn_width)
        sizes = [
            sum(
                block.get_submodule(name).get_parameter("weight").numel()
                for name in (*branch.inputs, branch.output)
            )
            for branch in backbone.branches(block)
        ]
        found.append(
            [
                _Branch(attention, backbone.head_size, heads, sizes[0] * heads // shape.heads),
                _Branch(ffn, 1, channels, sizes[1] * channels // shape.ffn_width),
            ]
        )
    return found


def block_parameters(backbone: Backbone) -> int:
    return sum(
        branch.parameters * branch.units // branch.group for block in _branches(backbone) for branch in block
    )


def least_parameters(backbone: Backbone) -> int:
    """Of the blocks' matrices, after the deepest cut."""
    return max(sum(branch.parameters for branch in block) for block in _branches(backbone))


class _Ranking(NamedTuple):
    branch: _Branch
    order: Tensor  # The units, from the last to go.
    costs: Tensor  # Of each group in that order, falling.

    @classmethod
    def in_order(cls, branch: _Branch) -> "_Ranking":
        """Where it does not matter which stay."""
        groups = branch.units // branch.group
        return cls(
            branch, torch.arange(branch.units), branch.parameters * torch.linspace(2, 1, groups).double()
        )

    def count_at(self, price: float) -> int:
        return max(1, int((self.costs > price * self.branch.parameters).sum()))

    def worth(self, count: int, price: float) -> float:
        return float(self.costs[:count].sum()) - price * count * self.branch.parameters

    def kept(self, count: int) -> Tensor:
        return self.order[: count * self.branch.group].sort().values


def _cut(backbone: Backbone, rankings: list[list[_Ranking]], counts: dict[int, list[int]]) -> None:
    backbone.keep_blocks(list(counts))
    for block, (index, own) in zip(backbone.blocks, counts.items(), strict=True):
        heads, channels = (ranking.kept(count) for ranking, count in zip(rankings[index], own, strict=True))
        backbone.prune_block(block, heads, heads, channels)
    backbone.declare_shape()


class _Curvature:
    """Of one output projection: sums over tokens, of its inputs x and of the gradients g at its outputs."""

    def __init__(self, branch: _Branch) -> None:
        self._branch, self._tokens = branch, 0
        self._xx, self._gg = Gram(), Gram()
        self._x: Any = 0.0
        self._shares: Any = 0.0
        self._switches: Any = 0.0  # For each unit, the Fisher information of a factor on it.

    def add(self, x: Tensor, g: Tensor, gradient_of_x: Tensor) -> None:
        """A token counts for more if the outputs depend on it more."""
        norms = g.norm(dim=1, keepdim=True)
        shares = 0.5 + 0.5 * norms / norms.mean().clamp_min(1e-30)
        self._xx.add(x * shares.sqrt())
        self._gg.add(g)
        self._x, self._shares = self._x + (x * shares).sum(0), self._shares + shares.sum()
        self._switches += (x * gradient_of_x).unflatten(1, (-1, self._branch.unit)).sum(2).square().sum(0)
        self._tokens += len(x)

    def _moments(self) -> tuple[Tensor, Tensor]:
        """The inputs' mean, which a bias can take over, and their damped covariance."""
        mean = (self._x / self._shares).cpu() * (self._branch.layer.bias is not None)
        covariance = (self._xx.total() / self._shares).cpu().addr_(mean, mean, alpha=-1)
        if not covariance.diagonal().isfinite().all():
            raise RunError("The model's activations are not finite. Check it with `parelm predict`.")
        # With few tokens for each input, any input would seem to be explained by the others.
        variances, damping = covariance.diagonal(), 0.01 + 0.1 * len(mean) / self._tokens
        variances.add_(damping * variances.abs() + 1e-4 * (variances + mean.square()).mean() + 1e-20)
        return mean, covariance

    @torch.no_grad()
    def ranking(self) -> _Ranking:
        """Removes the cheapest units in rounds, each time letting the others make up for them."""
        branch, size = self._branch, self._branch.unit
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(self._moments()[1]))
        values, vectors = torch.linalg.eigh(self._gg.total().cpu().double())
        weight = (vectors * values.clamp_min(0).sqrt()).T.float() @ branch.layer.weight.cpu()
        selectivity, left = self._selectivity(weight), torch.arange(branch.units)
        order, costs = [], []
        while len(left):
            factors = torch.linalg.cholesky(_diagonal_blocks(inverse, size))
            whitened = torch.linalg.solve_triangular(
                factors, weight.T.reshape(len(left), size, -1), upper=False
            )
            count = min(len(left), max(1, int(_REMOVED_AT_ONCE * len(left)), CHANNELS // size))
            going, staying = (
                (whitened.square().sum((1, 2)) * selectivity[left]).argsort().tensor_split([count])
            )
            out, kept = indices_of(going, size), indices_of(staying, size)
            factor = torch.linalg.cholesky(inverse[out][:, out])
            links, lost = (
                torch.linalg.solve_triangular(factor, rows, upper=False)
                for rows in (inverse[out][:, kept], weight.T[out])
            )
            order.append(left[going])
            costs.append(lost.square().sum(1).view(-1, size).sum(1) * selectivity[left[going]])
            inverse = inverse[kept][:, kept].addmm_(links.T, links, alpha=-1)
            weight, left = weight[:, kept].addmm_(lost.T, links, alpha=-1), left[staying]
        by_group = torch.cat(costs).flip(0).double().view(-1, branch.group).sum(1)
        return _Ranking(branch, torch.cat(order).flip(0), by_group.sort(descending=True).values + 1e-20)

    def _selectivity(self, weight: Tensor) -> Tensor:
        """How much more a unit matters than if it fired regardless of the gradient. The root, as that is noisy."""
        size = self._branch.unit
        columns = weight.T.reshape(-1, size, len(weight))
        expected = (
            columns @ columns.mT * _diagonal_blocks((self._xx.total() / self._shares).cpu(), size)
        ).sum((1, 2))
        return (self._switches.cpu() / expected.clamp_min(1e-30)).sqrt()

    @torch.no_grad()
    def make_up_for_all_but(self, units: Tensor) -> None:
        """The layer gets new parameters, because the original shares the old ones."""
        layer, kept = self._branch.layer, indices_of(units, self._branch.unit)
        (mean, covariance), old = self._moments(), layer.weight.cpu()
        new = torch.zeros_like(old)
        new[:, kept] = torch.cholesky_solve(
            covariance[kept] @ old.T, torch.linalg.cholesky(covariance[kept][:, kept])
        ).T
        if layer.bias is not None:
            layer.bias = nn.Parameter(layer.bias + ((old - new) @ mean).to(layer.bias))
        layer.weight = nn.Parameter(new.to(layer.weight))


def _diagonal_blocks(matrix: Tensor, size: int) -> Tensor:
    return matrix.view(-1, size, len(matrix) // size, size).diagonal(dim1=0, dim2=2).permute(2, 0, 1)


def _curvatures(
    backbone: Backbone, branches: list[list[_Branch]], batches: Sequence[Batch]
) -> dict[_Branch, _Curvature]:
    model, generator = backbone.model, torch.Generator().manual_seed(0)
    assert isinstance(model, TaskModel)
    found = {branch: _Curvature(branch) for block in branches for branch in block}
    layers = [branch.layer for branch in found]
    with ProgressBar("surgeon", "batch", 0, len(batches)) as progress:
        for number, batch in enumerate(map(model.sequences, batches), start=1):
            with inputs_of(layers) as inputs, outputs_of(layers) as outputs, torch.enable_grad():
                logits = model.logits(batch)["logits"][batch.targets != IGNORED]
                direction = _fisher_direction(logits.detach(), model.config.head.outputs, generator)
                gradients = torch.autograd.grad(logits, [*outputs, *inputs], direction)
            # As indices, since each use of a mask would wait for a GPU.
            real = real_tokens(batch.inputs, batch.present).nonzero(as_tuple=True)
            for index, curvature in enumerate(found.values()):
                curvature.add(
                    inputs[index].detach()[real], gradients[index][real], gradients[len(layers) + index][real]
                )
            progress.advance_to(number)
    return found


def _fisher_direction(logits: Tensor, outputs: OutputKind, generator: torch.Generator) -> Tensor:
    """Noise whose covariance is the curvature of the distillation loss at the outputs. It needs no labels."""
    signs = (2.0 * torch.randint(2, logits.shape, generator=generator) - 1).to(logits)
    if outputs == "vector":
        return signs / logits.norm(dim=1, keepdim=True).clamp_min(1e-12)
    if outputs == "number":
        return signs
    if outputs == "sigmoid":
        return signs * ((logits / _TEMPERATURE).sigmoid() * (-logits / _TEMPERATURE).sigmoid()).sqrt()
    probabilities = (logits / _TEMPERATURE).softmax(1)
    noise = signs * probabilities.sqrt()
    return noise - probabilities * noise.sum(1, keepdim=True)
