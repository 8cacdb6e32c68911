"""Chooses what a narrower stream keeps, and refits the layers that read it.

Where the stream has no preferred basis it keeps its principal directions, as in SliceGPT (Ashkboos et al., 2024).
Otherwise it keeps its most active channels, as in Minitron (Muralidharan et al., 2024).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from parelm.compression.calibration.blockwise import Call, calls_of, input_of, run_block, run_block_over
from parelm.compression.calibration.regression import Gram
from parelm.core.errors import warn_once
from parelm.data.batch import Batch
from parelm.models.blocks import outputs_of
from parelm.models.heads import PooledConfig, TaggerConfig
from parelm.models.surgery.backbone import Backbone
from parelm.models.surgery.width import become, build_narrower, can_rotate, project
from parelm.models.task_model import TaskModel
from parelm.models.weights import dense_parts, head_parameter

_EMBEDDING_SHARE = 0.5  # Of the say in the basis. No later layer can restore what a token's row has lost.
_RIDGE = 1e-3


@torch.no_grad()
def cut_width(backbone: Backbone, width: int, batches: Sequence[Batch], refit: bool) -> None:
    """Without `refit` it only picks channels, since refitting is what moves the gains into the matrices."""
    if not all(parameter.requires_grad for parameter in backbone.model.parameters()):
        warn_once(
            "A cut of the width replaces every parameter, so none stays frozen. Freeze in a later stage"
        )
    rotates = refit and can_rotate(backbone)
    narrow = build_narrower(backbone, width, rotates)
    basis = _basis(_stream_energy(backbone, batches), width, rotates).to(backbone.model.device)
    project(backbone, narrow, basis, rotates)
    if refit:
        _refit_blocks(backbone, Backbone(narrow), basis, batches)
        _refit_after_blocks(backbone, Backbone(narrow), batches)
    become(backbone.model, narrow)


def _stream_energy(backbone: Backbone, batches: Sequence[Batch]) -> Tensor:
    """The second moment of the states' directions, which is all that a norm lets through."""
    blocks, gram = backbone.blocks, Gram()
    for batch in batches:
        embedded = input_of(blocks[0], backbone.model.read, batch)
        with outputs_of(blocks) as states:
            backbone.model.read(batch)
        shares = [_EMBEDDING_SHARE, *[(1 - _EMBEDDING_SHARE) / len(states)] * len(states)]
        for state, share in zip((embedded, *states), shares, strict=True):
            gram.add(share**0.5 * functional.normalize(state.flatten(0, -2), dim=1))
    return gram.total().cpu()


def _basis(energy: Tensor, width: int, rotates: bool) -> Tensor:
    if not rotates:
        return torch.eye(len(energy))[:, energy.diagonal().topk(width).indices.sort().values]
    principal = torch.linalg.eigh(energy.double()).eigenvectors[:, -width:].float()
    # Turned at random within their span, as a few large channels would quantize badly.
    turn = torch.randn(width, width, generator=torch.Generator().manual_seed(0))
    return principal @ torch.linalg.qr(turn).Q


@dataclass
class _Side:
    """A block of the wide or the narrow model, with the stream as it reaches that."""

    block: nn.Module
    stream: list[Tensor]
    calls: list[Call]

    def given_to(self, path: str) -> Tensor:
        layer = self.block.get_submodule(path)
        return _tokens(
            input_of(layer, run_block, self.block, hidden, call)
            for hidden, call in zip(self.stream, self.calls, strict=True)
        )

    def given_by(self, path: str) -> Tensor:
        return self.block.get_submodule(path)(self.given_to(path))

    def leaving(self) -> list[Tensor]:
        return list(run_block_over(self.block, self.stream, self.calls))


def _tokens(states: Iterable[Tensor]) -> Tensor:
    return torch.cat([state.flatten(0, -2) for state in states])


def _refit_blocks(wide: Backbone, narrow: Backbone, basis: Tensor, batches: Sequence[Batch]) -> None:
    """In order, so that each layer also makes up for what was lost before it."""
    calls = zip(*(calls_of(wide.model, wide.blocks, batch) for batch in batches), strict=True)
    wide_stream, narrow_stream = (
        [input_of(side.blocks[0], side.model.read, batch) for batch in batches] for side in (wide, narrow)
    )
    for wide_block, narrow_block, own_calls in zip(wide.blocks, narrow.blocks, calls, strict=True):
        old, new = (
            _Side(wide_block, wide_stream, list(own_calls)),
            _Side(narrow_block, narrow_stream, list(own_calls)),
        )
        for branch in wide.branches(wide_block):
            readers = [
                (wide_block.get_submodule(path), narrow_block.get_submodule(path)) for path in branch.inputs
            ]
            _refit_readers(readers, old.given_to(branch.inputs[0]), new.given_to(branch.inputs[0]))
            # Such a norm sets the size of what it passes on, from channels that are now fewer and larger.
            if (path := branch.norm_after or branch.norm_of_sum) is not None:
                found, wanted = new.given_by(path), old.given_by(path) @ basis
                factors = (found * wanted).sum(0) / found.square().sum(0).clamp_min(1e-20)
                _scale_gains(narrow_block.get_submodule(path), factors, wide.family.gain_offset)
        wide_stream, narrow_stream = old.leaving(), new.leaving()


def _refit_readers(layers: Iterable[tuple[nn.Module, nn.Module]], wide: Tensor, narrow: Tensor) -> None:
    """Each pair is a layer and its narrow copy, which gets the least-squares estimate of the other's inputs."""
    pairs = [(dense_parts(old), dense_parts(new)) for old, new in layers]
    has_bias = all(new is not None and new[1] is not None for _, new in pairs)
    narrow_mean, wide_mean = narrow.mean(0) * has_bias, wide.mean(0) * has_bias
    centered = narrow - narrow_mean
    estimator = _solve(centered.T @ centered, centered.T @ (wide - wide_mean)).T
    for old, new in pairs:
        assert old is not None and new is not None
        new[0].copy_(old[0] @ estimator)
        if has_bias and old[1] is not None and new[1] is not None:
            new[1].copy_(old[1] + old[0] @ wide_mean - new[0] @ narrow_mean)


def _scale_gains(norm: nn.Module, factors: Tensor, gain_offset: float) -> None:
    norm.get_parameter("weight").add_(gain_offset).mul_(factors).sub_(gain_offset)
    if isinstance(bias := getattr(norm, "bias", None), Tensor):
        bias.mul_(factors)


def _solve(gram: Tensor, right: Tensor) -> Tensor:
    damped = gram.cpu().double()
    damped.diagonal().add_(_RIDGE * damped.diagonal().median() + 1e-12)
    return torch.linalg.solve(damped, right.cpu().double()).float().to(right.device)


def _refit_after_blocks(wide: Backbone, narrow: Backbone, batches: Sequence[Batch]) -> None:
    """A task's first dense layer, or the head. Of a tied head only the gains before it are free."""
    old, new = wide.model, narrow.model
    if isinstance(old, TaskModel) and isinstance(new, TaskModel) and old.linear_head() is None:
        layers = [
            next(
                (layer for layer in model.pooler.modules() if dense_parts(layer)),
                getattr(model.head, "labels", None),
            )
            for model in (old, new)
        ]
        is_plain = isinstance(old.config.head, PooledConfig | TaggerConfig) and old.bottleneck is None
        if is_plain and layers[0] and layers[1]:
            # Pooling is linear, so a fit on all tokens serves, and has far more to go by than one on texts.
            states = [_tokens(_token_states(model, batches)) for model in (old, new)]
            _refit_readers([(layers[0], layers[1])], *states)
        return
    wanted, found = (_tokens(model.read(batch).hidden for batch in batches) for model in (old, new))
    old_head, new_head = head_parameter(old), head_parameter(new)
    assert old_head is not None and new_head is not None
    if new_head is not new.input_table().weight:
        new_head.copy_(old_head @ _solve(found.T @ found, found.T @ wanted).T)
    elif (path := (narrow.family.before_head or [narrow.family.final_norm])[-1]) is not None:
        counts = torch.cat([batch.inputs.flatten() for batch in batches]).bincount(minlength=len(old_head))
        shares = (counts + 0.1).sqrt()[:, None]
        # The logits of common tokens count most, and what all logits share counts for nothing.
        old_rows, new_rows = (head - (shares * head).sum(0) / shares.sum() for head in (old_head, new_head))
        gram = ((shares * new_rows).T @ new_rows) * (found.T @ found)
        cross = (((shares * new_rows).T @ old_rows) * (found.T @ wanted)).sum(1)
        _scale_gains(narrow.body.get_submodule(path), _solve(gram, cross), narrow.family.gain_offset)


def _token_states(model: TaskModel, batches: Sequence[Batch]) -> list[Tensor]:
    return [model(batch.inputs, present=batch.present, segments=batch.segments).hidden for batch in batches]
