import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from parelm.formats.ranges import RangeFormat
from parelm.layers.activation_quantizer import ActivationQuantizer


@given(st.sampled_from(RangeFormat.every()), st.sampled_from([-5.0, 0.0, 5.0]))
def test_values_move_at_most_half_a_step_and_codes_fit_their_bits(number_format, shift):
    matrix = torch.randn(5, 20, generator=torch.Generator().manual_seed(number_format.bits)) + shift
    matrix[:, 0] = 0
    quantized = number_format.quantize(matrix)
    assert ((quantized.values() - matrix).abs() <= 0.5 / quantized.scales[:, :1] + 2e-6).all()
    assert not quantized.values()[:, 0].any()
    unsigned = quantized.codes - number_format.lowest_code(quantized.scales)
    assert 0 <= unsigned.min() <= unsigned.max() < 2**number_format.bits
    assert len(quantized.scales) == (5 if number_format.per_channel else 1)


@pytest.mark.parametrize(
    ("mode", "scales", "codes"),
    [
        ("symmetric", [1.75], [-2, 0, 1, 3]),
        ("symmetric_restricted", [1.5], [-2, 0, 1, 3]),
        ("asymmetric", [7 / 3, -2], [-2, 0, 1, 5]),
    ],
)
def test_three_bits_by_hand(mode, scales, codes):
    quantized = RangeFormat(3, mode, False).quantize(torch.tensor([[-1.0, 0.0, 0.5, 2.0]]))
    assert (quantized.scales[0].tolist(), quantized.codes[0].tolist()) == (pytest.approx(scales), codes)


def test_zeros_get_a_scale_of_one_and_restricted_quantization_is_idempotent():
    number_format = RangeFormat(4, "symmetric_restricted", True)
    assert number_format.quantize(torch.zeros(1, 4)).scales == 1
    once = number_format.round(torch.randn(50, 50))
    assert torch.allclose(number_format.round(once), once, atol=1e-6)


def test_a_quantizer_tracks_the_debiased_range_only_in_training():
    quantizer = ActivationQuantizer(8, "asymmetric", 0.5)
    quantizer(torch.tensor([-1.0, 3.0]))
    assert quantizer.range.tolist() == [-1, 3]
    quantizer(torch.tensor([-4.0, 6.0]))
    quantizer(torch.tensor([0.0, torch.inf]))
    assert quantizer.range.tolist() == pytest.approx([-3, 5])
    x = torch.tensor([-9.0, 0.01, 1.0, 9.0], requires_grad=True)
    quantized = quantizer.eval()(x)
    assert quantized.tolist() == pytest.approx([-96 / 31.875, 0, 32 / 31.875, 159 / 31.875])
    assert torch.autograd.grad(quantized.sum(), x)[0].tolist() == [0, 1, 1, 0]
    assert quantizer.range.tolist() == pytest.approx([-3, 5])


def test_a_quantizer_that_has_seen_nothing_changes_nothing():
    x = torch.randn(9)
    assert torch.equal(ActivationQuantizer(4, "symmetric", 0.9).eval()(x), x)
