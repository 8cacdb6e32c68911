import pytest
import torch
from torch import nn

from parelm.optim import adam


@pytest.mark.parametrize("kind", ["Adam", "AdamW"])
def test_adam_is_pytorchs_bit_for_bit(kind):
    ours, theirs = (nn.Parameter(torch.linspace(-1, 1, 20)) for _ in range(2))
    settings = 0.1, (0.8, 0.9), 1e-6, 0.3
    optimizers = (
        getattr(adam, kind)([ours], *settings),
        getattr(torch.optim, kind)([theirs], *settings, fused=True),
    )
    for _ in range(4):
        ours.grad = theirs.grad = torch.randn(20)
        for optimizer in optimizers:
            optimizer.step()
    assert torch.equal(ours, theirs)
