import pytest
import torch

from parelm.layers import cache as module
from parelm.layers.cache import Recall
from parelm.models.native.adaptive import CacheConfig

from support import tiny, training


def cached(size=5, theta=0.4, share=0.3):
    model = tiny.model("micronet", vocab_size=12, cache={"size": size})
    model.cache.assign(theta, share)
    return model


@pytest.mark.parametrize("sizes", [[14], [1, 6, 1, 6]])
@pytest.mark.parametrize("rows", [1, 3])
@torch.no_grad()
def test_the_mixture_equals_a_loop(sizes, rows, monkeypatch):
    monkeypatch.setattr(module, "_QUERY_CHUNK", 4)
    model, batch = cached(), tiny.batch(rows, 14, 12)
    actual = tiny.chunked_log_probs(model, batch, sizes).exp()
    for row in range(rows):  # Each alone, so that a row reading another's cache would show.
        hidden, targets = model(batch.inputs[row : row + 1]).hidden[0], batch.targets[row]
        plain = model.log_probs(hidden).exp()
        # An empty cache takes nothing.
        assert actual[row, 0].item() == pytest.approx(plain[0, targets[0]].item(), rel=1e-4)
        for i in range(1, 14):
            window = slice(max(0, i - 5), i)
            recalled = ((0.4 * hidden[window] @ hidden[i]).softmax(0) * (targets[window] == targets[i])).sum()
            assert actual[row, i].item() == pytest.approx(
                (0.7 * plain[i, targets[i]] + 0.3 * recalled).item(), rel=1e-3
            )


@pytest.mark.parametrize("length", [1, 9])
@torch.no_grad()
def test_the_next_word_has_one_distribution_whatever_the_target(length):
    model, batch = cached(), tiny.batch(1, length, 12)
    output = model(batch.inputs)
    by_target = [
        model.target_log_probs(output, torch.cat([batch.targets[:, :-1], torch.tensor([[word]])], 1))[0, -1]
        for word in range(12)
    ]
    assert torch.allclose(torch.stack(by_target), model.next_log_probs(output)[0], atol=1e-5)
    assert torch.stack(by_target).exp().sum().item() == pytest.approx(1)


def test_no_share_gives_the_plain_model():
    model, batch = cached(share=1e-12), tiny.batch(vocab_size=12)
    output = model(batch.inputs)
    plain = model.log_probs(output.hidden).gather(2, batch.targets[..., None])[..., 0]
    assert torch.allclose(model.target_log_probs(output, batch.targets), plain, atol=1e-5)


def test_no_sharpness_gives_the_frequency_in_the_window():
    recall = Recall(torch.randn(1, 7, 16), torch.tensor([[7, 7, 7, 1, 7, 2, 3]]))
    assert cached().cache.target_probs(
        recall, torch.tensor([[7]]), torch.tensor(0.0)
    ).item() == pytest.approx(2 / 5)


def test_keys_of_the_current_window_get_gradient_and_carried_ones_do_not():
    cache, hidden = cached().cache, torch.randn(1, 4, 16, requires_grad=True)
    recall = cache.recall(hidden, torch.tensor([[0, 1, 2, 3]]), None)
    last = cache.target_probs(recall, torch.tensor([[1]]), cache.theta)
    assert torch.autograd.grad(last.sum(), hidden)[0][0, :3].all()
    assert not cache.carried(recall)[0].requires_grad


def test_theta_and_lambda_start_as_published_and_are_learned():
    model = tiny.model("micronet", vocab_size=12)
    model.add_cache(CacheConfig())
    before = model.metrics()
    assert before == pytest.approx({"cache/theta": 0.016, "cache/lambda": 0.07})
    training.compress(model, steps=40)
    assert all(model.metrics()[name] != pytest.approx(before[name]) for name in before)
