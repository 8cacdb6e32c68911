import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import parelm
from parelm.compression.calibration.base import CalibratedConfig
from parelm.core.errors import UserError
from parelm.evaluation.perplexity import sliding_windows
from parelm.runtimes.pytorch import TorchRuntime

from support import foreign_tokenizers as foreign
from support import tiny


@given(st.integers(2, 90), st.integers(1, 20), st.data())
def test_each_token_after_the_first_is_scored_once(tokens, context, data):
    windows = list(sliding_windows(tokens, context, data.draw(st.integers(1, context))))
    assert [at + 1 for start, stop, seen in windows for at in range(start + seen, stop)] == list(
        range(1, tokens)
    )
    assert all(start >= 0 and stop - start <= context for start, stop, _ in windows)


def nats(bundle, history, token):
    with torch.no_grad():
        return -float(bundle.model.next_log_probs(bundle.model(torch.tensor([history])))[0, token])


@pytest.mark.parametrize(("stride", "batch_size"), [(8, None), (8, 1), (3, 4), (1, 100)])
def test_the_total_equals_a_naive_loop(text, stride, batch_size):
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


def expecting_a_begin_token():
    tokenizer = foreign.byte_level(begin="<|start|>")
    return parelm.Bundle(tiny.model("own", tokenizer.vocab_size), tokenizer, 16)


@pytest.mark.parametrize("runtime", ["torch", "onnx", pytest.param("gguf", marks=pytest.mark.llama)])
def test_each_window_starts_with_the_begin_token_of_a_model_that_expects_one(runtime, text, tmp_path):
    bundle = model = expecting_a_begin_token()
    if runtime != "torch":
        model = parelm.export(bundle, tmp_path / f"a.{runtime}", format=runtime, weights="f32").path
    begin = bundle.tokenizer.bos_id
    ids = [begin, *bundle.tokenizer.encode(text.read_text("utf-8"))][:30]
    for options, starts in (
        ({}, {at: (at - 1) // 8 * 8 for at in range(1, 30)}),
        ({"stride": 3}, {at: max(0, math.ceil((at - 8) / 3)) * 3 for at in range(1, 30)}),
        ({"separate_windows": True}, {at: at // 8 * 8 for at in range(30) if at % 8}),
    ):
        expected = [nats(bundle, [begin, *ids[start + 1 : at]], ids[at]) for at, start in starts.items()]
        scores = parelm.evaluate(model, text, context=8, max_tokens=30, **options)
        assert (scores.tokens, scores.loss) == (
            len(starts),
            pytest.approx(sum(expected) / len(starts), rel=2e-4),
        )


@pytest.fixture
def short_documents(tmp_path):
    path = tmp_path / "short.jsonl"
    path.write_text("\n".join(json.dumps("q" * (1 + number % 5)) for number in range(120)))
    return path


@pytest.mark.parametrize(("context", "stride"), [(1, 1), (2, 2), (4, 4), (5, 2)])
def test_no_window_gets_a_second_begin_token_and_no_token_is_skipped(
    context, stride, short_documents, monkeypatch
):
    bundle, rows = expecting_a_begin_token(), []

    def losses(_, inputs, targets, state):
        rows.extend(inputs.tolist())
        return targets.float(), None  # So that the total tells which tokens were scored.

    monkeypatch.setattr(TorchRuntime, "losses", losses)
    scores = parelm.evaluate(bundle, short_documents, context=context, stride=stride)
    tokenizer, begin = bundle.tokenizer, bundle.tokenizer.bos_id
    ids = tokenizer.encode("<|endoftext|><|start|>".join("q" * (1 + number % 5) for number in range(120)))
    assert (scores.tokens, scores.loss) == (len(ids), pytest.approx(sum(ids) / len(ids)))
    assert all(row[0] == begin and row[1:2] != [begin] and len(row) <= context for row in rows)


def test_calibration_and_the_reports_divergence_read_one_begin_token_first(
    short_documents, tmp_path, monkeypatch
):
    bundle, windows, batches = expecting_a_begin_token(), [], []
    read, draw = TorchRuntime.last_logits, CalibratedConfig.batches
    monkeypatch.setattr(
        TorchRuntime, "last_logits", lambda self, ids, count: windows.append(ids) or read(self, ids, count)
    )
    monkeypatch.setattr(
        CalibratedConfig, "batches", lambda *args: batches.extend(drawn := draw(*args)) or drawn
    )
    methods = [{"kind": "gptq", "tokens": 1024}]
    recipe = tiny.recipe(model=str(bundle.save(tmp_path / "model")), steps=0, methods=methods)
    parelm.train(recipe, data=short_documents, out=tmp_path / "run")
    rows, begin = torch.cat([batch.inputs for batch in batches]).tolist(), bundle.tokenizer.bos_id
    assert min(len(windows), len(rows)) > 1
    assert all(row[0] == begin != row[1] for row in [*windows, *rows])
