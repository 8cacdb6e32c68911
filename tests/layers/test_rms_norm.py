import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama

from parelm.layers.rms_norm import LlamaRMSNorm, RmsNorm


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


@pytest.mark.parametrize(("dtype", "trains"), [(torch.float32, True), (torch.bfloat16, False)])
def test_a_hub_models_norm_gives_what_it_gave_before_it_was_replaced(dtype, trains):
    x, norm = torch.randn(3, 8, dtype=dtype, requires_grad=trains), modeling_llama.LlamaRMSNorm(8, 0.1)
    norm.weight, results = nn.Parameter(torch.randn(8, dtype=dtype), trains), []
    for kind in (type(norm), LlamaRMSNorm):
        norm.__class__ = kind
        y = norm(x)
        results.append([y, *(torch.autograd.grad(y.square().sum(), (x, norm.weight)) if trains else ())])
    torch.testing.assert_close(*results, **{} if trains else {"atol": 0, "rtol": 0})
