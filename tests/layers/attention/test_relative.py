import pytest
import torch

from parelm.layers.attention.relative import RelativeAttention, sinusoids

from support import tiny


@pytest.mark.parametrize(("memory", "length"), [(0, 1), (0, 5), (4, 1), (4, 3)])
def test_relative_attention_equals_a_loop(memory, length):
    attention, total = tiny.scramble(RelativeAttention(8, 2)), memory + length
    x = 3 * torch.randn(total, 8)
    q, (k, v) = attention.query(x), attention.key_value(x).chunk(2, 1)
    mixed = torch.zeros(total, 8)
    for i in range(memory, total):
        for head in (slice(4), slice(4, 8)):
            scores = []
            for j in range(i + 1):
                angles = (i - j) / 10_000 ** (torch.arange(4) / 4)
                r = attention.position(torch.cat([angles.sin(), angles.cos()]))
                scores.append(
                    (q[i] + attention.content_bias)[head] @ k[j, head]
                    + (q[i] + attention.position_bias)[head] @ r[head]
                )
            mixed[i, head] = (torch.stack(scores) / 2).softmax(0) @ v[: i + 1, head]
    actual = attention(x[None], length, sinusoids(total, 8, x.device))[0]
    assert torch.allclose(actual, attention.out(mixed[memory:]), atol=1e-5)
