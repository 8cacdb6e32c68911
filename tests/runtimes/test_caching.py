import math

import pytest
import torch

import parelm
from parelm.core.errors import UserError
from parelm.runtimes.caching import CachingConfig, CachingRuntime

from support import tiny

CONFIG = CachingConfig(size=10, theta=3, share=0.3)


@torch.no_grad()
def test_the_scores_are_those_of_a_naive_loop_across_windows():
    bundle, text = tiny.bundle("llama"), "The cat sees the town. " * 5
    ids, model = torch.tensor(bundle.tokenizer.encode(text)), bundle.model
    hidden = torch.cat([model(window[None]).hidden[0] for window in ids[:-1].split(8)])
    keys, probs = CachingRuntime(bundle, CONFIG, True)._keys(hidden), model.log_probs(hidden).exp()
    nats = -math.log(probs[0, ids[1]])
    for at in range(1, len(hidden)):
        earlier = range(max(0, at - 10), at)
        weights = torch.stack([3 * keys[at] @ keys[before] for before in earlier]).softmax(0)
        recalled = sum(
            weight for weight, before in zip(weights, earlier, strict=True) if ids[before + 1] == ids[at + 1]
        )
        nats -= math.log(0.7 * probs[at, ids[at + 1]] + 0.3 * recalled)
    scores = parelm.evaluate(bundle, [text], context=8, cache=CONFIG.model_dump())
    assert scores.loss == pytest.approx(nats / len(hidden), rel=1e-4)
    assert scores.loss < parelm.evaluate(bundle, [text], context=8).loss


def test_with_nearly_all_the_say_it_writes_what_followed_before():
    cache = {"size": 100, "share": 0.99}
    written = parelm.generate(tiny.bundle("llama"), " cat" * 9, cache=cache, max_tokens=4, temperature=0)
    assert written == " cat" * (4 // len(tiny.tokenizer().encode(" cat")))


def test_a_model_with_no_next_token_is_refused():
    with pytest.raises(UserError, match="causal model's hidden states"):
        parelm.evaluate(tiny.bundle("encoder"), ["The cat sees the town."], cache=10)
