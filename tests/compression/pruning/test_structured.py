import copy
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import parelm
from parelm.compression.pruning.structured import choose_heads
from parelm.core.errors import UserError
from parelm.models.surgery.backbone import Backbone
from parelm.models.weights import count_parameters, dense_parts

from support import tiny, training

MODELS = {
    "multi-head": ("own", {"heads": 4, "kv_heads": 4}),
    "grouped": ("own", {"heads": 4, "kv_heads": 2}),
    "multi-query": ("own", {"heads": 4, "kv_heads": 1}),
    **{family: (family, {}) for family in tiny.FAMILIES},
}


def cut(model, **settings):
    return training.compress(model, {"kind": "structured", "tokens": 400, "multiple": 8, **settings}, steps=0)


def hidden(model, sizes=(12,)):
    state, parts = None, []
    for ids in tiny.batch().inputs.split(list(sizes), 1):
        output = model(ids, state, remember=True)
        state = output.state
        parts.append(output.hidden)
    return torch.cat(parts, 1)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("heads", [1, 2, 3])
@torch.no_grad()
def test_the_cut_model_matches_the_masked_one_with_and_without_the_cache(name, heads):
    model = tiny.model(MODELS[name][0], **MODELS[name][1]).double()
    masked, backbone = copy.deepcopy(model), Backbone(model)
    for block, masked_block in zip(backbone.blocks, Backbone(masked).blocks, strict=True):
        shape = backbone.shape(block)
        queries, keys = choose_heads(torch.rand(4), shape.kv_heads, heads, None)
        channels = torch.randperm(shape.ffn_width)[:20]
        for layer, kept in zip(
            backbone.output_projections(masked_block), (backbone.features(queries), channels), strict=True
        ):
            matrix = dense_parts(layer)[0]
            matrix *= torch.zeros(matrix.shape[1]).index_fill(0, kept, 1)
        backbone.prune_block(block, queries, keys, channels)
    assert count_parameters(model) < count_parameters(masked)
    for sizes in ((12,), (5, 1, 6)):
        assert torch.allclose(hidden(model, sizes), hidden(masked), atol=1e-5)


@pytest.mark.parametrize("family", ["own", "gpt2", "qwen2"])
def test_what_does_nothing_goes_first(family):
    layers = {"own": "layers", "gpt2": "n_layer", "qwen2": "num_hidden_layers"}[family]
    model = tiny.model(family, **{layers: 3}, **({"heads": 4, "kv_heads": 2} if family == "own" else {}))
    backbone = Backbone(model)
    for index, block in enumerate(backbone.blocks):
        attention, ffn = (dense_parts(layer) for layer in backbone.output_projections(block))
        attention[0].data[:, backbone.features(torch.tensor([0, 3]))] = 0
        ffn[0].data[:, ::2] = 0
        for part in (*attention, *ffn):
            if index == 1 and part is not None:
                part.data.zero_()
    before, size = hidden(model), count_parameters(model)
    cut(model, layers=0.34, heads=0.5, ffn=0.5)
    assert len(backbone.blocks) == 2
    assert count_parameters(model) < 0.5 * size
    assert torch.allclose(hidden(model, (7, 5)), before, atol=1e-4)


def test_refitting_makes_up_for_a_channel_that_has_a_twin():
    model = tiny.model(layers=1)
    for layer in (model.blocks[0].ffn.gate, model.blocks[0].ffn.up):
        layer.weight.data[8:] = layer.weight.data[:8].repeat(7, 1)
    before = hidden(model)
    refitted, plain = (
        (hidden(cut(copy.deepcopy(model), ffn=0.25, refit=refit)) - before).norm() for refit in (True, False)
    )
    assert refitted < 0.1 * plain


@pytest.mark.parametrize("uniform", [True, False])
def test_the_size_never_rises_with_the_ratio_and_held_blocks_are_named(uniform, caplog):
    ratios = [0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95]
    sizes = [
        count_parameters(cut(tiny.model(heads=4, kv_heads=2), heads=ratio, ffn=ratio, uniform=uniform))
        for ratio in ratios
    ]
    assert sizes == sorted(sizes, reverse=True)
    assert len(set(sizes)) > 5
    assert "Blocks [0, 1] are held at their minimum" in caplog.text


RELOAD = """
import sys, parelm, safetensors.torch, torch
for folder in sys.argv[1:]:
    hidden = parelm.load(folder).model(torch.arange(9)[None]).hidden
    safetensors.torch.save_file({"hidden": hidden}, folder + ".safetensors")
"""


@pytest.mark.slow
def test_uneven_models_reload_in_a_new_process(tmp_path):
    expected = {}
    for family in ("own", "gpt2", "qwen2"):
        bundle = tiny.bundle(family)
        backbone = Backbone(bundle.model)
        for layer in backbone.output_projections(backbone.blocks[0]):
            layer.weight.data *= 0.02
        cut(bundle.model, heads=0.3, ffn=0.4, uniform=False)
        first, second = map(backbone.shape, backbone.blocks)
        assert first.heads < second.heads
        assert first.ffn_width != second.ffn_width
        expected[bundle.save(tmp_path / family)] = bundle.model(torch.arange(9)[None]).hidden
        with pytest.raises(UserError, match="is narrowed"):
            parelm.export(bundle, tmp_path / "a.gguf")
    subprocess.run([sys.executable, "-c", RELOAD, *expected], check=True)
    for folder, values in expected.items():
        assert torch.equal(load_file(f"{folder}.safetensors")["hidden"], values)


@pytest.mark.llama
@pytest.mark.parametrize(
    ("family", "heads"),
    [("own", 0.5), ("llama", 0.5), ("qwen3", 0.5), ("qwen2", 0), ("qwen2", 0.5), ("gpt2", 0)],
)
def test_a_uniform_cut_is_smaller_in_llama_cpp_and_transformers(family, heads, tmp_path):
    bundle = tiny.bundle(family)
    whole = parelm.export(bundle, tmp_path / "whole.gguf").bytes
    folder = parelm.Bundle(cut(bundle.model, layers=0.5, heads=heads, ffn=0.5), bundle.tokenizer, 128).save(
        tmp_path / "model"
    )
    exported = parelm.export(folder, tmp_path / "cut.gguf")
    assert (exported.bytes < 0.7 * whole, exported.agreement.runtime) == (True, "llama.cpp")
    assert parelm.export(folder, tmp_path / "hf", format="hf").agreement.logit_error < 1e-4


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (tiny.STATEFUL["sru"], "is not known here.*Use gates"),
        ({"kind": "huggingface", "config": tiny.FAMILIES["gpt2"]}, "is narrowed"),
    ],
    ids=["sru", "gpt2"],
)
def test_a_cut_that_the_runtime_cannot_load_is_refused_before_training(model, message, text, tmp_path):
    recipe = tiny.recipe({"steps": 1, "methods": [{"kind": "structured", "heads": 0.5}]}, model=model) | {
        "export": "gguf"
    }
    with pytest.raises(UserError, match=message):
        parelm.train(recipe, data=text, out=tmp_path)
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.parametrize("keep_sinks", [False, True])
@pytest.mark.parametrize("growth", [50, 1 / 50])
def test_a_block_that_only_makes_or_removes_a_sink_stays_if_asked(keep_sinks, growth):
    model = tiny.model("qwen2", num_hidden_layers=4)
    block = Backbone(model).blocks[1]
    for layer in Backbone(model).output_projections(block):
        layer.weight.data.zero_()
    block.register_forward_hook(lambda _, __, state: torch.cat([growth * state[:, :1], state[:, 1:]], 1))
    cut(model, layers=0.25, refit=False, keep_sinks=keep_sinks)
    assert (block in Backbone(model).blocks) == keep_sinks
