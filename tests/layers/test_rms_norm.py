import torch
from torch import nn

from parelm.layers.rms_norm import RmsNorm


def test_the_norm_and_its_gradients_are_pytorchs():
    x, upstream, gain = (
        torch.randn(3, 5, 8).double().mT + 1,
        torch.randn(3, 8, 5).double(),
        torch.randn(5).double(),
    )
    results = []
    for norm in (RmsNorm(5, 0.1), nn.RMSNorm(5, 0.1)):
        norm.weight = nn.Parameter(gain)
        y = norm(x.requires_grad_())
        results.append([y, *torch.autograd.grad(y, (x, norm.weight), upstream)])
    torch.testing.assert_close(*results)
