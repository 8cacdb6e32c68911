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

from parelm.compression.quantization.rounding import Rounding
from parelm.formats.base import Quantized
from parelm.formats.bit_packing import pack_bits, unpack_bits
from parelm.formats.blocks import Grid, Groups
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


def test_packing_spans_chunks():
    values = torch.randint(512, ((1 << 20) + 13,), dtype=torch.int32)
    assert torch.equal(unpack_bits(pack_bits(values, 9), 9, len(values)), values)


every = pytest.mark.parametrize("number_format", GGUF_FORMATS.values(), ids=list(GGUF_FORMATS))


def uneven_matrix():
    matrix = torch.randn(7, 512) * torch.rand(7, 512) * 0.1
    matrix[1, :300], matrix[2], matrix[3, 40] = 0, matrix[2].abs() + 0.5, 3
    return matrix


@every
@pytest.mark.parametrize("searched", [False, True])
def test_every_format_decodes_in_ggufs_library_to_our_values(number_format, searched):
    matrix = uneven_matrix()
    scales = number_format.search_scales(matrix, torch.rand(512) + 0.1)
    quantized = number_format.encode(matrix, scales) if searched else number_format.quantize(matrix)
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
    groups = number_format.as_groups(matrix, costs)
    codes, grid = number_format.search(groups, number_format.trials(groups))
    levels, width = number_format.level(codes.flatten(0, 1).T), number_format.codebook.shape[1]
    steps = grid.step.T.repeat_interleave(number_format.group, 1)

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
    groups = number_format.as_groups(matrix, torch.rand(256) + 0.01)
    codes, _ = number_format.search(groups, Grid(torch.ones(len(groups.values), 1, len(matrix))))
    assert torch.equal(number_format.level(codes.flatten(0, 1).T), matrix)


@pytest.mark.parametrize("name", ["q4_0", "iq4_nl", "q2_k"])
def test_a_group_takes_the_trial_that_a_plain_loop_finds_best(name):
    number_format = GGUF_FORMATS[name]
    size = number_format.group
    groups = Groups(
        torch.randn(1, size, 70), torch.rand(1, size) + 0.1, torch.randn(1, size, size).triu(1) / 9
    )
    trials = number_format.trials(groups)
    step, offset = trials.step[0], 0 if trials.offset is None else trials.offset[0]
    errors, losses = torch.zeros(size, *step.shape), 0
    for index, value in enumerate(groups.values[0]):
        target = value + torch.tensordot(groups.feedback[0, :, index], errors, 1)
        quantized = number_format.level(number_format.nearest((target - offset) / step)) * step + offset
        errors[index], losses = value - quantized, losses + groups.costs[0, index] * (target - quantized) ** 2
    assert torch.equal(number_format.search(groups, trials)[1].step, step.gather(0, losses.argmin(0)[None]))


@pytest.mark.parametrize("name", ["q4_k", "iq3_xxs"])
def test_the_number_of_threads_changes_no_scale(name, monkeypatch):
    matrix, found = torch.randn(200, 256), []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        found.append(GGUF_FORMATS[name].search_scales(matrix, torch.ones(256)))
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
    searched = number_format.encode(matrix, number_format.search_scales(matrix, importance)).values()
    better, plain = (
        ((values - matrix).square() * importance).sum() for values in (searched, number_format.round(matrix))
    )
    assert better < 0.9 * plain


@every
def test_searched_codes_are_those_of_gptq_on_unrelated_inputs(number_format):
    """Sensitivities are estimated with the one, and the file is made with the other."""
    matrix, importance = torch.randn(64, 512), torch.rand(512) ** 4 + 0.01
    importance = importance.view(-1, number_format.group).sort(descending=True).values.flatten()
    searched, rounded = (
        ((quantized.values() - matrix).square() * importance).sum().item()
        for quantized in (
            number_format.search_codes(matrix, importance),
            Rounding(importance.diag(), number_format, 0.0).quantize(matrix),
        )
    )
    assert searched == pytest.approx(rounded, rel=1e-3)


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
        number_format.encode(matrix, number_format.search_scales(matrix, torch.ones(256))).values()
    assert "take" in operators_without_mps
    assert "amax" in used
    assert used & operators_without_mps == set()
