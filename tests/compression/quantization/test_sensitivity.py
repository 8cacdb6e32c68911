"""Refitting to the original, and choosing formats by what they would cost."""

import copy
import itertools
import math
import operator
import weakref

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import parelm
from parelm.compression.calibration.error_feedback import diagonal_blocks, upper_factor
from parelm.compression.calibration.hessians import Statistics
from parelm.compression.calibration.regression import Gram, regress, ridge_regress
from parelm.compression.quantization.allocation import Option, allocate
from parelm.compression.quantization.gptq import _quantize
from parelm.compression.quantization.sensitivity import Sensitivity, estimate_sensitivities
from parelm.core.errors import RunError, UserError
from parelm.formats.blocks import Weighting
from parelm.formats.gguf import GGUF_FORMATS, Q4_0, Q8_0
from parelm.layers.products import approximate_products
from parelm.models.io.loading import load_lazily
from parelm.models.record import record_of
from parelm.models.weights import weights_of

from support import examples, families, tiny, training


@torch.no_grad()
def divergence(model, original, ids):
    ours, theirs = (compared.log_probs(compared(ids).hidden) for compared in (model, original))
    return (theirs.exp() * (theirs - ours)).sum(-1).mean().item()


def test_regression_finds_a_true_relation_among_inputs_of_any_size():
    sizes = 10 ** torch.linspace(-3, 3, 40)
    x, wanted = torch.randn(400, 40) * sizes, torch.randn(8, 40) / sizes
    found, moments = regress(zip(x.chunk(2), (x @ wanted.T).chunk(2), strict=True))
    assert torch.allclose(found * sizes, wanted * sizes, atol=0.02)
    assert torch.allclose(moments / sizes / sizes[:, None], (x / sizes).T @ (x / sizes) / 400, atol=1e-4)


@pytest.mark.parametrize("block", [None, 300])
def test_a_gram_matrix_in_bands_is_the_whole_product_or_its_diagonal_blocks(block):
    x, gram = torch.randn(50, 700), Gram(block)
    for part in x.split(20):
        gram.add(part)
    wanted = torch.block_diag(*(part.T @ part for part in x.split(block or 700, 1)))
    assert torch.allclose(
        torch.block_diag(*(part for _, part in diagonal_blocks(gram.total()))), wanted, atol=1e-4
    )


def test_an_approximate_gram_matrix_is_near_and_positive_semidefinite():
    x, gram = torch.randn(200, 400) * torch.logspace(-3, 3, 400), Gram()
    with approximate_products():
        gram.add(x)
    sizes = x.norm(dim=0)
    found, wanted = (matrix / sizes / sizes[:, None] for matrix in (gram.total(), x.T @ x))
    assert (found - wanted).abs().max() < 0.01
    assert torch.linalg.eigvalsh(found.double())[0] > -1e-5


@pytest.mark.parametrize(("tokens", "width"), [(1, 384), (1, 768), (2, 768), (9, 385)])
def test_the_hessian_of_a_single_token_or_a_band_of_one_input(tokens, width, monkeypatch):
    """A classifier's pooler reads one token of each text."""
    monkeypatch.setattr("parelm.layers.products.has_fast_int8", lambda device: True)
    x, gram = torch.randn(tokens, width), Gram()
    with approximate_products():
        gram.add(x)
    assert (gram.total() - x.T @ x).norm() < 0.02 * (x.T @ x).norm()


def test_a_matrix_that_no_damping_mends_ends_the_run():
    with pytest.raises(RunError, match="no factor at any damping"):
        upper_factor(-torch.eye(4), 0.05, "layer")


def test_a_wide_layer_is_quantized_by_the_diagonal_blocks_of_its_hessian():
    model = tiny.model(ffn_width=160)
    weight, x, gram = (
        weights_of(model)["blocks.0.ffn.down.weight"],
        torch.randn(99, 8) @ torch.randn(8, 160),
        Gram(64),
    )
    gram.add(x)
    whole = torch.block_diag(*(part for _, part in diagonal_blocks(gram.total())))
    found, wanted = (
        _quantize(Statistics(weight, [hessian], [99]), Q4_0, 0.05, None, None)
        for hessian in (gram.total(), whole)
    )
    assert (found.codes == wanted.codes).float().mean() > 0.99
    assert (found.codes != Q4_0.quantize(weight.matrix).codes).float().mean() > 0.1


def test_ridge_regression_is_least_squares_with_eight_more_tokens_for_each_input():
    x, y = torch.randn(400, 40) * 10 ** torch.linspace(-1, 1, 40), torch.randn(400, 8)
    prior = (8 * 40 * x.square().mean(0)).sqrt().diag()
    wanted = torch.linalg.lstsq(torch.cat([x, prior]), torch.cat([y, torch.zeros(40, 8)])).solution.T
    assert torch.allclose(
        ridge_regress(zip(x.chunk(3), y.chunk(3), strict=True), torch.zeros(8, 40), 400)[0], wanted, atol=1e-3
    )


def compressible(model):
    return [weight for weight in weights_of(model).values() if weight.is_compressible]


@pytest.mark.parametrize("family", ["own", "gpt2", "qwen2", "gemma4_text", "lfm2", "qwen3_5_text", "mixtral"])
def test_sensitivities_block_by_block_are_those_of_one_backward_pass(family, tmp_path, monkeypatch):
    if family in tiny.OWN | tiny.FAMILIES:
        model = tiny.model(family)
    else:
        config = families.config(family, tokenizer := tiny.tokenizer())
        network = tiny.scramble(transformers.AutoModelForCausalLM.from_config(config))
        model = load_lazily(families.saved(tmp_path, network, tokenizer)).model
    weights, batch = compressible(model), tiny.batch(rows=3, length=32)

    def costs():
        found = estimate_sensitivities(model, weights, [batch])
        return {one.weight.name: one.costs([Q8_0], 0.05)[Q8_0] for one in found}

    by_blocks = costs()
    monkeypatch.setattr("parelm.compression.quantization.sensitivity._blocks_in_turn", lambda *_: [])
    monkeypatch.setattr("parelm.compression.quantization.sensitivity._tables_by_row", lambda _: [])
    assert len(by_blocks) == len(weights)
    assert by_blocks == pytest.approx(costs(), rel=0.1)


def test_gemma_4_holds_the_hessians_of_one_block_and_no_gradient_of_a_whole_table(tmp_path, monkeypatch):
    """Its blocks share keys and values, and each reads an embedding of its own."""
    source, _ = families.checkpoint(tmp_path, "gemma4_text")
    model = load_lazily(source).model
    add, grad = Sensitivity.add, torch.autograd.grad
    alive, held, shapes = weakref.WeakKeyDictionary(), [], set()

    def watched_add(self, *tensors):
        add(self, *tensors)
        alive[self.gram] = self.weight.name
        held.append({name.split(".")[2] for name in alive.values() if ".layers." in name})

    def watched_grad(*arguments, **keywords):
        gradients = grad(*arguments, **keywords)
        shapes.update(gradient.shape for gradient in gradients if gradient is not None)
        return gradients

    monkeypatch.setattr(Sensitivity, "add", watched_add)
    monkeypatch.setattr(torch.autograd, "grad", watched_grad)
    weights = compressible(model)
    found = estimate_sensitivities(model, weights, [tiny.batch(rows=2, length=16)])
    assert len(list(map(operator.attrgetter("weight"), found))) == len(weights)
    assert set.union(*held) == set(map(str, range(families.LAYERS)))
    assert max(map(len, held)) == 1
    assert shapes.isdisjoint(weight.parameter.shape for weight in weights if weight.is_embedding)


@pytest.mark.parametrize("tokens", [80, 400])
def test_regression_does_not_fit_noise_as_least_squares_does(tokens):
    x, y = torch.randn(tokens, 100), torch.randn(tokens, 64)
    assert regress([(x, y)])[0].norm() < 0.15 * (torch.linalg.pinv(x) @ y).norm()


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["own", "gpt2", "qwen2"])
@pytest.mark.parametrize(
    "method",
    # With refitting, a tied embedding is quantized after the blocks, so they cannot make up for it.
    [{"kind": "gptq", "bits": 4, "embeddings": False}, {"kind": "structured", "layers": 0.5}],
    ids=lambda method: method["kind"],
)
def test_refitting_stays_nearer_the_original_on_fresh_tokens(family, method):
    original, distances = tiny.model(family), []
    fresh = torch.randint(1, 4, (8, 100)).cumsum(1) % original.vocab_size
    for refit in (True, False):
        changed = training.compress(copy.deepcopy(original), method | {"refit": refit}, steps=0)
        distances.append(divergence(changed, original, fresh))
    assert distances[0] < 0.9 * distances[1]


@pytest.mark.parametrize("family", ["own", "gpt2", "llama"])
def test_the_estimated_sensitivity_of_each_matrix_is_near_the_real_one(family):
    """Under heavy damping there is no error feedback, so round-to-nearest can stand for GPTQ."""
    model, batch = tiny.model(family), tiny.batch(rows=24, length=32)
    weights = [
        candidate
        for candidate in weights_of(model).values()
        if candidate.parameter.ndim > 1 and not candidate.is_position_embedding
    ]
    found, ratios = {one.weight.name: one for one in estimate_sensitivities(model, weights, [batch])}, []
    for weight in weights:
        sensitivity = found[weight.name]
        energy = (
            torch.ones(weight.matrix.shape[1]) if sensitivity.hessian is None else sensitivity.hessian.diag()
        )
        sensitivity.hessian = None if sensitivity.hessian is None else energy.diag()
        quantized = copy.deepcopy(model)
        values = Q4_0.search(weight.matrix, Weighting.without_feedback(energy, 32)).values()
        quantized.get_parameter(weight.name).data.copy_(weight.shaped(values))
        ratios.append(sensitivity.costs([Q4_0], 0.0)[Q4_0] / divergence(quantized, model, batch.inputs))
    assert 0.8 < torch.tensor(ratios).median() < 1.25
    assert all(0.2 < ratio < 2 for ratio in ratios)  # Errors that attention sums over tokens are underrated.


@pytest.mark.parametrize("tokens", [128, 512])
def test_an_estimate_from_few_tokens_expects_no_more_of_error_feedback_than_other_text_gets(tokens):
    """As in a plan, the estimate sees a quarter of the tokens. Half of each text's energy is in its own topic."""
    model = tiny.model(ffn_width=512)
    weight = weights_of(model)["blocks.0.ffn.down.weight"]
    common = torch.randn(32, 512)

    def text(count):
        directions = torch.cat([common, torch.randn(32, 512)]) / 8
        return torch.randn(count, 64) @ directions + 0.5 * torch.randn(count, 512)

    seen, other = text(4 * tokens), text(4000)
    sensitivity, gradient = Sensitivity(weight, tokens=tokens), torch.ones(tokens, len(weight.matrix))
    sensitivity.add(seen[:tokens], torch.zeros(tokens, 512), gradient)
    statistics = Statistics(weight, [seen.T @ seen / len(seen)], [len(seen)])
    error = _quantize(statistics, Q4_0, 0.05, None, None).values() - weight.matrix
    real = (other @ error.T).square().sum(1).mean().item() / 2
    assert 0.95 < sensitivity.costs([Q4_0], 0.05)[Q4_0] / real < 1.5


@pytest.mark.parametrize("quiet", [0, 1])
def test_no_bits_go_to_a_block_that_hardly_matters(quiet):
    model = tiny.model()
    for layer in (model.blocks[quiet].attention.out, model.blocks[quiet].ffn.down):
        layer.weight.data *= 0.01
    matrices = {name: parameter for name, parameter in model.named_parameters() if parameter.ndim > 1}
    wanted = {name: Q4_0 if name.startswith(f"blocks.{quiet}") else Q8_0 for name in matrices}
    size = sum(wanted[name].byte_cost(*matrix.shape) for name, matrix in matrices.items())
    training.compress(model, {"kind": "gptq", "size": size, "choices": ["q4_0", "q8_0"]}, steps=0)
    assert {name: quantized.format for name, quantized in record_of(model).quantized.items()} == wanted


@pytest.mark.parametrize("together", [True, False])
def test_layers_that_read_one_input_can_share_a_format(together):
    method = {"kind": "gptq", "size": "15kB", "choices": ["q4_0", "q8_0"], "together": together}
    quantized = record_of(training.compress(tiny.model(), method, steps=0)).quantized
    kinds = [
        {quantized[f"blocks.{block}.{name}.weight"].format for name in group}
        for block in (0, 1)
        for group in (("attention.query", "attention.key", "attention.value"), ("ffn.gate", "ffn.up"))
    ]
    assert all(len(kind) == 1 for kind in kinds) == together
    assert set.union(*kinds) == {Q4_0, Q8_0}


def test_a_size_keeps_pruned_zeros_and_fixed_formats(tmp_path):
    """No format fits the FFN's 40 channels."""
    bundle = tiny.bundle(ffn_width=40)
    method = {"kind": "gptq", "size": "16kB", "per_tensor": {"embedding": "q5_1"}}
    training.compress(bundle.model, examples.PRUNE, method)
    loaded = parelm.load(bundle.save(tmp_path / "model")).model
    record = record_of(loaded)
    assert loaded.head.weight is loaded.embedding.weight
    assert record.quantized["embedding.weight"].format.name == "q5_1"
    assert record.masks.keys() - record.quantized.keys() == {f"blocks.{at}.ffn.down.weight" for at in (0, 1)}
    assert not any(loaded.get_parameter(name)[~mask].any() for name, mask in record.masks.items())


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"size": 100}, "take at least"), ({"size": "1MB", "bits": 4}, "chooses the formats")],
)
def test_a_size_that_cannot_be_used_is_refused_before_training(settings, message, text, tmp_path):
    with pytest.raises(UserError, match=message):
        parelm.train(
            tiny.recipe({"steps": 0, "methods": [{"kind": "gptq", **settings}]}), data=text, out=tmp_path
        )
    assert not (tmp_path / "metrics.jsonl").exists()


@given(st.lists(st.tuples(st.integers(1, 9), st.floats(0.1, 100)), min_size=1, max_size=5), st.floats(0, 1))
def test_allocation_fits_and_is_near_the_best_of_all_combinations(tensors, spare):
    options = {
        str(index): {bits: Option(size * bits, weight / 4**bits) for bits in (4, 5, 6, 8)}
        for index, (size, weight) in enumerate(tensors)
    }
    budget = int((4 + 4 * spare) * sum(size for size, _ in tensors))

    def total(chosen):
        return Option(*map(sum, zip(*chosen, strict=True)))

    every = map(total, itertools.product(*(choices.values() for choices in options.values())))
    found = total(options[name][bits] for name, bits in allocate(options, budget).items())
    assert found.bytes <= budget
    assert found.cost <= 1.5 * min(allocation.cost for allocation in every if allocation.bytes <= budget)


@given(
    st.lists(st.tuples(st.integers(1, 9), st.floats(0.1, 100)), min_size=1, max_size=5), st.floats(0.01, 0.99)
)
def test_allocation_stops_at_a_cost_that_is_low_enough(tensors, share):
    options = {
        str(index): {bits: Option(size * bits, weight / 4**bits) for bits in (4, 5, 6, 8)}
        for index, (size, weight) in enumerate(tensors)
    }
    enough = share * sum(choices[4].cost for choices in options.values())
    chosen = [options[name][bits] for name, bits in allocate(options, 10**6, enough).items()]
    every = itertools.product(*(choices.values() for choices in options.values()))
    least = min(sum(one.bytes for one in all_) for all_ in every if sum(one.cost for one in all_) <= enough)
    assert sum(one.cost for one in chosen) <= enough
    assert sum(one.bytes for one in chosen) <= 1.25 * least


@torch.no_grad()
def test_inputs_whose_sum_would_overflow_float16_rule_out_the_formats_with_an_offset():
    model = tiny.model("qwen2").eval()
    ffn, formats = model.model.layers[0].mlp, [GGUF_FORMATS[name] for name in ("q4_0", "q4_1", "q5_1")]
    ffn.up_proj.weight[0] *= 1e5
    ffn.down_proj.weight[:, 0] *= 1e-5
    weights = [weight for weight in weights_of(model).values() if weight.is_compressible]
    ruled_out = {
        (sensitivity.weight.name, number_format.name)
        for sensitivity in estimate_sensitivities(model, weights, [tiny.batch()])
        for number_format, cost in sensitivity.costs(formats, 0.05).items()
        if cost == math.inf
    }
    assert ruled_out == {("model.layers.0.mlp.down_proj.weight", name) for name in ("q4_1", "q5_1")}


@pytest.mark.parametrize("outputs", [8, 600])
@pytest.mark.parametrize("inputs", [40, 2100], ids=["fitted", "too wide to fit"])
def test_a_branch_that_has_only_lost_gain_gets_it_back_from_few_tokens(inputs, outputs):
    x, matrix = torch.randn(30, inputs), torch.randn(outputs, inputs)
    change, _ = ridge_regress([(x, 0.2 * x @ matrix.T)], matrix, 30)
    assert (change - 0.2 * matrix).norm() < 0.03 * (0.2 * matrix).norm()


def test_ridge_regression_toward_a_matrix_is_least_squares_from_its_best_multiple():
    x, y, matrix = torch.randn(400, 40), torch.randn(400, 8), torch.randn(8, 40)
    y += 0.3 * (own := x @ matrix.T)
    start = (own * y).sum() / own.square().sum() * matrix
    prior = (8 * 40 * x.square().mean(0)).sqrt().diag()
    wanted = torch.linalg.lstsq(torch.cat([x, prior]), torch.cat([y, prior @ start.T])).solution.T
    assert torch.allclose(ridge_regress([(x, y)], matrix, 400)[0], wanted, atol=1e-3)
