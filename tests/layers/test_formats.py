import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from parelm.layers.formats import Q4_0, Q8_0, pack_bits, unpack_bits

both = pytest.mark.parametrize("number_format", [Q4_0, Q8_0], ids=lambda each: each.name)


@both
@given(seed=st.integers(0, 999), scale=st.sampled_from([1e-3, 1.0, 50.0]))
def test_blocks_equal_ggufs_own(number_format, seed, scale):
    matrix = torch.randn(6, 96, generator=torch.Generator().manual_seed(seed)) * scale
    matrix[1, :40] = 0
    kind = gguf.GGMLQuantizationType[number_format.name.upper()]
    quantized = number_format.quantize(matrix)
    ours = number_format.gguf_bytes(quantized)
    assert np.array_equal(ours, gguf.quantize(matrix.numpy(), kind))
    assert np.array_equal(quantized.values().numpy(), gguf.dequantize(ours, kind))
    assert ours.size == number_format.byte_cost(6, 96)


def test_q8_rounds_halves_away_from_zero():
    block = torch.zeros(1, 32)
    block[0, :4] = torch.tensor([127, 0.5, -2.5, 1.49])
    assert Q8_0.quantize(block).codes[0, :4].tolist() == [127, 1, -3, 1]


@both
def test_rounding_twice_changes_nothing_and_zero_stays_zero(number_format):
    matrix = torch.randn(300, 128) * (torch.rand(300, 128) > 0.3)
    once = number_format.round(matrix)
    assert torch.equal(number_format.round(once), once)
    assert not once[matrix == 0].any()


@given(st.integers(1, 16), st.integers(0, 200))
def test_packing_equals_a_big_integer(bits, count):
    values = torch.randint(1 << bits, (count,), generator=torch.Generator().manual_seed(count))
    packed = pack_bits(values, bits)
    number = sum(value << (bits * index) for index, value in enumerate(values.tolist()))
    assert bytes(packed.tolist()) == number.to_bytes((count * bits + 7) // 8, "little")
    assert unpack_bits(packed, bits, count).tolist() == values.tolist()


def test_packing_spans_chunks():
    values = torch.randint(512, ((1 << 20) + 13,), dtype=torch.int32)
    assert torch.equal(unpack_bits(pack_bits(values, 9), 9, len(values)), values)
