"""Keeps a Transformer's residual stream near its original's while the model is changed, block by block.

Two layers of each block add to that stream. When its turn comes, each is refitted to add what the stream then
lacks, which makes up for all that was rounded or removed before it, as far as a linear layer can.
"""

import itertools
from collections.abc import Generator, Iterator, Sequence

import torch
from torch import Tensor, nn

from parelm.compression.calibration.blockwise import Call, input_of, recorded_calls, run_block, run_block_over
from parelm.compression.calibration.hessians import Hessians, require_finite
from parelm.compression.calibration.regression import regress
from parelm.data.batch import Batch
from parelm.models.blocks import inputs_of, outputs_of
from parelm.models.surgery.backbone import Backbone
from parelm.models.weights import Weight

Statistics = tuple[Weight, Tensor]


class ResidualReconstruction:
    """Make it before the model's embedding changes. `original` may be the very model that is changed."""

    @torch.no_grad()
    def __init__(self, original: Backbone, inputs: Sequence[Batch]) -> None:
        self._original, self._inputs = original, inputs
        self._stream = self._embedded(original)
        # A Transformer's positions and masks depend on a batch's shape and padding alone.
        kinds = [(batch.inputs.shape, id(batch.present)) for batch in inputs]
        calls = {
            kind: recorded_calls(original.model, original.blocks, batch)[1]
            for kind, batch in dict(zip(kinds, inputs, strict=True)).items()
        }
        self._calls = list(zip(*(calls[kind] for kind in kinds), strict=True))

    def _embedded(self, backbone: Backbone) -> list[Tensor]:
        return [input_of(backbone.blocks[0], backbone.model.read, batch) for batch in self._inputs]

    def _advance(self, indices: Sequence[int]) -> None:
        for index in indices:
            self._stream = run_block_over(self._original.blocks[index], self._stream, self._calls[index])

    @torch.no_grad()
    def statistics(
        self, backbone: Backbone, weights: Sequence[Weight], sources: Sequence[int] | None = None
    ) -> Iterator[Statistics]:
        """Each of `weights` in turn, refitted, with its inputs' moments. Change it before you ask for the next.

        `sources` gives each block's index in the original. A block also stands for those removed after it.
        """
        sources = sources or range(len(backbone.blocks))
        by_parameter: dict[Tensor, Weight] = {weight.parameter: weight for weight in weights}
        ours = self._embedded(backbone)
        self._advance(range(sources[0]))
        spans = itertools.pairwise([*sources, len(self._calls)])
        for block, (source, stop) in zip(backbone.blocks, spans, strict=True):
            original, output_projections, before = (
                self._original.blocks[source],
                backbone.output_projections(block),
                self._stream,
            )
            owned = set(block.parameters()) - {layer.weight for layer in output_projections}
            readers = Hessians([weight for weight in weights if weight.parameter in owned])
            last_norm = self._original.norms_after(self._original.blocks[stop - 1])[1:]
            with inputs_of(last_norm) as last_sums:
                with (
                    readers.watching(original),
                    outputs_of(self._original.output_projections(original)[:1]) as attended,
                ):
                    self._advance([source])
                self._advance(range(source + 1, stop))
            norms = backbone.norms_after(block) or [nn.Identity()] * 2
            for norm in last_norm:  # The block must end as the last of those that it stands for.
                norms[1].load_state_dict(norm.state_dict())
            yield from readers.results()

            entering, calls = ours, self._calls[source]
            halfway = [hidden + added for hidden, added in zip(before, attended, strict=True)]
            for layer, norm, wanted in zip(
                output_projections, norms, (halfway, last_sums or self._stream), strict=True
            ):
                weight = by_parameter.get(layer.get_parameter("weight"))
                features = _given_to(layer, block, entering, calls)
                sums = yield from _refitted(layer, weight, features, ours, wanted)
                ours = list(map(norm, sums))


def _given_to(
    layer: nn.Module, block: nn.Module, hiddens: Sequence[Tensor], calls: Sequence[Call]
) -> list[Tensor]:
    return [input_of(layer, run_block, block, *each) for each in zip(hiddens, calls, strict=True)]


def _refitted(
    layer: nn.Module, weight: Weight | None, features: list[Tensor], ours: list[Tensor], wanted: list[Tensor]
) -> Generator[Statistics, None, list[Tensor]]:
    """Returns our stream after the layer."""

    def weighted(x: Tensor, stream: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        # Whatever reads the stream normalizes it. Unweighted, the huge states of first tokens would rule.
        share = target.norm(dim=-1, keepdim=True).clamp_min(1e-6).reciprocal()
        return (x * share).flatten(0, -2), ((target - stream - layer(x)) * share).flatten(0, -2)

    if weight is not None:
        change, hessian = regress(map(weighted, features, ours, wanted))
        require_finite(hessian, weight)
        weight.parameter.add_(weight.shaped(change))
        yield weight, hessian
    return [stream + layer(x) for stream, x in zip(ours, features, strict=True)]
