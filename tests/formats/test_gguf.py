import re
from importlib.resources import files

import gguf
import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from parelm.compression.quantization.rounding import error_feedback
from parelm.formats.base import Quantized
from parelm.formats.bit_packing import pack_bits, unpack_bits
from parelm.formats.blocks import Grid, Weighting
from parelm.formats.gguf import GGUF_FORMATS, Q4_0, Q8_0

both = pytest.mark.parametrize("number_format", [Q4_0, Q8_0], ids=lambda number_format: number_format.name)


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
def test_quantizing_twice_changes_nothing_and_zero_stays_zero(number_format):
    matrix = torch.randn(300, 128) * (torch.rand(300, 128) > 0.3)
    once = number_format.round(matrix)
    assert torch.equal(number_format.round(once), once)
    assert not once[matrix == 0].any()


@given(st.integers(1, 31), st.integers(0, 200))
def test_packing_equals_a_big_integer(bits, count):
    values = torch.randint(1 << bits, (count,), generator=torch.Generator().manual_seed(count))
    packed = pack_bits(values, bits)
    number = sum(value << (bits * index) for index, value in enumerate(values.tolist()))
    assert bytes(packed.tolist()) == number.to_bytes((count * bits + 7) // 8, "little")
    assert unpack_bits(packed, bits, count).tolist() == values.tolist()
    assert bits > 8 or torch.equal(pack_bits(values.to(torch.uint8), bits), packed)


def test_packing_spans_chunks():
    values = torch.randint(512, ((1 << 20) + 13,), dtype=torch.int32)
    assert torch.equal(unpack_bits(pack_bits(values, 9), 9, len(values)), values)


every = pytest.mark.parametrize("number_format", GGUF_FORMATS.values(), ids=list(GGUF_FORMATS))


def searched(number_format, matrix, importance):
    return number_format.search(matrix, Weighting.without_feedback(importance, number_format.group))


def uneven_matrix():
    matrix = torch.randn(7, 512) * torch.rand(7, 512) * 0.1
    matrix[1, :300], matrix[2], matrix[3, 40] = 0, matrix[2].abs() + 0.5, 3
    return matrix


@every
@pytest.mark.parametrize("searches", [False, True])
def test_every_format_decodes_in_ggufs_library_to_our_values(number_format, searches):
    matrix = uneven_matrix()
    quantized = (
        searched(number_format, matrix, torch.rand(512) + 0.1) if searches else number_format.quantize(matrix)
    )
    stored = number_format.gguf_bytes(quantized)
    decoded = gguf.dequantize(stored, gguf.GGMLQuantizationType[number_format.name.upper()])
    assert np.array_equal(decoded, quantized.values().numpy())
    assert stored.size == number_format.byte_cost(7, 512)
    assert (quantized.values() - matrix).norm() < 1.7 * matrix.norm() / 2 ** (
        number_format.bits / number_format.vector
    )
    assert torch.equal(
        number_format.encode(quantized.values(), quantized.scales).values(), quantized.values()
    )
    assert not number_format.keeps_zeros or not quantized.values()[matrix == 0].any()


SCALAR = [name for name, number_format in GGUF_FORMATS.items() if number_format.vector == 1]
CODEBOOK = [name for name in GGUF_FORMATS if name not in SCALAR]


@pytest.mark.parametrize("name", CODEBOOK)
def test_the_neighbors_nearly_always_hold_the_entry_with_the_least_weighted_error(name):
    number_format, matrix, costs = GGUF_FORMATS[name], torch.randn(70, 256), torch.rand(256) + 0.1
    quantized = searched(number_format, matrix, costs)
    levels, width = number_format.level(quantized.codes), number_format.codebook.shape[1]
    steps = number_format.grid(quantized.scales).step.repeat_interleave(number_format.group, 1)

    def errors(tried):
        return ((tried * steps - matrix).square() * costs).unflatten(-1, (-1, width)).sum(-1)

    every_entry = number_format.codebook.repeat(1, 256 // width)[:, None] * levels.sign()
    found, least = errors(levels), errors(every_entry).amin(0)
    assert torch.isclose(found, least, atol=1e-4).float().mean() > 0.97
    assert found.sum() < 1.005 * least.sum()
    flipped = (levels.sign() != matrix.sign()).view(70, -1, 8).sum(2)
    assert flipped.max() == number_format.even_signs


@pytest.mark.parametrize("name", CODEBOOK)
def test_every_entry_of_a_codebook_is_found_again(name):
    number_format = GGUF_FORMATS[name]
    matrix = number_format.codebook.repeat(1, 256 // number_format.codebook.shape[1])
    scales = number_format.stored_scales(Grid(torch.ones(len(matrix), 256 // number_format.group)))
    assert torch.equal(number_format.level(number_format.encode(matrix, scales).codes), matrix)


@pytest.mark.parametrize("name", ["q4_0", "iq4_nl", "q5_1"])
def test_a_group_takes_the_trial_that_a_plain_loop_finds_best(name):
    number_format, matrix = GGUF_FORMATS[name], torch.randn(70, 32) * torch.logspace(-5, 2, 70)[:, None]
    costs, shares, trials = torch.rand(32) + 0.1, torch.randn(32, 32).triu(1) / 9, number_format.trials
    low, high = matrix.aminmax(dim=1)
    if number_format.has_offset:
        step = (high - low) * trials[:, :1]
        offset = (low + step * trials[:, 1:]).half().float()
    else:
        step, offset = torch.where(high > -low, high, low) * trials, 0
    step = step.half().float()
    errors, losses = torch.zeros(32, *step.shape), 0
    for index, value in enumerate(matrix.T):
        target = value + torch.tensordot(shares[:, index], errors, 1)
        quantized = number_format.level(number_format.nearest((target - offset) / step)) * step + offset
        errors[index], losses = value - quantized, losses + costs[index] * (target - quantized) ** 2
    found = number_format.search(matrix, Weighting(torch.arange(32), costs[None], shares))
    is_same = number_format.grid(found.scales).step[:, 0] == step.gather(0, losses.argmin(0)[None])[0]
    assert is_same.sum() >= 68  # A near tie may go the other way.


@pytest.mark.parametrize("name", ["q4_k", "iq3_xxs"])
def test_the_number_of_threads_changes_no_scale(name, monkeypatch):
    matrix, found = torch.randn(200, 256), []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        found.append(searched(GGUF_FORMATS[name], matrix, torch.ones(256)).scales)
    assert torch.equal(*found)


@pytest.mark.parametrize("number_format", [GGUF_FORMATS[name] for name in SCALAR], ids=SCALAR)
def test_encoding_takes_the_nearest_point_of_the_grid(number_format):
    matrix = torch.randn(2, 256)
    scales = number_format.quantize(matrix).scales
    lowest = number_format.lowest_code(scales)
    codes = range(max(lowest, -127), lowest + 2**number_format.bits)
    points = torch.stack(
        [Quantized(number_format, torch.full((2, 256), code), scales).values() for code in codes]
    )
    error = (number_format.encode(matrix, scales).values() - matrix).abs()
    assert torch.allclose(error, (points - matrix).abs().amin(0), atol=1e-6)


@every
def test_searched_scales_beat_plain_ones_where_it_matters(number_format):
    matrix, importance = torch.randn(64, 256), torch.rand(256) ** 4 + 0.01
    found = searched(number_format, matrix, importance).values()
    better, plain = (
        ((values - matrix).square() * importance).sum() for values in (found, number_format.round(matrix))
    )
    assert better < 0.9 * plain


@every
def test_searched_codes_are_those_of_gptq_on_unrelated_inputs(number_format):
    """Sensitivities are estimated with the one, and the file is made with the other."""
    matrix, importance = torch.randn(64, 512), torch.rand(512) ** 4 + 0.01
    importance = importance.view(-1, number_format.group).sort(descending=True).values.flatten()
    plain, rounded = (
        ((quantized.values() - matrix).square() * importance).sum().item()
        for quantized in (
            searched(number_format, matrix, importance),
            number_format.search(matrix, error_feedback(importance.diag(), number_format, 0.0)),
        )
    )
    assert plain == pytest.approx(rounded, rel=1e-3)


@pytest.fixture(scope="module")
def operators_without_mps():
    """By PyTorch's own list of kernels."""
    listing = files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    entries = {
        entry["func"].partition("(")[0]: entry for entry in yaml.load(listing.read_text(), yaml.CSafeLoader)
    }

    def backends(entry):
        delegate = entries.get(entry.get("structured_delegate"), {})
        return " ".join(entry.get("dispatch", {}) | delegate.get("dispatch", {})) or "Composite"

    return {name for name, entry in entries.items() if not re.search(r"\bMPS|Composite", backends(entry))}


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_quantizing_uses_only_operators_that_have_a_kernel_on_mps(name, operators_without_mps):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _, arguments=(), keywords=None):
            used.add(operator.name().removeprefix("aten::"))
            return operator(*arguments, **keywords or {})

    used, number_format, matrix = set(), GGUF_FORMATS[name], torch.randn(2, 256)
    with Recorder():
        number_format.encode(matrix, searched(number_format, matrix, torch.ones(256)).scales).values()
        number_format.quantize(matrix)
    assert "take" in operators_without_mps
    assert "amax" in used
    assert used & operators_without_mps == set()
