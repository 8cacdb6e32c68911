"""The search for a GPU, run on the CPU beside the kernel that is its oracle."""

import gguf
import numpy as np
import pytest
import torch

from parelm.compression.quantization.rounding import error_feedback
from parelm.formats.device_search import search_on_device
from parelm.formats.gguf import GGUF_FORMATS

INPUTS = 512


@pytest.fixture(scope="module")
def layer():
    """Rows of unlike sizes with heavy tails, and the Hessian of correlated inputs of unlike sizes."""
    torch.manual_seed(0)
    matrix = torch.distributions.StudentT(6.0).sample((192, INPUTS)) * (0.02 + 0.02 * torch.rand(192, 1))
    x = torch.randn(2000, 48) @ torch.randn(48, INPUTS) / 4 + torch.randn(2000, INPUTS)
    x *= (0.7 * torch.randn(INPUTS)).exp()
    return matrix, x.T @ x / len(x)


def error(quantized, matrix, hessian):
    difference = quantized.values() - matrix
    return float((difference @ hessian * difference).sum())


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_its_error_is_within_a_percent_of_the_kernels(name, layer):
    (matrix, hessian), number_format = layer, GGUF_FORMATS[name]
    weighting = error_feedback(hessian, number_format, 0.01)
    found, wanted = (
        search_on_device(number_format, matrix, weighting),
        number_format.search(matrix, weighting),
    )
    assert error(found, *layer) == pytest.approx(error(wanted, *layer), rel=0.01)
    decoded = gguf.dequantize(number_format.gguf_bytes(found), gguf.GGMLQuantizationType[name.upper()])
    assert np.array_equal(decoded, found.values().numpy())


@pytest.mark.parametrize("name", [name for name, one in GGUF_FORMATS.items() if one.keeps_zeros])
def test_it_keeps_pruned_zeros_as_the_kernel_does(name, layer):
    (matrix, hessian), number_format = layer, GGUF_FORMATS[name]
    weighting, kept = error_feedback(hessian, number_format, 0.01), torch.rand(matrix.shape) > 0.4
    found = search_on_device(number_format, matrix, weighting, kept)
    wanted = number_format.search(matrix, weighting, kept)
    assert not found.values()[~kept].any()
    assert error(found, matrix * kept, hessian) == pytest.approx(
        error(wanted, matrix * kept, hessian), rel=0.01
    )


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_zeros_constants_and_extremes_come_out_as_in_the_kernel(name):
    matrix, number_format = torch.randn(5, 256), GGUF_FORMATS[name]
    matrix[0], matrix[1], matrix[2, :100], matrix[3], matrix[4] = 0, 0.5, 0, matrix[3] * 1e-7, matrix[4] * 1e4
    before, weighting = matrix.clone(), error_feedback(torch.eye(256), number_format, 0.01)
    found, wanted = (
        (quantized.values() - matrix).norm(dim=1)
        for quantized in (
            search_on_device(number_format, matrix, weighting),
            number_format.search(matrix, weighting),
        )
    )
    assert (found <= 1.01 * wanted + 1e-6 * matrix.norm(dim=1)).all()
    assert torch.equal(matrix, before)
