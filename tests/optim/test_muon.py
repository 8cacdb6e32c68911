import torch
from torch import nn

from parelm.optim.muon import Muon, orthogonalize


def test_orthogonalizing_keeps_singular_vectors_and_evens_their_values():
    matrices = torch.randn(3, 16, 40)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    in_their_basis = left.mT @ orthogonalize(matrices) @ right.mT
    values = in_their_basis.diagonal(dim1=1, dim2=2)
    assert values.min() > 0.6
    assert values.max() < 1.25
    assert (in_their_basis - values.diag_embed()).abs().max() < 0.06


def test_batched_muon_follows_pytorchs():
    starts = [torch.randn(shape) for shape in ((8, 24), (24, 8), (16, 16))]
    ours, theirs = ([nn.Parameter(start.clone()) for start in starts] for _ in range(2))
    reference = torch.optim.Muon(theirs, lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    optimizer = Muon(ours, lr=0.01, weight_decay=0.1)
    for _ in range(4):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        optimizer.step()
        reference.step()
    for start, a, b in zip(starts, ours, theirs, strict=True):
        assert (a - b).norm() < 0.05 * (b - start).norm()
