"""Residual reconstruction: keeps a Transformer's stream near its original's while its blocks are changed in turn.

Each branch's output projection is refitted to add what the stream then lacks. That makes up for all that was
quantized or removed before it, as far as a linear layer can. Where a norm follows the projection, it cannot choose
how much it adds, so it is refitted to the original's output instead.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from parelm.compression.calibration.block_checkpoints import Streams
from parelm.compression.calibration.blockwise import Call, calls_of, input_of, run_block, run_block_over
from parelm.compression.calibration.hessians import Hessians, Statistics, require_finite
from parelm.compression.calibration.regression import regress, ridge_regress
from parelm.data.batch import Batch
from parelm.layers.linear import linear
from parelm.models.blocks import inputs_of, outputs_of
from parelm.models.families.base import Branch
from parelm.models.surgery.backbone import Backbone
from parelm.models.weights import Weight


class _Fit(NamedTuple):
    """For one batch: a layer's inputs, and some state that it adds to, as it is and as it should be."""

    features: Tensor
    found: Tensor
    wanted: Tensor


class ResidualReconstruction:
    """Make it before the model's embedding changes. `original` may be the very model that is changed."""

    @torch.no_grad()
    def __init__(self, original: Backbone, inputs: Sequence[Batch]) -> None:
        self._original, self._inputs, self._regress = original, inputs, ridge_regress
        self._stream = self._embedded(original)
        # A Transformer's positions and masks depend on a batch's shape and padding alone.
        kinds = [(batch.inputs.shape, id(batch.present)) for batch in inputs]
        calls = {
            kind: calls_of(original.model, original.blocks, batch)
            for kind, batch in dict(zip(kinds, inputs, strict=True)).items()
        }
        self._calls = list(zip(*(calls[kind] for kind in kinds), strict=True))

    def _embedded(self, backbone: Backbone) -> list[Tensor]:
        return [input_of(backbone.blocks[0], backbone.model.read, batch) for batch in self._inputs]

    def _advance(self, indices: Sequence[int]) -> None:
        for index in indices:
            self._stream = run_block_over(self._original.blocks[index], self._stream, self._calls[index])

    @property
    def streams(self) -> Streams:
        return [self._stream, self._ours]

    def start(self, streams: Streams) -> None:
        """For a model that is changed in place: from those streams, or else from the embeddings."""
        self._stream, self._ours = streams or (self._stream, self._embedded(self._original))

    def through(self, index: int, weights: Sequence[Weight]) -> Iterator[Statistics]:
        """Each of `weights` that the block has, refitted, with its Hessian. Change it before you ask for the next."""
        return self._block_statistics(
            self._original, self._original.blocks[index], weights, range(index, index + 1)
        )

    @torch.no_grad()
    def refit(self, pruned: Backbone, weights: Sequence[Weight], sources: Sequence[int]) -> None:
        """`sources` gives each block's index in the original. A block also stands for those removed after it."""
        self._regress = regress  # What a cut has lost, the rest may well explain.
        self._ours = self._embedded(pruned)
        self._advance(range(sources[0]))
        spans = itertools.pairwise([*sources, len(self._calls)])
        for block, span in zip(pruned.blocks, spans, strict=True):
            for _ in self._block_statistics(pruned, block, weights, range(*span)):
                pass

    def _block_statistics(
        self, backbone: Backbone, block: nn.Module, weights: Sequence[Weight], span: range
    ) -> Iterator[Statistics]:
        """Moves both streams past the block."""
        original, calls, scale = self._original.blocks[span[0]], self._calls[span[0]], backbone.branch_scale
        branches, before, entering = backbone.branches(block), self._stream, self._ours
        by_parameter: dict[Tensor, Weight] = {weight.parameter: weight for weight in weights}
        owned = set(block.parameters()) - {layer.weight for layer in backbone.output_projections(block)}
        hessians = Hessians([weight for weight in weights if weight.parameter in owned])
        last_norm = _norm_of_sum(self._original.blocks[span[-1]], branches[-1])
        with inputs_of(last_norm) as last_sums:
            with (
                hessians.watching(original),
                outputs_of(self._original.output_projections(original)) as outputs,
            ):
                self._advance(span[:1])
            self._advance(span[1:])
        for norm, last in zip(_norm_of_sum(block, branches[-1]), last_norm, strict=True):
            norm.load_state_dict(
                last.state_dict()
            )  # The block must end as the last of those that it stands for.
        yield from hessians.results()

        for index, branch in enumerate(branches):
            layer, originals = block.get_submodule(branch.output), outputs[index :: len(branches)]
            if (weight := by_parameter.get(layer.get_parameter("weight"))) is None:
                continue
            if branch.norm_after is not None or (index > 0 and backbone.family.ffn.output_gate is not None):
                pairs = zip(_given_to(layer, block, entering, calls), originals, strict=True)
                yield self._refitted(weight, (_Fit(x, layer(x), y) for x, y in pairs), 1.0)
            elif index == 0:
                parts = zip(
                    _given_to(layer, block, entering, calls), entering, before, originals, strict=True
                )
                fits = (_Fit(x, ours + scale * layer(x), theirs + scale * y) for x, ours, theirs, y in parts)
                yield self._refitted(weight, fits, scale)
            else:
                del originals, outputs[:], before[:]  # The FFN's inputs need the room.
                yield from self._refitted_last(block, branch, weight, calls, last_sums or self._stream, scale)
                return
        self._ours = run_block_over(block, entering, calls)

    def _refitted_last(
        self,
        block: nn.Module,
        branch: Branch,
        weight: Weight,
        calls: Sequence[Call],
        wanted: list[Tensor],
        scale: float,
    ) -> Iterator[Statistics]:
        """The block runs whole, so that parallel branches and experts count too."""
        norms = _norm_of_sum(block, branch)
        with inputs_of([block.get_submodule(branch.output)]) as features, inputs_of(norms) as sums:
            leaving = run_block_over(block, self._ours, calls)
        self._ours.clear()
        fits, unchanged = list(map(_Fit, features, sums or leaving, wanted)), weight.matrix.clone()
        yield self._refitted(weight, fits, scale)
        change = scale * (weight.matrix - unchanged)
        stream = [fit.found.add_(linear(fit.features, change)) for fit in fits]
        self._ours = list(map(norms[0], stream)) if norms else stream

    def _refitted(self, weight: Weight, fits: Iterable[_Fit], scale: float) -> Statistics:
        def weighted(fit: _Fit) -> tuple[Tensor, Tensor]:
            # Whatever reads the state normalizes it. Unweighted, the huge states of first tokens would rule.
            share = fit.wanted.norm(dim=-1, keepdim=True).clamp_min(1e-6).reciprocal()
            lacking = (fit.wanted - fit.found) * (share / scale)
            return (fit.features * share).flatten(0, -2), lacking.flatten(0, -2)

        change, hessian = self._regress(map(weighted, fits))
        require_finite(hessian, weight)
        weight.parameter.add_(weight.shaped(change))
        return Statistics(weight, [hessian], [sum(batch.inputs.numel() for batch in self._inputs)])


def _norm_of_sum(block: nn.Module, branch: Branch) -> list[nn.Module]:
    return [] if branch.norm_of_sum is None else [block.get_submodule(branch.norm_of_sum)]


def _given_to(
    layer: nn.Module, block: nn.Module, hiddens: Sequence[Tensor], calls: Sequence[Call]
) -> Iterator[Tensor]:
    return (
        input_of(layer, run_block, block, hidden, call) for hidden, call in zip(hiddens, calls, strict=True)
    )
