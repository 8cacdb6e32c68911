import pytest
import torch

from parelm.layers.attention.multi_head import attend


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("queries", [1, 3, 7])
@pytest.mark.parametrize("kv_heads", [1, 2, 4])
def test_attention_equals_a_loop(dtype, tolerance, queries, kv_heads):
    query, (key, value) = torch.randn(2, 4, queries, 8), torch.randn(2, 2, kv_heads, 7, 8)
    actual = attend(query.to(dtype), key.to(dtype), value.to(dtype)).float()
    for row, head, position in torch.cartesian_prod(*map(torch.arange, (2, 4, queries))).tolist():
        visible = (row, head * kv_heads // 4, slice(7 - queries + position + 1))
        expected = (key[visible] @ query[row, head, position] / 8**0.5).softmax(0) @ value[visible]
        assert torch.allclose(actual[row, head, position], expected, atol=tolerance)


@pytest.mark.parametrize(("length", "keys"), [(256, 256), (300, 300), (260, 400)])
def test_attention_in_pieces_is_the_whole_with_its_gradients(length, keys):
    query, key, value = (
        torch.randn(2, heads, size, 8, requires_grad=True)
        for heads, size in ((4, length), (2, keys), (2, keys))
    )
    visible = torch.ones(length, keys, dtype=torch.bool).tril(keys - length)
    whole = torch.nn.functional.scaled_dot_product_attention(query, key, value, visible, enable_gqa=True)
    found, expected = (
        [output, *torch.autograd.grad(output.square().sum(), (query, key, value))]
        for output in (attend(query, key, value), whole)
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
