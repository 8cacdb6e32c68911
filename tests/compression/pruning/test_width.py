import copy

import pytest
import torch

import parelm
from parelm.core.errors import UserError
from parelm.models.families.registry import families as known_families
from parelm.models.surgery.backbone import Backbone
from parelm.models.weights import count_parameters, dense_parts

from support import families, tiny, training

PLAIN = [
    name
    for name in families.MODEL_TYPES
    if known_families()[name].can_be_plain and name != "granitemoehybrid"
]
PLAIN = [name for name in PLAIN if known_families()[name].experts is None and name != "lfm2"]
# These cannot lose a head.
PLAIN = [name for name in PLAIN if not known_families()[name].attention.shared_bias]


def cut(model, **settings):
    return training.compress(model, {"kind": "structured", "tokens": 1200, "width": 0.5, **settings}, steps=0)


@pytest.mark.parametrize("family", ["own", "llama", "qwen2", "qwen3"])
@torch.no_grad()
def test_a_stream_that_lies_in_half_the_directions_loses_nothing(family, monkeypatch):
    """No channel is idle, so only a rotation can find them. The claim is exact, so it needs float32."""
    monkeypatch.setattr("parelm.layers.products.has_fast_bf16", lambda _: False)
    model = tiny.model(family, **{"width": 64, "heads": 4} if family == "own" else {})
    backbone, span = Backbone(model), torch.linalg.qr(torch.randn(64, 32)).Q
    model.input_table().weight.copy_(model.input_table().weight @ span @ span.T)
    for block in backbone.blocks:
        for layer in backbone.output_projections(block):
            dense_parts(layer)[0].copy_(span @ span.T @ dense_parts(layer)[0])
    ids, original = tiny.batch(seed=5).inputs, copy.deepcopy(model)
    with torch.enable_grad():
        cut(model)
    assert model.width == 32
    found, wanted = (one.log_probs(one(ids).hidden) for one in (model, original))
    assert families.errors(found, wanted).max() < 0.02


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", PLAIN)
def test_every_plain_family_is_narrowed_saved_and_loaded(model_type, tmp_path):
    changes = {"embedding_size": 64} if model_type == "electra" else {}
    bundle = parelm.load(families.checkpoint(tmp_path / "source", model_type, **changes)[0])
    size, ids = count_parameters(bundle.model), families.probe(12)[None]
    cut(bundle.model, layers=0.5, tokens=200)
    assert (bundle.model.width, count_parameters(bundle.model) < 0.55 * size) == (32, True)
    again = parelm.load(bundle.save(tmp_path / "cut")).model
    assert torch.equal(again(ids).hidden, bundle.model(ids).hidden)


@pytest.mark.sweep
@pytest.mark.llama
@pytest.mark.parametrize(
    "model_type", [name for name in PLAIN if name in families.DECODERS and name != "olmo2"]
)
def test_llama_cpp_runs_a_narrowed_model_as_we_do(model_type, tmp_path):
    bundle, ids = parelm.load(families.checkpoint(tmp_path / "source", model_type)[0]), families.probe()
    cut(bundle.model, heads=0.5 * Backbone(bundle.model).can_remove_heads, tokens=200)
    path = parelm.export(bundle, tmp_path / "cut.gguf", weights="f32").path
    found, wanted = families.llama_cpp_log_probs(path, ids), families.our_log_probs(bundle.model, ids)
    assert families.errors(found, wanted).max() < 0.03


def test_a_narrowed_olmo_2_keeps_its_heads_and_so_has_no_gguf_file(tmp_path):
    bundle = parelm.load(families.checkpoint(tmp_path / "source", "olmo2")[0])
    cut(bundle.model, tokens=200)
    with pytest.raises(parelm.UserError, match=r"not as wide as the model\. Export to hf"):
        parelm.export(bundle, tmp_path / "cut.gguf")


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@torch.no_grad()
def test_refitting_brings_the_narrow_model_nearer(family):
    model, ids = tiny.model(family), tiny.batch(seed=5).inputs
    wanted = model.log_probs(model(ids).hidden)
    with torch.enable_grad():
        models = [cut(copy.deepcopy(model), refit=refit) for refit in (True, False)]
    refitted, plain = ((wanted.exp() * (wanted - one.log_probs(one(ids).hidden))).sum() for one in models)
    assert refitted < 0.9 * plain


def test_a_classifier_keeps_its_labels_in_onnx_at_half_the_width(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n" + "the cat sees,cat\na miller counts,miller\n" * 30)
    body = {
        "kind": "huggingface",
        "config": tiny.BIDIRECTIONAL["bert"] | {"hidden_size": 64, "num_attention_heads": 4},
    }
    narrow = {"name": "narrow", "steps": 0, "methods": [{"kind": "structured", "width": 0.5, "tokens": 400}]}
    recipe = tiny.recipe(
        narrow, model=body, head="classifier", steps=30, optimizer={"kind": "adamw", "lr": 3e-3}
    )
    run = parelm.train(recipe | {"export": "onnx"}, data=tmp_path / "a.csv", out=tmp_path / "run")
    whole, narrowed = run.report["stages"]
    assert narrowed["parameters"] < 0.55 * whole["parameters"]
    assert run.report["exports"][0]["valid"]["accuracy"] == 1


def test_heads_that_do_not_add_up_to_the_width_are_refused():
    with pytest.raises(UserError, match="must have 2 heads"):
        cut(tiny.model("gpt2"), heads=0.75)
