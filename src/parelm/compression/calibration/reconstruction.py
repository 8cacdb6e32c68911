"""Residual reconstruction: keeps a Transformer's stream near its original's while its blocks are changed in turn.

Each branch's output projection is refitted to add what the stream then lacks. That makes up for all that was
quantized or removed before it, as far as a linear layer can. Where a norm follows the projection, it cannot choose
how much it adds, so it is refitted to the original's output instead.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from parelm.compression.calibration.activation_cache import ActivationCache
from parelm.compression.calibration.attention_probe import AttentionProbe
from parelm.compression.calibration.block_checkpoints import Streams
from parelm.compression.calibration.blockwise import Call, calls_of, input_of, run_block, run_block_over
from parelm.compression.calibration.hessians import Hessians, Statistics, require_finite
from parelm.compression.calibration.regression import regress, ridge_regress
from parelm.core.lazy_tensor import in_memory
from parelm.data.batch import Batch
from parelm.layers.products import add_rough_product
from parelm.models.blocks import hidden_of, inputs_of, outputs_of, with_hidden, wrapped_forward
from parelm.models.families.base import Attention, Branch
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
    def __init__(
        self, original: Backbone, inputs: Sequence[Batch], cache: ActivationCache | None = None
    ) -> None:
        self._original, self._inputs, self._repairs_pruning = original, inputs, False
        self._cache = cache or ActivationCache()
        self._stream = self._embedded(original)
        # A Transformer's positions and masks depend on a batch's shape and padding alone.
        kinds = [(batch.inputs.shape, id(batch.present)) for batch in inputs]
        calls = {
            kind: calls_of(original.model, original.blocks, batch)
            for kind, batch in dict(zip(kinds, inputs, strict=True)).items()
        }
        self._calls = list(zip(*(calls[kind] for kind in kinds), strict=True))

    def _embedded(self, backbone: Backbone) -> list[Tensor]:
        return self._cache.keep(
            input_of(backbone.blocks[0], backbone.model.read, batch) for batch in self._inputs
        )

    @property
    def streams(self) -> Streams:
        return [self._stream, self._ours]

    def start(self, streams: Streams) -> None:
        """For a model that is changed in place: from those streams, or else from the embeddings."""
        self._stream, self._ours = streams or (self._stream, self._embedded(self._original))

    def keep(self, batches: int) -> None:
        """Goes on with so many."""
        self._inputs, self._calls = self._inputs[:batches], [calls[:batches] for calls in self._calls]
        self._stream, self._ours = self._stream[:batches], self._ours[:batches]

    def through(self, index: int, weights: Sequence[Weight]) -> Iterator[Statistics]:
        """Each of `weights` that the block has, refitted, with its Hessian. Change it before you ask for the next."""
        return self._block_statistics(
            self._original, self._original.blocks[index], weights, range(index, index + 1)
        )

    @torch.no_grad()
    def refit(self, pruned: Backbone, weights: Sequence[Weight], sources: Sequence[int]) -> None:
        """`sources` gives each block's index in the original. A block also stands for those removed after it."""
        self._repairs_pruning = True
        self._ours = self._embedded(pruned)
        for index in range(sources[0]):
            self._stream = list(
                run_block_over(self._original.blocks[index], self._stream, self._calls[index])
            )
        spans = itertools.pairwise([*sources, len(self._calls)])
        for block, span in zip(pruned.blocks, spans, strict=True):
            for _ in self._block_statistics(pruned, block, weights, range(*span)):
                pass

    def _block_statistics(
        self, backbone: Backbone, block: nn.Module, weights: Sequence[Weight], span: range
    ) -> Iterator[Statistics]:
        """Moves both streams past the block."""
        original, calls, scale = self._original.blocks[span[0]], self._calls[span[0]], backbone.branch_scale
        branches = backbone.branches(block)
        by_parameter: dict[Tensor, Weight] = {weight.parameter: weight for weight in weights}
        owned = set(block.parameters()) - {layer.weight for layer in backbone.output_projections(block)}
        # A pruned block is not the original, and is only refitted.
        readers = _attention_readers(block, branches[0], by_parameter) if block is original else {}
        probe = AttentionProbe(block, readers, block.get_submodule(branches[0].output))
        owned -= {weight.parameter for weight in readers.values()}
        hessians = Hessians([weight for weight in weights if weight.parameter in owned])
        first_branch, replayable = block.get_submodule(branches[0].module), list[Any]()
        with (
            hessians.watching(original),
            probe.watching(),
            _ends_in_its_output(original, branches[0], replayable),
        ):
            self._stream, *goals = self._cache.keep_each(
                self._through_original(span, batch) for batch in range(len(self._inputs))
            )
        last_norm = _norm_of_sum(self._original.blocks[span[-1]], branches[-1])
        # The block must end as the last of those that it stands for.
        for norm, last in zip(_norm_of_sum(block, branches[-1]), last_norm, strict=True):
            norm.load_state_dict(last.state_dict())
        yield from probe.results()
        yield from hessians.results()

        replay: AbstractContextManager[None] = nullcontext()
        for index, branch in enumerate(branches):
            layer, wanted = block.get_submodule(branch.output), goals.pop(0) if goals else self._stream
            if (weight := by_parameter.get(layer.get_parameter("weight"))) is None:
                continue
            if index > 0 and not self._is_fitted_alone(index, branch):
                yield from self._refitted_last(block, branch, weight, calls, wanted, scale, replay)
                return
            features: Iterable[Tensor] = _given_to(layer, block, self._ours, calls)
            if index == 0 and replayable:
                features = self._cache.keep(features)
                replay = _replaying(first_branch, layer, replayable[0], features)
            given = zip(features, self._ours, wanted, strict=True)
            if self._is_fitted_alone(index, branch):
                yield self._refitted(weight, (_Fit(x, layer(x), goal) for x, _, goal in given), 1.0)
            else:
                fits = (_Fit(x, ours.add(layer(x), alpha=scale), goal) for x, ours, goal in given)
                yield self._refitted(weight, fits, scale)
        with replay:
            self._ours = self._cache.keep(run_block_over(block, self._ours, calls))

    def _is_fitted_alone(self, index: int, branch: Branch) -> bool:
        return branch.norm_after is not None or (
            index > 0 and self._original.family.ffn.output_gate is not None
        )

    def _through_original(self, span: range, batch: int) -> list[Tensor]:
        """The stream after those blocks, and then what each branch is fitted to, unless that is the same stream."""
        backbone, entering = self._original, self._stream[batch]
        first = backbone.blocks[span[0]]
        branches, hidden = backbone.branches(first), entering
        with (
            inputs_of(_norm_of_sum(backbone.blocks[span[-1]], branches[-1])) as last_sums,
            outputs_of(backbone.output_projections(first)) as outputs,
        ):
            for index in span:
                hidden = run_block(backbone.blocks[index], hidden, self._calls[index][batch])
        goals = []
        for index, (branch, output) in enumerate(zip(branches, outputs, strict=True)):
            if self._is_fitted_alone(index, branch):
                goals.append(output)
            elif index == 0:
                goals.append(entering + backbone.branch_scale * output)
            else:
                goals += last_sums
        return [hidden, *goals]

    def _refitted_last(
        self,
        block: nn.Module,
        branch: Branch,
        weight: Weight,
        calls: Sequence[Call],
        wanted: list[Tensor],
        scale: float,
        replay: AbstractContextManager[None],
    ) -> Iterator[Statistics]:
        """The block runs whole, so that parallel branches and experts count too."""
        norms = _norm_of_sum(block, branch)

        def inputs_and_stream(hidden: Tensor, call: Call) -> tuple[Tensor, Tensor]:
            with inputs_of([block.get_submodule(branch.output)]) as features, inputs_of(norms) as sums:
                leaving = run_block(block, hidden, call)
            return features[0], sums[0] if norms else leaving

        with replay:
            columns = self._cache.keep_each(map(inputs_and_stream, self._ours, calls))
        self._ours.clear()
        fits, unchanged = list(map(_Fit, *columns, wanted)), weight.matrix.clone()
        yield self._refitted(weight, fits, scale)
        change = scale * (weight.matrix - unchanged)
        stream = [add_rough_product(fit.found.contiguous(), fit.features, change) for fit in fits]
        self._ours = self._cache.keep(map(norms[0], stream)) if norms else stream

    def _refitted(self, weight: Weight, fits: Iterable[_Fit], scale: float) -> Statistics:
        def weighted(fit: _Fit) -> tuple[Tensor, Tensor]:
            # Whatever reads the state normalizes it. Unweighted, the huge states of first tokens would rule.
            share = fit.wanted.norm(dim=-1, keepdim=True).clamp_min(1e-6).reciprocal()
            lacking = (fit.wanted - fit.found) * (share / scale)
            return (fit.features * share).flatten(0, -2), lacking.flatten(0, -2)

        pairs, tokens = map(weighted, fits), sum(batch.inputs.numel() for batch in self._inputs)
        # What pruning has lost, the rest may well explain.
        if self._repairs_pruning:
            change, hessian = regress(pairs)
        else:
            change, hessian = ridge_regress(pairs, in_memory(weight.matrix), tokens)
        require_finite(hessian, weight)
        weight.parameter.add_(weight.shaped(change))
        return Statistics(weight, [hessian], [tokens])


def _attention_readers(
    block: nn.Module, branch: Branch, weights: dict[Tensor, Weight]
) -> dict[nn.Module, Weight]:
    layers = map(block.get_submodule, branch.inputs if isinstance(branch, Attention) else ())
    return {layer: weights[own] for layer in layers if (own := layer.get_parameter("weight")) in weights}


@contextmanager
def _ends_in_its_output(block: nn.Module, branch: Branch, forms: list[Any]) -> Iterator[None]:
    """If the branch's module returns just what its output projection gave, `forms` gets the form of that."""

    def compare(_: nn.Module, __: Any, output: Any) -> None:
        if written and hidden_of(output) is written.pop():
            forms[:] = [with_hidden(output, torch.empty(0))]

    with (
        outputs_of([block.get_submodule(branch.output)]) as written,
        block.get_submodule(branch.module).register_forward_hook(compare),
    ):
        yield


def _replaying(
    module: nn.Module, writer: nn.Module, form: Any, features: Sequence[Tensor]
) -> AbstractContextManager[None]:
    """For one more pass over the batches, the module skips to its output projection, which alone has changed."""
    remaining = iter(features)
    return wrapped_forward([module], lambda _: lambda *_, **__: with_hidden(form, writer(next(remaining))))


def _norm_of_sum(block: nn.Module, branch: Branch) -> list[nn.Module]:
    return [] if branch.norm_of_sum is None else [block.get_submodule(branch.norm_of_sum)]


def _given_to(
    layer: nn.Module, block: nn.Module, hiddens: Sequence[Tensor], calls: Sequence[Call]
) -> Iterator[Tensor]:
    return (
        input_of(layer, run_block, block, hidden, call) for hidden, call in zip(hiddens, calls, strict=True)
    )
