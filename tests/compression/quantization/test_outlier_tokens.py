"""A token that costs a layer far more than all others is made up for by error feedback, not by bits."""

import pytest
import torch

from parelm.compression.calibration.hessians import Statistics
from parelm.compression.quantization.gptq import _quantize
from parelm.compression.quantization.sensitivity import Sensitivity
from parelm.formats.gguf import GGUF_FORMATS, Q4_0
from parelm.models.weights import weights_of

TOKENS, INPUTS, OUTPUTS = 256, 512, 32


@pytest.fixture
def weight():
    return weights_of(
        torch.nn.Sequential(torch.nn.Linear(INPUTS, OUTPUTS, bias=False).requires_grad_(False))
    )["0.weight"]


def measured(weight, x, gradient, sets_aside=True):
    sensitivity = Sensitivity(weight, [] if sets_aside else None, tokens=len(x))
    sensitivity.add(x, gradient @ weight.matrix, gradient)
    return sensitivity


def with_a_sink():
    x, gradient = torch.randn(TOKENS, INPUTS), torch.randn(TOKENS, OUTPUTS)
    gradient[0] *= 100
    return x, gradient


@pytest.mark.parametrize("name", ["q4_0", "q2_k", "iq2_s"])
def test_the_sink_adds_little_to_the_loss_that_quantizing_leaves(weight, name):
    x, gradient = with_a_sink()

    def loss(outliers):
        statistics = Statistics(weight, [x.T @ x / TOKENS], [TOKENS])
        error = _quantize(statistics, GGUF_FORMATS[name], 0.05, None, outliers).values() - weight.matrix
        return (x @ error.T).square().sum(1) * gradient.square().sum(1)

    told, untold = loss(measured(weight, x, gradient).outlier_directions()), loss(None)
    assert told[0] < 0.1 * untold[0]
    assert told[1:].sum() < 1.1 * untold[1:].sum()


def test_the_sink_is_hardly_paid_for_in_bits(weight):
    aside, within = (
        measured(weight, *with_a_sink(), sets_aside).hessian.trace() for sets_aside in (True, False)
    )
    assert aside < 0.15 * within


@pytest.mark.parametrize("scored", [0, 1, 10, TOKENS])
def test_ordinary_tokens_are_no_outliers_however_few_are_scored(weight, scored):
    x, gradient = torch.randn(TOKENS, INPUTS), torch.randn(TOKENS, OUTPUTS)
    gradient[scored:] = 0
    found = measured(weight, x, gradient)
    assert found.outlier_directions() is None
    assert found.costs([Q4_0], 0.05) == measured(weight, x, gradient, False).costs([Q4_0], 0.05)
