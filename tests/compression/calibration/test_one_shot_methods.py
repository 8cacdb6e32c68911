"""GPTQ, SparseGPT and Wanda."""

import itertools

import pytest
import torch

import parelm
from parelm.compression.base import MethodSetting
from parelm.compression.calibration.base import CalibratedConfig
from parelm.compression.calibration.error_feedback import feed_errors_forward, inverse_factor
from parelm.compression.quantization.rounding import (
    activation_order,
    error_feedback,
    quantize_both_ways,
    quantize_rows,
)
from parelm.core.clock import Clock, Deadline
from parelm.core.errors import RunError, UserError
from parelm.formats.gguf import GGUF_FORMATS, Q4_0
from parelm.models.record import record_of
from parelm.models.weights import head_parameter, weights_of

from support import examples, tiny, training


def gptq(matrix, hessian, number_format, damping, name="a matrix"):
    return quantize_rows(matrix, number_format, error_feedback(hessian, number_format, damping, name))


def correlated_inputs(count=2000, width=256):
    return torch.randn(count, 24) @ torch.randn(24, width) * torch.rand(width) + 0.1 * torch.randn(
        count, width
    )


def test_each_input_is_settled_from_the_least_squares_optimum_given_those_before():
    inputs, matrix = correlated_inputs(width=140).double(), torch.randn(3, 140)
    hessian = inputs.T @ inputs / 2000 + 0.1 * torch.eye(140)
    columns = matrix.T.clone()
    feed_errors_forward(
        columns, inverse_factor(hessian, 0.0, "test"), lambda index, columns: columns[index].round()
    )
    change = (columns.round() - matrix.T).double()
    for index in (1, 50, 128, 139):
        optimum = -torch.linalg.solve(hessian[index:, index:], hessian[index:, :index] @ change[:index])[0]
        assert torch.allclose(columns[index], matrix.T[index] + optimum.float(), atol=1e-3)


@pytest.mark.parametrize("number_format", GGUF_FORMATS.values(), ids=list(GGUF_FORMATS))
def test_error_feedback_lowers_the_error_on_fresh_inputs_and_stays_on_the_grid(number_format):
    (seen, fresh), matrix = correlated_inputs().chunk(2), torch.randn(40, 256)
    quantized = gptq(matrix, seen.T @ seen / 1000, number_format, 0.01)
    values, scales = quantized.values(), quantized.scales
    assert (fresh @ (values - matrix).T).norm() < 0.4 * (
        fresh @ (number_format.round(matrix) - matrix).T
    ).norm()
    assert torch.equal(number_format.encode(values, scales).values(), values)


@pytest.mark.parametrize("name", ["q4_0", "iq4_xs"])
def test_rounding_equals_gptq_column_by_column_on_the_scales_that_it_chose(name):
    number_format, inputs, matrix = GGUF_FORMATS[name], correlated_inputs(width=512), torch.randn(9, 512)
    hessian = inputs.T @ inputs / 2000
    quantized = gptq(matrix, hessian, number_format, 0.1)
    order, steps = (
        activation_order(hessian.diagonal(), number_format),
        number_format.grid(quantized.scales).step,
    )
    wanted = torch.empty_like(matrix)

    def settle(index, columns):
        step = steps[:, order[index] // 32]
        wanted[:, order[index]] = number_format.level(number_format.nearest(columns[index] / step)) * step
        return wanted[:, order[index]]

    feed_errors_forward(matrix.T[order], inverse_factor(hessian[order][:, order], 0.1, "test"), settle)
    assert (quantized.values() == wanted).all(1).sum() >= 8  # A near tie may send a row another way.


@pytest.mark.parametrize("name", ["q4_0", "iq2_xs"])
def test_rows_that_make_up_for_each_other_lower_the_error_of_what_reads_them(name):
    (seen, fresh), matrix = correlated_inputs().chunk(2), torch.randn(512, 256)
    reader, number_format = correlated_inputs(600, 512), GGUF_FORMATS[name]
    weighting = error_feedback(seen.T @ seen / 1000, number_format, 0.01)
    errors = [
        (fresh @ (quantized.values() - matrix).T @ reader.T).norm()
        for quantized in (
            quantize_both_ways(matrix, number_format, weighting, reader.T @ reader, 0.3),
            quantize_rows(matrix, number_format, weighting),
        )
    ]
    assert errors[0] < 0.7 * errors[1]


def test_independent_rows_are_rounded_as_they_would_be_alone_and_keep_their_zeros():
    inputs, matrix, kept = correlated_inputs(), torch.randn(100, 256), torch.rand(100, 256) < 0.7
    weighting = error_feedback(inputs.T @ inputs / 2000, Q4_0, 0.01)
    found = quantize_both_ways(matrix, Q4_0, weighting, torch.rand(100).diag(), 0.1, kept).values()
    assert (found == quantize_rows(matrix, Q4_0, weighting, kept).values()).all(1).sum() >= 95
    assert not found[~kept].any()


@pytest.mark.parametrize("fault", ["dead channels", "one repeated line", "nothing but zeros"])
def test_poor_statistics_still_give_finite_weights_and_are_reported(fault, caplog):
    inputs, matrix = correlated_inputs(width=64), torch.randn(8, 64)
    inputs = (
        inputs[:1].expand(99, 64)
        if fault == "one repeated line"
        else inputs * (torch.arange(64) > (9 if fault == "dead channels" else 99))
    )
    values = gptq(matrix, inputs.T @ inputs, Q4_0, 0.0, "blocks.3.up").values()
    assert (values - matrix).norm() < 0.3 * matrix.norm()
    assert "blocks.3.up: its inputs are too alike, so damping was raised" in caplog.text


def test_inputs_that_are_not_finite_name_the_layer():
    model = tiny.model()
    model.blocks[1].ffn_norm.weight.data[0] = torch.inf
    with pytest.raises(RunError, match=r"blocks\.1\.ffn\.gate\.weight are not finite"):
        training.compress(model, {"kind": "gptq", "embeddings": False}, steps=0)


@pytest.mark.parametrize("family", ["own", "gpt2", "qwen2", *tiny.STATEFUL])
def test_each_block_is_calibrated_on_what_the_changed_blocks_before_it_give(family):
    model, batches = tiny.model(family), [tiny.batch(seed=seed) for seed in range(2)]
    matrices = [
        weight
        for weight in weights_of(model).values()
        if weight.parameter.ndim > 1 and not weight.in_vocabulary
    ]
    found = {}
    for weight, (hessian,), *_ in CalibratedConfig().statistics(
        model, matrices, MethodSetting(Clock(0), None, lambda _: iter(batches))
    ):
        found[weight.name] = hessian
        if ".0." in weight.name:
            weight.parameter.data.mul_(0.5)
    seen = []
    last = matrices[-1].name
    model.get_submodule(last.removesuffix(".weight")).register_forward_pre_hook(
        lambda _, x: seen.append(x[0].flatten(0, 1))
    )
    for batch in batches:
        model(batch.inputs)
    inputs = torch.cat(seen)
    assert torch.allclose(found[last], inputs.T @ inputs / len(inputs), atol=1e-5)


@pytest.mark.parametrize("family", ["own", "gpt2", "qwen2"])
@torch.no_grad()
def test_the_head_is_calibrated_on_what_the_changed_blocks_give(family):
    model, batches = tiny.model(family).eval(), [tiny.batch(seed=seed) for seed in range(2)]
    matrices = [weight for weight in weights_of(model).values() if weight.is_compressible]
    setting = MethodSetting(Clock(0), None, lambda _: iter(batches))
    for statistics in CalibratedConfig().statistics(model, matrices, setting, refit=True):
        if not statistics.weight.is_embedding:
            statistics.weight.parameter.mul_(0.8)
    weight, (hessian,), *_ = statistics
    hidden = torch.cat([model(batch.inputs).hidden.flatten(0, 1) for batch in batches])
    assert weight.parameter is head_parameter(model)
    assert torch.allclose(hessian, hidden.T @ hidden / len(hidden), atol=1e-4)


@pytest.mark.parametrize(("end", "stall", "last_count"), [(30, 0, 3), (75, 20, 8), (1, 0, 2)])
def test_a_calibration_that_falls_behind_its_deadline_drops_batches(end, stall, last_count, monkeypatch):
    """A batch takes a second in each block, which is twice what was planned. The third block may stall."""
    model, batches, now = tiny.model(layers=6), [tiny.batch(seed=seed) for seed in range(8)], 0.0
    monkeypatch.setattr("time.monotonic", lambda: now + 1e-9 * next(ticks))
    monkeypatch.setattr("parelm.compression.calibration.base._FEWEST_TOKENS", 2 * batches[0].inputs.numel())
    ticks, counts = itertools.count(), []
    last = [weight for name, weight in weights_of(model).items() if name.endswith("down.weight")]
    setting = MethodSetting(Clock(0), None, lambda _: iter(batches), deadline=Deadline(end, 1, 24))
    for statistics in CalibratedConfig().statistics(model, last, setting, refit=True):
        counts.append(statistics.tokens[0] // batches[0].inputs.numel())
        now += counts[-1] + stall * (len(counts) == 3)
    assert counts == [8, 8] + 4 * [last_count]
    assert now <= end - 2 or last_count == 2  # The fewest tokens come before the deadline.


def divergence(model, original, batch):
    ours, theirs = (compared.log_probs(compared(batch.inputs).hidden) for compared in (model, original))
    return (theirs.exp() * (theirs - ours)).sum(-1).mean().item()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("calibrated", "plain"),
    [
        ({"kind": "gptq", "bits": 4}, {"kind": "qat", "bits": 4}),
        ({"kind": "calibrated_pruning", "sparsity": 0.6}, {"kind": "gradual_magnitude", "sparsity": 0.6}),
        ({"kind": "calibrated_pruning", "pattern": "2:4"}, {"kind": "gradual_magnitude", "pattern": "2:4"}),
    ],
    ids=["gptq", "sparsegpt", "sparsegpt-2:4"],
)
@pytest.mark.parametrize(("prime", "share"), [(False, 0.6), (True, 0.9)])
def test_calibration_stays_nearer_the_original_on_other_text(calibrated, plain, prime, share, text, tmp_path):
    trained, tmp_path = (
        parelm.train(tiny.recipe(steps=60, prime=prime), data=text, out=tmp_path / "a"),
        tmp_path / "b",
    )
    stages = [
        {"name": name, "model": str(trained.folder), "steps": 0, "methods": [method]}
        for name, method in (("a", calibrated), ("b", plain))
    ]
    parelm.train(tiny.recipe() | {"stages": stages}, data=text, out=tmp_path)
    original, first, second = (
        parelm.load(source) for source in (trained, tmp_path / "stages/a", tmp_path / "stages/b")
    )
    ids = torch.tensor(original.tokenizer.encode(tiny.story(seed=7))[:1600]).view(-1, 16)
    batch = parelm.Batch(ids, ids)
    assert divergence(first.model, original.model, batch) < share * divergence(
        second.model, original.model, batch
    )


def test_wanda_ranks_weight_times_input_within_each_output():
    model = tiny.model()
    model.blocks[0].attention_norm.weight.data[:8] *= 1e-4
    before = model.blocks[0].attention.query.weight.clone()
    training.compress(model, {"kind": "calibrated_pruning", "algorithm": "wanda", "sparsity": 0.25}, steps=0)
    assert torch.equal(model.blocks[0].attention.query.weight, before * (torch.arange(32) >= 8))


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["own", "gpt2"])
@pytest.mark.parametrize(
    "pruning", [{"sparsity": 0.7}, {"pattern": "1:4"}, {"pattern": "1:4", "algorithm": "wanda"}]
)
def test_zeros_outlast_gptq_training_and_reloading(family, pruning, tmp_path):
    bundle = tiny.bundle(family)
    training.compress(bundle.model, {"kind": "calibrated_pruning", **pruning}, {"kind": "gptq", "bits": 4})
    loaded = parelm.load(bundle.save(tmp_path / "model")).model
    assert tiny.same_tensors(loaded.state_dict(), bundle.model.state_dict())
    assert len(record_of(loaded).masks) == (14 if family == "own" else 8)
    for name, mask in record_of(loaded).masks.items():
        weight = weights_of(loaded)[name]
        assert not weight.parameter[~mask].any()
        if "pattern" in pruning:
            assert (weight.oriented(mask).reshape(-1, 4).sum(1) == 1).all()
        else:
            assert int((~mask).sum()) == int(0.7 * mask.numel())


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (
            [{"methods": [{"kind": "gptq", "format": "q4_k"}]}],
            "has 32 inputs, and q4_k stores them in blocks of 256",
        ),
        (
            [{"methods": [examples.PRUNE]}, {"methods": [{"kind": "gptq", "format": "iq4_nl"}]}],
            "has no exact 0",
        ),
    ],
    ids=["partial-block", "pruned-zeros-without-a-zero-level"],
)
def test_a_format_that_cannot_hold_a_tensor_is_refused_before_any_work(stages, message, text, tmp_path):
    with pytest.raises(UserError, match=message):
        parelm.train(tiny.recipe(*(stage | {"steps": 5} for stage in stages)), data=text, out=tmp_path)
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.llama
def test_llama_cpp_runs_every_format(tmp_path):
    bundle = tiny.bundle(width=256, ffn_width=256, heads=4, layers=3)
    matrices = [name for name, parameter in bundle.model.named_parameters() if parameter.ndim > 1]
    for parameter in bundle.model.blocks.parameters():
        parameter.data *= 0.3
    training.compress(
        bundle.model, {"kind": "gptq", "per_tensor": dict(zip(matrices, GGUF_FORMATS, strict=False))}, steps=0
    )
    assert {
        quantized.format.name for quantized in record_of(bundle.model).quantized.values()
    } == GGUF_FORMATS.keys()
    assert parelm.export(bundle.save(tmp_path / "model"), tmp_path / "a.gguf").agreement.logit_error < 0.02
