import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import parelm
from parelm.core.errors import UserError
from parelm.evaluation.perplexity import sliding_windows

from support import tiny


@given(st.integers(2, 90), st.integers(1, 20), st.data())
def test_each_token_after_the_first_is_scored_once(tokens, context, data):
    """Pitfall 26."""
    windows = list(sliding_windows(tokens, context, data.draw(st.integers(1, context))))
    assert [at + 1 for each in windows for at in range(each.start + each.seen, each.stop)] == list(
        range(1, tokens)
    )
    assert all(each.start >= 0 and each.stop - each.start <= context for each in windows)


def nats(bundle, history, token):
    with torch.no_grad():
        return -float(bundle.model.next_log_probs(bundle.model(torch.tensor([history])))[0, token])


@pytest.mark.parametrize(("stride", "batch_size"), [(8, None), (8, 1), (3, 4), (1, 100)])
def test_the_total_equals_a_naive_loop(text, stride, batch_size):
    """Pitfall 26."""
    bundle = tiny.bundle()
    ids = bundle.tokenizer.encode(text.read_text("utf-8"))[:45]
    starts = [max(0, math.ceil((at - 8) / stride)) * stride for at in range(45)]
    expected = sum(nats(bundle, ids[starts[at] : at], ids[at]) for at in range(1, 45))
    scores = parelm.evaluate(bundle, text, context=8, stride=stride, max_tokens=45, batch_size=batch_size)
    assert (scores.tokens, scores.context, scores.stride) == (44, 8, stride)
    assert scores.loss == pytest.approx(expected / 44, rel=1e-5)
    assert scores.perplexity == pytest.approx(math.exp(expected / 44), rel=1e-4)
    text_bytes = len(bundle.tokenizer.backend.decode(ids[1:]).encode())
    assert scores.bits_per_byte == pytest.approx(expected / math.log(2) / text_bytes, rel=1e-5)


def test_separate_windows_leave_each_first_token_out(text):
    bundle = tiny.bundle()
    ids = bundle.tokenizer.encode(text.read_text("utf-8"))[:20]
    expected = [nats(bundle, ids[at // 8 * 8 : at], ids[at]) for at in range(20) if at % 8]
    scores = parelm.evaluate(bundle, text, context=8, max_tokens=20, separate_windows=True)
    assert (scores.tokens, scores.loss) == (17, pytest.approx(sum(expected) / 17, rel=1e-5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 129}, "only 128 positions"),
        ({"context": 8, "stride": 9}, "skipped"),
        ({"max_tokens": 1}, "at least 2"),
    ],
)
def test_impossible_windows_are_refused(text, options, message):
    with pytest.raises(UserError, match=message):
        parelm.evaluate(tiny.bundle("gpt2"), text, **options)
