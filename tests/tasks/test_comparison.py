"""`compare`, against calculations in transformers and other libraries."""

import json
import math

import numpy as np
import onnx
import pytest
import torch
from typer.testing import CliRunner

import parelm
from parelm.cli.main import app
from parelm.core.errors import UserError
from parelm.runtimes.opening import open_runtime
from parelm.tasks.kl import Divergences

from support import chats, encoders, families, tiny


@pytest.fixture
def pair(tmp_path):
    """Two checkpoints, and their networks."""
    source, network = families.checkpoint(tmp_path / "original")
    other = families.network("llama", tiny.tokenizer())
    with torch.no_grad():
        other.model.norm.weight *= 1.5
    return (source, families.saved(tmp_path / "other", other, tiny.tokenizer())), (network, other)


def test_scores_and_divergences_are_those_of_transformers(pair):
    texts, tokenizer = [tiny.story(2, seed).strip() for seed in range(6)], tiny.tokenizer()
    original, other = parelm.compare(*pair[0], data=texts, speed=False).models
    rows = [torch.tensor([tokenizer.start_id, *tokenizer.encode(text)]) for text in texts]
    wanted, found = (torch.cat([families.log_probs_of(one, ids[:-1]) for ids in rows]) for one in pair[1])
    nats, targets = (wanted.exp() * (wanted - found)).sum(1).numpy(), torch.cat([ids[1:] for ids in rows])
    bits = -float(found.gather(1, targets[:, None]).sum()) / math.log(2) / len("".join(texts).encode())
    assert "divergence" not in original
    assert other["scores"]["bits_per_byte"] == pytest.approx(bits, rel=1e-4)
    assert other["divergence"]["nats"] == pytest.approx(nats.mean(), rel=1e-3)
    assert other["divergence"]["percentile_99"] == pytest.approx(np.percentile(nats, 99), rel=1e-3)
    assert other["divergence"]["same_top_token"] == pytest.approx(
        float((wanted.argmax(1) == found.argmax(1)).float().mean())
    )


def test_the_standard_error_is_the_spread_of_samples_of_passages():
    def summary():
        divergences = Divergences()
        for _ in range(20):
            logits = torch.randn(30, 5)
            divergences.add(
                logits.log_softmax(1), (logits + torch.rand(()) * torch.randn(30, 5)).log_softmax(1)
            )
        return divergences.summary()

    found = [summary() for _ in range(150)]
    assert np.mean([one.standard_error for one in found]) == pytest.approx(
        np.std([one.nats for one in found]), rel=0.15
    )


def test_another_vocabulary_is_compared_in_bits_per_byte_on_the_same_bytes(pair, text, tmp_path):
    other = tiny.bundle(kind="byte").save(tmp_path / "bytes")
    result = CliRunner().invoke(
        app, ["compare", str(pair[0][0]), str(other), "--data", str(text), "--no-speed"]
    )
    assert "has another vocabulary" in result.stdout
    ours, theirs = (row["scores"] for row in parelm.compare(pair[0][0], other, data=text, speed=False).models)
    sizes = [row["loss"] * row["tokens"] / math.log(2) / row["bits_per_byte"] for row in (ours, theirs)]
    assert sizes == pytest.approx([theirs["tokens"]] * 2)


@pytest.mark.llama
def test_any_mix_of_runtimes_gives_a_table_json_and_a_page(tmp_path):
    source, data = chats.checkpoint(tmp_path / "<b>"), chats.write(tmp_path / "chats.jsonl", chats.records(6))
    files = [
        parelm.export(source, tmp_path / name, format=name[-4:], weights=name[:-5]).path
        for name in ("f16.gguf", "q4_0.gguf", "f32.onnx")
    ]
    command = ["compare", str(source), *files, "--data", str(data), "--out", str(tmp_path / "page.html")]
    found = json.loads(CliRunner().invoke(app, [*command, "--json"], catch_exceptions=False).stdout)
    floats, quantized, in_onnx = (row["divergence"]["nats"] for row in found["models"][1:])
    assert max(floats, in_onnx) < 0.01 * quantized
    assert found["models"][0]["scores"]["loss"] == pytest.approx(parelm.evaluate(source, data).loss, rel=1e-4)
    assert found["answers"][0]["prompt"] in chats.ANSWERS
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "<b>" not in page
    assert page.count("<li>In ") == 1  # Only two of them share a runtime.


class Cached(torch.nn.Module):
    """As other tools export a causal model."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, input_ids, attention_mask, position_ids, key, value):
        hidden = self.network.model.embed_tokens(input_ids)
        keys = torch.cat([key, (hidden + position_ids[..., None])[:, None]], 2)
        means = (
            keys[:, 0].cumsum(1)[:, -input_ids.shape[1] :]
            / attention_mask.cumsum(1)[:, -input_ids.shape[1] :, None]
        )
        return self.network.lm_head(means.sin()), keys, torch.cat([value, hidden[:, None]], 2)


def test_another_tools_onnx_file_runs_on_its_cache_with_the_tokenizer_beside_it(pair, text, tmp_path):
    (source, _), (network, _) = pair
    model, ids, past = (
        Cached(network),
        families.probe(9)[None],
        torch.zeros(1, 1, 0, network.config.hidden_size),
    )
    cache = [f"{kind}.0.{part}" for kind in ("past_key_values", "present") for part in ("key", "value")]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": torch.arange(9)[None]}
    (path := source / "onnx/model.onnx").parent.mkdir()
    torch.onnx.export(
        model,
        (*inputs.values(), past, past.clone()),
        path,
        input_names=[*inputs, *cache[:2]],
        output_names=["logits", *cache[2:]],
        dynamic_axes={name: {1: name} for name in inputs} | {name: {2: "past"} for name in cache[:2]},
        dynamo=False,
    )
    runtime = open_runtime(path)
    runtime.reset(9)
    runtime.feed(ids[0, :8].tolist())
    assert torch.allclose(
        runtime.feed(ids[0, 8:].tolist()), model(*inputs.values(), past, past)[0][0, -1], atol=1e-4
    )
    assert parelm.compare(source, path, data=text, speed=False).models[1]["divergence"]["nats"] > 0.01


def test_another_tools_classifier_takes_the_originals_tokenizer_and_needs_no_labels(tmp_path, caplog):
    source, path = encoders.checkpoint(tmp_path / "source", "classes"), tmp_path / "theirs.onnx"
    parelm.export(source, path, format="onnx", weights="f32")
    graph = onnx.load(path)
    del graph.metadata_props[:]
    onnx.save(graph, path)
    _, row = parelm.compare(source, path, data=encoders.sentences(), speed=False).models
    assert (row["divergence"]["same_top_token"], "scores" in row) == (1, False)
    assert "original's tokenizer" in caplog.text
    with pytest.raises(UserError, match="parelm compare ORIGINAL FILE"):
        parelm.evaluate(path, encoders.sentences())


def test_what_cannot_be_compared_is_refused(pair, text, tmp_path):
    with pytest.raises(UserError, match="at least two models"):
        parelm.compare(pair[0][0], data=text)
    with pytest.raises(UserError, match=r"Write it to notes\.html"):
        parelm.compare(*pair[0], data=text, out=tmp_path / "notes.txt")
    with pytest.raises(UserError, match="Compare models of one task"):
        parelm.compare(pair[0][0], tiny.bundle("bert").save(tmp_path / "bert"), data=text)
