import torch

from parelm.layers.linear import linear


def test_a_large_product_and_its_gradients_equal_pytorchs(monkeypatch):
    monkeypatch.setattr("parelm.layers.linear._HAS_AVX512", True)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((3, 100, 170), (190, 170), (190,))]
    ours, theirs = linear(*inputs), torch.nn.functional.linear(*inputs)
    upstream = torch.randn_like(theirs)
    assert ours.is_contiguous()
    actual, expected = ([result, *torch.autograd.grad(result, inputs, upstream)] for result in (ours, theirs))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)
