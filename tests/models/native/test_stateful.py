import pytest
import torch

import parelm
from parelm.evaluation.micronet_score import challenge_score, micronet_score
from parelm.layers.attention.relative import RelativeAttention, sinusoids
from parelm.layers.attention.window import WindowAttention
from parelm.models.weights import count_parameters
from parelm.recipes.loading import load_recipe

from support import tiny, training


@pytest.mark.parametrize("length", [1, 3, 4, 11])
def test_window_attention_equals_a_loop(length):
    attention, x = tiny.scramble(WindowAttention(10, 2, 3, window=4)), 3 * torch.randn(length, 10)
    q, k, v = attention.qkv(x).view(length, 3, 2, 3).unbind(1)
    mixed = torch.zeros(length, 2, 3)
    for i in range(length):
        for head in range(2):
            seen = range(max(0, i - 4), i + 1)
            scores = (
                torch.stack([q[i, head] @ (k[j, head] + attention.distances[i - j]) for j in seen]) / 3**0.5
            )
            mixed[i, head] = scores.softmax(0) @ v[list(seen), head]
    assert torch.allclose(attention(x[None], None)[0][0], attention.out(mixed.flatten(1)), atol=1e-5)


@pytest.mark.parametrize(("memory", "length"), [(0, 1), (0, 5), (4, 1), (4, 3)])
def test_relative_attention_equals_a_loop(memory, length):
    attention, total = tiny.scramble(RelativeAttention(8, 2)), memory + length
    x = 3 * torch.randn(total, 8)
    q, (k, v) = attention.query(x), attention.key_value(x).chunk(2, 1)
    mixed = torch.zeros(total, 8)
    for i in range(memory, total):
        for head in (slice(4), slice(4, 8)):
            scores = []
            for j in range(i + 1):
                angles = (i - j) / 10_000 ** (torch.arange(4) / 4)
                r = attention.position(torch.cat([angles.sin(), angles.cos()]))
                scores.append(
                    (q[i] + attention.content_bias)[head] @ k[j, head]
                    + (q[i] + attention.position_bias)[head] @ r[head]
                )
            mixed[i, head] = (torch.stack(scores) / 2).softmax(0) @ v[: i + 1, head]
    actual = attention(x[None], length, sinusoids(total, 8, x.device))[0]
    assert torch.allclose(actual, attention.out(mixed[memory:]), atol=1e-5)


@pytest.mark.parametrize("family", tiny.STATEFUL)
@pytest.mark.parametrize("sizes", [[10, 10], [1, 2, 9, 3, 5]])
def test_losses_do_not_depend_on_how_the_text_is_chunked(family, sizes):
    model, batch = tiny.model(family, cache={"size": 7}), tiny.batch(length=20)
    assert torch.allclose(
        tiny.chunked_log_probs(model, batch, sizes), tiny.chunked_log_probs(model, batch, [20]), atol=1e-4
    )


def test_scoring_carries_state(text):
    bundle = tiny.bundle("micronet", cache={"size": 50})
    short, long = (
        parelm.evaluate(bundle, text, context=context, max_tokens=200).loss for context in (7, 500)
    )
    assert short == pytest.approx(long, rel=1e-5)


def test_micronet_sees_exactly_layers_times_window_back():
    model, ids = tiny.model("micronet"), tiny.batch(rows=1, length=12).inputs
    changed = torch.cat([(ids[:, :1] + 1) % 50, ids[:, 1:]], 1)
    differs = (model(ids).hidden != model(changed).hidden).any(2)[0]
    assert differs.tolist() == [True] * 9 + [False] * 3


def test_transformer_xl_remembers_only_its_memory():
    model = tiny.model("transformer_xl", memory=5)
    layers, _ = model(tiny.batch().inputs, remember=True).state
    assert [tuple(memory.shape) for memory in layers] == [(4, 5, 16)] * 2


@pytest.mark.parametrize(("sampling", "carried"), [("contiguous", [0, 1, 1, 0, 1]), ("random", [0] * 5)])
def test_state_is_carried_detached_and_only_along_contiguous_text(sampling, carried):
    model, states = tiny.model("sru"), []
    model.register_forward_pre_hook(lambda _, arguments: states.append(arguments[1]))
    list(training.trainer(model, sampling=sampling, batch_size=50, steps=5).steps())
    assert [state is not None for state in states] == carried
    assert not any(cell.requires_grad for state in filter(None, states) for cell in state[0])


def test_the_full_student_has_its_published_size_and_work():
    with torch.device("meta"):
        stage = load_recipe("micronet-full").stages[1]
        model = stage.model.build(267_735)
    norms = sum(
        parameter.numel() for name, parameter in model.named_parameters() if "norm" in name or "cache" in name
    )
    assert count_parameters(model) - norms == 8_296_021
    model.cache.size = torch.tensor(2000)
    assert round(micronet_score(model).operations / 1e6) == 18
    assert round(challenge_score(1_757_392, 8.8e6), 4) == 0.0387


def test_size_counts_values_at_their_bits_masks_and_scales():
    model = tiny.model("micronet")
    dense = micronet_score(model)
    only = {"targets": "blocks.0.ffn.up.weight"}
    training.compress(
        model,
        {"kind": "gradual_magnitude", "sparsity": 0.25, **only},
        {"kind": "range_qat", "bits": 9, **only},
    )
    assert dense.size == count_parameters(model)
    assert micronet_score(model).size == dense.size - 768 + 576 * 9 / 32 + 768 / 32 + 1
    assert micronet_score(model).operations == dense.operations - 2 * 192
