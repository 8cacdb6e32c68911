import pytest
import torch

from parelm.core.lazy_tensor import LazyTensor, Stored
from parelm.layers import products
from parelm.layers.linear import Linear, int8_copies, linear
from parelm.layers.products import add_rough_product, approximate_products


def test_a_large_product_and_its_gradients_equal_pytorchs(monkeypatch):
    monkeypatch.setattr(products, "_HAS_AVX512", True)
    monkeypatch.setattr(products, "_IS_INTEL", False)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((3, 100, 170), (190, 170), (190,))]
    ours, theirs = linear(*inputs), torch.nn.functional.linear(*inputs)
    upstream = torch.randn_like(theirs)
    assert ours.is_contiguous()
    actual, expected = ([result, *torch.autograd.grad(result, inputs, upstream)] for result in (ours, theirs))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)


def error(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("is_intel", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_stored_matrix_gives_the_float32_product_and_gradient(dtype, is_intel, monkeypatch):
    monkeypatch.setattr(products, "_IS_INTEL", is_intel)
    stored, x = torch.randn(2500, 600).to(dtype), torch.randn(70, 600, requires_grad=True)
    lazy = LazyTensor(torch.empty(stored.shape, device="meta"), Stored(stored))
    found, wanted = linear(x, lazy), x @ stored.float().T
    assert error(found.detach(), wanted.detach()) < 1e-5
    assert error(*(torch.autograd.grad(result.square().sum(), x)[0] for result in (found, wanted))) < 1e-5


@torch.no_grad()
def test_bf16_is_used_only_where_products_may_be_approximate(monkeypatch):
    monkeypatch.setattr(products, "has_fast_bf16", lambda _: True)
    x, weight = torch.randn(9, 64), torch.randn(32, 64)
    with approximate_products():
        rough = linear(x, weight)
    assert rough.dtype == torch.float32
    assert 1e-4 < error(rough, x @ weight.T) < 0.01
    assert error(linear(x, weight), x @ weight.T) < 1e-6


@pytest.mark.skipif(not products.has_fast_int8(torch.device("cpu")), reason="without VNNI, int8 is not used")
def test_int8_products_are_near_whatever_the_size_of_each_row():
    x, matrix = torch.randn(50, 400) * torch.logspace(-6, 6, 50)[:, None], torch.randn(500, 400)
    with approximate_products():
        found = add_rough_product(torch.zeros(50, 500), x, matrix)
    assert all(1e-4 < error(*rows) < 0.02 for rows in zip(found, x @ matrix.T, strict=True))


@pytest.mark.skipif(not products.has_fast_int8(torch.device("cpu")), reason="without VNNI, int8 is not used")
@torch.no_grad()
def test_int8_copies_bear_an_outlier_among_the_inputs_and_are_dropped_afterwards():
    layer, x = Linear(512, 512), torch.randn(2, 3, 512)
    layer.weight[:, 0], x[..., 0] = 0, 300
    wanted = layer(x)
    with int8_copies(layer):
        assert 1e-4 < error(layer(x), wanted) < 0.01
    assert torch.equal(layer(x), wanted)
