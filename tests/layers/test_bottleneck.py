import torch
from torch.distributions import Normal, kl_divergence

from parelm.layers.bottleneck import Gaussian


def test_the_divergence_is_pytorchs_and_0_at_the_prior():
    code, prior = Gaussian.of(torch.randn(5, 8)), Gaussian.of(torch.randn(5, 8))
    expected = kl_divergence(
        *(Normal(gaussian.mean, gaussian.variance.sqrt()) for gaussian in (code, prior))
    ).sum(1)
    assert torch.allclose(code.divergence_from(prior), expected, rtol=1e-4)
    assert not prior.divergence_from(prior).any()
