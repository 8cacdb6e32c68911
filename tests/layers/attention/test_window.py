import pytest
import torch

from parelm.layers.attention.window import WindowAttention

from support import tiny


@pytest.mark.parametrize("length", [1, 3, 4, 11])
def test_window_attention_equals_a_loop(length):
    attention, x = tiny.scramble(WindowAttention(10, 2, 3, window=4)), 3 * torch.randn(length, 10)
    q, k, v = attention.qkv(x).view(length, 3, 2, 3).unbind(1)
    mixed = torch.zeros(length, 2, 3)
    for i in range(length):
        for head in range(2):
            seen = range(max(0, i - 4), i + 1)
            scores = (
                torch.stack([q[i, head] @ (k[j, head] + attention.distances[i - j]) for j in seen]) / 3**0.5
            )
            mixed[i, head] = scores.softmax(0) @ v[list(seen), head]
    assert torch.allclose(attention(x[None], None)[0][0], attention.out(mixed.flatten(1)), atol=1e-5)
