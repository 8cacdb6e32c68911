"""Choosing and testing a device, and reading stored weights there. `test_second_device.py` runs these."""

import pytest
import torch
from torch.nn import functional

from parelm.compression.quantization.rounding import error_feedback, quantize_rows
from parelm.core import devices
from parelm.core.devices import choose_device
from parelm.core.errors import UserError
from parelm.core.lazy_tensor import in_memory
from parelm.formats.bit_packing import pack_bits, unpack_bits
from parelm.formats.gguf import GGUF_FORMATS
from parelm.models.io.loading import load_bundle, load_lazily
from parelm.models.io.placement import keep_weights, release_weights

from support import examples, tiny, training
from support.second_device import DEVICE, NAME, usage


@pytest.fixture(autouse=True)
def _untested():
    devices._fault_of.cache_clear()
    yield
    devices._fault_of.cache_clear()


@pytest.mark.parametrize("has_bf16", [False, True])
@torch.inference_mode()
def test_auto_takes_a_sound_device_and_draws_no_random_number(has_bf16, monkeypatch):
    monkeypatch.setattr(devices, "has_fast_bf16", lambda _: has_bf16)
    before = torch.get_rng_state()
    assert choose_device("auto").type == NAME
    assert torch.equal(torch.get_rng_state(), before)


def _crashing(x):
    raise RuntimeError("CUDA error: no kernel image is available.\nCompile with debugging")


FAULTS = {
    "no kernel image is available": _crashing,
    "in float32 differ from the CPU's by": lambda x: 1.1 * x,
    "in float32 differ": lambda x: 2 * x - x.detach(),  # Only the gradient is wrong.
    "by nan": lambda x: x * torch.nan,
    "in bf16 differ": lambda x: -x if x.dtype == torch.bfloat16 else x,
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_device_that_fails_or_differs_is_passed_over_by_auto_and_refused_by_name(
    message, monkeypatch, caplog
):
    silu = functional.silu
    monkeypatch.setattr(functional, "silu", lambda x: silu(x if x.is_cpu else FAULTS[message](x)))
    monkeypatch.setattr(devices, "has_fast_bf16", lambda _: True)
    assert choose_device("auto").type == "cpu"
    assert f"Using the CPU, because {NAME} failed" in caplog.text
    assert message in caplog.text
    with pytest.raises(UserError, match=f"{message}.*Use --device cpu"):
        choose_device(NAME)


def test_its_memory_is_what_is_free():
    usage.taken_by_others = 10**9
    before, held = devices.memory_bytes(DEVICE), torch.zeros(10**6, device=DEVICE)
    assert before <= devices.capacity_bytes(DEVICE) - 10**9
    assert devices.memory_bytes(DEVICE) == before - held.nbytes


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 5, 6, 8, 15, 18, 26])
def test_codes_are_unpacked_there(bits):
    values = torch.randint(1 << bits, (101,))
    assert unpack_bits(pack_bits(values, bits).to(DEVICE), bits, 101).cpu().tolist() == values.tolist()


STORED = {
    "floats": ("llama", []),
    "transposed": ("gpt2", [{"kind": "qat", "bits": 4}]),
    "pruned": ("llama", [examples.PRUNE, {"kind": "qat", "bits": 4}]),
    "ranges": ("llama", [{"kind": "range_qat", "bits": 5}]),
}


@pytest.mark.parametrize("name", STORED)
def test_weights_are_the_same_there_whether_they_are_kept_or_stream(name, tmp_path):
    family, methods = STORED[name]
    bundle = tiny.bundle(family)
    training.compress(bundle.model, *methods, steps=0)
    folder = bundle.save(tmp_path / "model")
    wanted, model = dict(load_bundle(folder).model.named_parameters()), load_lazily(folder).model.to(DEVICE)
    rows = torch.tensor([5, 0, 5])
    rows_there = rows.to(DEVICE)
    for is_kept in (False, True):
        (keep_weights if is_kept else lambda _: release_weights())(model)
        usage.reset()
        for key, parameter in model.named_parameters():
            assert torch.equal(in_memory(parameter.detach()).cpu(), wanted[key])
            assert torch.equal(parameter.detach()[2:][rows_there].cpu(), wanted[key][2:][rows])
        assert (usage.uploaded == 0) == is_kept


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_the_search_there_never_waits_and_does_as_well_as_the_cpu(name):
    number_format = GGUF_FORMATS[name]
    x, matrix = torch.randn(600, number_format.block), torch.randn(64, number_format.block)
    hessian, errors = x.T @ x / len(x), []
    for device in ("cpu", DEVICE):
        weighting, there = error_feedback(hessian.to(device), number_format, 0.01), matrix.to(device)
        usage.reset()
        quantized = quantize_rows(there, number_format, weighting)
        assert usage.synchronizations <= 5  # For the format's tables.
        assert quantized.codes.device.type == torch.device(device).type
        errors.append(float(((quantized.values().cpu() - matrix) @ x.T).square().sum()))
    assert errors[1] == pytest.approx(errors[0], rel=0.01)
