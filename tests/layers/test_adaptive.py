import pytest
import torch

from parelm.layers import adaptive

from support import tiny


@pytest.fixture(params=["micronet", "sru"], ids=["untied-projections", "tied-projections"])
def vocabulary(request):
    return tiny.model(request.param).vocabulary


def test_probabilities_sum_to_one_and_follow_the_formula(vocabulary):
    hidden = torch.randn(16)
    probs, (head, first, _) = vocabulary.log_probs(hidden).exp(), vocabulary.parts
    assert probs.sum().item() == pytest.approx(1)
    choices = torch.cat([head.table.weight @ hidden + head.bias, vocabulary.chooser(hidden)]).softmax(0)
    narrowed = (first.widen.weight.T if first.narrow is None else first.narrow.weight) @ hidden
    assert torch.allclose(probs[:10], choices[:10])
    assert torch.allclose(probs[10:30], choices[-1] * (first.table.weight @ narrowed + first.bias).softmax(0))


def test_embeddings_are_projected_and_scaled(vocabulary):
    head, _, last = vocabulary.parts
    expected = torch.stack([head.table.weight[9], last.widen.weight @ last.table.weight[0]]) * 4
    assert torch.allclose(vocabulary.embed(torch.tensor([[9, 30]]))[0], expected, atol=1e-6)


@pytest.mark.parametrize("most_held", [1 << 24, 50])
def test_the_target_path_equals_a_gather(vocabulary, most_held, monkeypatch):
    monkeypatch.setattr(adaptive, "_MOST_HELD_LOGITS", most_held)
    hidden, ids = torch.randn(30, 16, requires_grad=True), torch.randint(50, (30, 2))
    pair = vocabulary.selected_log_probs(hidden, ids), vocabulary.log_probs(hidden).gather(1, ids)
    actual, expected = ([output, *torch.autograd.grad(output.sum(), hidden)] for output in pair)
    torch.testing.assert_close(actual, expected)


def test_a_tail_without_targets_is_not_evaluated(vocabulary):
    vocabulary.parts[2].bias.data.fill_(torch.nan)
    assert vocabulary.selected_log_probs(torch.randn(2, 16), torch.tensor([[3], [29]])).isfinite().all()


@pytest.mark.parametrize("k", [1, 4, 10, 25])
@torch.no_grad()
def test_the_likeliest_words_equal_a_ranking_of_all(vocabulary, k):
    hidden = 8 * torch.randn(200, 16)
    (best, ids), expected = vocabulary.likeliest(hidden, k), vocabulary.log_probs(hidden).topk(k)
    assert torch.equal(ids, expected.indices)
    assert torch.allclose(best, expected.values)
    assert (ids >= 10).any()


def test_no_cutoffs_give_an_ordinary_tied_softmax():
    model, hidden = tiny.model("micronet", cutoffs=[], cluster_widths=None), torch.randn(3, 16)
    weight, bias = model.linear_head()
    assert torch.allclose(model.log_probs(hidden), (hidden @ weight.T + bias).log_softmax(1), atol=1e-6)
    assert torch.equal(model.vocabulary.embed(torch.arange(50)), 4 * weight)


def test_a_ratio_sets_widths_and_a_small_vocabulary_drops_clusters():
    vocabulary = tiny.model("micronet", vocab_size=25, cluster_widths=None).vocabulary
    assert [tuple(part.table.weight.shape) for part in vocabulary.parts] == [(10, 16), (15, 4)]
