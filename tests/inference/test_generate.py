from collections import Counter

import pytest
import torch

import parelm
from parelm.evaluation.speed import TokensPerSecond
from parelm.inference.generate import Sampling, generate_ids, generate_text, sample
from parelm.runtimes.pytorch import TorchRuntime

from support import tiny


@pytest.mark.slow
@pytest.mark.parametrize("family", ["own", "gpt2"])
def test_greedy_decoding_equals_recomputing_everything(family):
    bundle = tiny.bundle(family)
    ids = bundle.tokenizer.encode("The cat")
    made = list(generate_ids(TorchRuntime(bundle), "The cat", Sampling(max_tokens=15, temperature=0)))
    for _ in range(15):
        ids.append(int(bundle.model.next_log_probs(bundle.model(torch.tensor([ids]))).argmax()))
    assert made == ids[-15:]


def test_generation_goes_on_past_the_last_position():
    bundle = tiny.bundle("gpt2", n_positions=16)
    assert len(list(generate_ids(TorchRuntime(bundle), "", Sampling(max_tokens=50, top_k=3, seed=0)))) == 50


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.25 / 0.365, 0.09 / 0.365, 0.0225 / 0.365, 0.0025 / 0.365]),
        ({"temperature": 1, "top_k": 2}, [0.625, 0.375, 0, 0]),
        ({"temperature": 1, "top_p": 0.9}, [0.5 / 0.95, 0.3 / 0.95, 0.15 / 0.95, 0]),
        ({"temperature": 1, "repetition_penalty": 2}, [1 / 3, 0.4, 0.2, 0.05 / 0.75]),
    ],
)
def test_sampling_follows_its_distribution(options, expected):
    logits, generator = torch.tensor([0.5, 0.3, 0.15, 0.05]).log(), torch.Generator().manual_seed(0)
    sampling = Sampling(**options)
    counts = Counter(sample(logits, sampling, [0, 0], generator) for _ in range(4000))
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize("top_k", [0, 1, 7, 40, 10**12])
def test_a_seed_draws_the_token_that_pytorch_would(top_k):
    for seed, logits in enumerate(torch.randn(30, 1003)):
        best, tokens = logits.topk(min(top_k or 1003, 1003))
        ours, theirs = (torch.Generator().manual_seed(seed) for _ in range(2))
        expected = tokens[torch.multinomial((best / 0.8).softmax(0), 1, generator=theirs)]
        assert sample(logits, Sampling(top_k=top_k), [], ours) == expected


@pytest.mark.parametrize("temperature", [0, 1])
def test_predictions_that_are_not_finite_fail_the_work(temperature):
    with pytest.raises(parelm.RunError, match="not finite"):
        sample(torch.full((50,), torch.nan), Sampling(temperature=temperature), [], torch.Generator())


def test_streaming_waits_for_whole_characters_and_ends_at_the_end_of_text(monkeypatch):
    runtime = TorchRuntime(tiny.bundle(kind="byte"))
    script = iter([*"é🙂!".encode(), 256, 65])
    monkeypatch.setattr(runtime, "feed", lambda _: torch.eye(257)[next(script)])
    assert list(generate_text(runtime, "", Sampling(temperature=0))) == ["é", "🙂", "!"]


def test_a_seed_repeats_the_text(trained):
    first, again, other = (parelm.generate(trained, "The", seed=seed, max_tokens=30) for seed in (1, 1, 2))
    assert first == again != other


def test_a_slowdown_is_called_a_slowdown():
    before = TokensPerSecond.of([95, 100, 105])
    assert TokensPerSecond.of([45, 50, 55]).against(before) == "2.0x slower"
    assert TokensPerSecond.of([290, 300, 310]).against(before) == "3.0x faster"
    assert TokensPerSecond.of([104, 120, 130]).against(before) == "no clear change"


def test_an_encoder_decoder_refuses_a_prompt_that_it_would_cut():
    with pytest.raises(parelm.UserError, match=r"longer than the \d+ tokens that the model reads"):
        parelm.generate(tiny.bundle("encoder_decoder"), tiny.story(60))
