import itertools
import math

import pytest
import torch
from transformers.models.bloom.modeling_bloom import build_alibi_tensor
from transformers.models.t5.modeling_t5 import T5Attention

from parelm.layers.attention.multi_head import Attention, HeadShape, Surroundings
from parelm.layers.attention.positions import PositionsConfig, alibi_slopes, sinusoids, t5_buckets

from support import tiny


def test_t5_buckets_are_the_published_ones():
    bidirectional = torch.tensor([0, -1, 1, -8, -12, -20, 20, -500, 500])
    assert t5_buckets(bidirectional, 32, 128, True).tolist() == [0, 1, 17, 8, 9, 10, 26, 15, 31]
    assert t5_buckets(torch.tensor([3, -15, -20, -50, -500]), 32, 128, False).tolist() == [0, 15, 17, 24, 31]
    offsets = torch.arange(-300, 300)
    for way in (True, False):
        assert torch.equal(
            t5_buckets(offsets, 32, 128, way), T5Attention._relative_position_bucket(offsets, way)
        )


def test_alibi_slopes_are_the_published_ones():
    assert alibi_slopes(8) == [2.0**-power for power in range(1, 9)]
    assert alibi_slopes(6) == [1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8]
    for heads in range(1, 14):
        blooms = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
        assert alibi_slopes(heads) == pytest.approx(blooms.tolist(), rel=1e-5)


def test_sinusoids_alternate_sines_and_cosines():
    for position, pair in itertools.product((0, 7), range(3)):
        angle = position * 10_000 ** (-2 * pair / 6)
        found = sinusoids(torch.arange(8), 6)[position, 2 * pair : 2 * pair + 2]
        assert found.tolist() == pytest.approx([math.sin(angle), math.cos(angle)], abs=1e-6)


def layer(causal, **positions):
    torch.manual_seed(0)
    relative = PositionsConfig(**positions).relative(0, 4, (6, 6), causal)
    return tiny.scramble(Attention(16, HeadShape(4, 2, 6, 6), causal, relative, bias=True))


def looped(attention, x, config):
    """One row, from the formulas."""
    query, key, value = (
        projection(x).view(len(x), -1, 6) for projection in (attention.query, attention.key, attention.value)
    )
    relative, mixed = attention.relative, torch.zeros_like(query)
    for i, head in itertools.product(range(len(x)), range(4)):
        scores, values = [], []
        for j in range(i + 1 if attention.causal else len(x)):
            if config.window and abs(j - i) > config.k:
                continue
            own_key, own_value, bias = key[j, head // 2], value[j, head // 2], 0.0
            if config.kind == "shaw":
                row = min(max(j - i, -config.k), config.k) + config.k
                own_key = own_key + relative.keys[row]
                own_value = own_value + relative.values[row] if config.values else own_value
            elif config.kind == "alibi":
                bias = -(2 ** (-2 * (head + 1))) * abs(i - j)
            elif config.kind == "t5":
                bucket = T5Attention._relative_position_bucket(
                    torch.tensor(j - i), not attention.causal, 8, 6
                )
                bias = relative.table[head, bucket]
            scores.append(query[i, head] @ own_key / 6**0.5 + bias)
            values.append(own_value)
        mixed[i, head] = torch.stack(scores).softmax(0) @ torch.stack(values)
    return attention.out(mixed.flatten(1))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    "positions",
    [
        {"kind": "none"},
        {"kind": "alibi"},
        {"kind": "t5", "buckets": 8, "max_distance": 6},
        {"kind": "shaw", "k": 2},
        {"kind": "shaw", "k": 2, "values": True},
        {"kind": "shaw", "k": 2, "values": True, "window": True},
    ],
    ids=str,
)
def test_attention_with_offsets_equals_a_loop(positions, causal):
    attention, x = layer(causal, **positions), torch.randn(1, 9, 16)
    expected = looped(attention, x[0], PositionsConfig(**positions))
    assert torch.allclose(attention(x, Surroundings(), None)[0][0], expected, atol=1e-5)


@pytest.mark.parametrize("positions", [{"kind": "t5"}, {"kind": "shaw", "values": True}], ids=str)
def test_zero_position_weights_give_plain_attention(positions):
    attention, x = layer(False, **positions), torch.randn(2, 9, 16)
    for parameter in attention.relative.parameters():
        parameter.data.zero_()
    with_zeros, attention.relative = attention(x, Surroundings(), None)[0], None
    assert torch.allclose(with_zeros, attention(x, Surroundings(), None)[0], atol=1e-6)


def test_a_key_of_another_scheme_is_refused_and_never_overrides_the_kind():
    with pytest.raises(ValueError, match="'k' is a key of shaw positions, not of alibi"):
        PositionsConfig(kind="alibi", k=4)
    attention = tiny.model("encoder_decoder", positions="t5").blocks[0].attention
    assert [name for name, _ in attention.relative.named_parameters()] == ["table"]
