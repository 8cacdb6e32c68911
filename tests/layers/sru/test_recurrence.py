import math
import os
import subprocess
import sys

import pytest
import torch

from parelm.layers.sru import recurrence_cpu
from parelm.layers.sru.layer import SRULayer
from parelm.layers.sru.recurrence import recur, recur_in_loop

from support import recurrence, tiny


@pytest.mark.parametrize("tanh", [False, True])
@pytest.mark.parametrize("width", [1, 5, 70])
def test_the_cpu_kernels_equal_the_plain_loop(tanh, width):
    recurrence.check_kernels(recurrence_cpu, tanh, width=width)


@pytest.mark.slow
@pytest.mark.triton
def test_the_gpu_kernels_equal_the_plain_loop():
    """Triton reads its switch as it is imported, so this needs a process of its own."""
    environment = os.environ | ({} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"})
    subprocess.run([sys.executable, recurrence.__file__], env=environment, check=True)


@pytest.mark.triton
@pytest.mark.parametrize("tanh", [False, True])
def test_the_gpu_kernels_compile_for_cuda(tanh):
    from parelm.layers.sru import recurrence_gpu

    assert all(
        recurrence.compile_for_cuda(kernel, tanh)
        for kernel in (recurrence_gpu._forward, recurrence_gpu._backward)
    )


def test_one_mask_of_padding_serves_every_row():
    layer, x = SRULayer(4, 4), torch.randn(3, 5, 4)
    assert torch.equal(layer(x, real=torch.ones(1, 5, dtype=torch.bool))[0], layer(x)[0])


def test_the_loop_passes_a_numerical_gradient_check():
    inputs = recurrence.random_inputs(2, 3, 2, dtype=torch.float64)
    assert torch.autograd.gradcheck(
        lambda *learned: recur_in_loop(type(inputs)(*learned, *inputs[5:]), True), inputs[:5]
    )


def test_saturated_gates_are_exact_and_nan_is_not_hidden():
    inputs = recurrence.random_inputs()
    inputs.real.fill_(True)
    inputs.u.data[:, :, 1:] *= 1e4
    torch.testing.assert_close(recur(inputs, False), recur_in_loop(inputs, False))
    inputs.u.data[0, 0, 1, 0] = torch.nan
    assert recur(inputs, False)[0][0, -1, 0].isnan()


@pytest.mark.parametrize(
    ("inputs", "options"),
    [(3, {"rescale": True, "highway_bias": -1.0}), (2, {"tanh": True}), (3, {"rank": 2, "layer_norm": True})],
)
def test_a_layer_equals_a_scalar_loop(inputs, options):
    layer, x = tiny.scramble(SRULayer(inputs, 3, **options)), torch.randn(1, 5, inputs)
    actual, u = layer(x)[0][0], layer.projection(layer.norm(x))[0].view(5, -1, 3).tolist()
    v, b = layer.state_weights.view(2, 3).tolist(), layer.bias.view(2, 3).tolist()
    alpha = math.sqrt(1 + 2 / math.e) if "rescale" in options else 1
    for unit in range(3):
        c = 0
        for t in range(5):
            f, r = (
                1 / (1 + math.exp(-(u[t][gate + 1][unit] + v[gate][unit] * c + b[gate][unit])))
                for gate in (0, 1)
            )
            c = f * c + (1 - f) * u[t][0][unit]
            skip = alpha * x[0, t, unit].item() if inputs == 3 else u[t][3][unit]
            assert actual[t, unit].item() == pytest.approx(
                r * (math.tanh(c) if "tanh" in options else c) + (1 - r) * skip, abs=1e-5
            )


def test_a_closed_reset_gate_passes_the_input_through():
    x = torch.randn(2, 4, 6)
    assert torch.allclose(SRULayer(6, 6, highway_bias=-1e3)(x)[0], x)


def test_padding_keeps_the_state_and_gives_zero():
    layer, x = SRULayer(4, 4), torch.randn(1, 5, 4)
    padded, state = layer(x, real=torch.tensor([[True, True, False, True, False]]))
    unpadded, same_state = layer(x[:, [0, 1, 3]])
    assert not padded[:, [2, 4]].any()
    torch.testing.assert_close((padded[:, [0, 1, 3]], state), (unpadded, same_state))


def test_dropout_is_fixed_over_time():
    dropped = SRULayer(40, 40, dropout=0.5, highway_bias=1e3)(torch.randn(2, 6, 40))[0].abs() < 1e-6
    assert 0.2 < dropped.float().mean() < 0.8
    assert torch.equal(dropped.all(1), dropped.any(1))


def test_new_weights_have_the_intended_variances():
    layer = SRULayer(400, 400, highway_bias=-3.0)
    variances = [part.var().item() * 400 for part in layer.projection.weight.chunk(3)]
    assert [*variances, layer.state_weights.var().item()] == pytest.approx([1, 0.5, 0.5, 0.5], rel=0.1)
    assert layer.bias.view(2, -1).mean(1).tolist() == [0, -3]
