"""The zeros of a checkpoint that another tool pruned."""

import pytest
import torch

import parelm
from parelm.compression.pruning.inherited import inherited_masks
from parelm.formats.gguf import GGUF_FORMATS
from parelm.models.record import record_of
from parelm.models.weights import count_parameters, weights_of

from support import families, tiny, training


def matrices(model):
    return [
        weight for weight in weights_of(model).values() if weight.is_compressible and not weight.is_embedding
    ]


def pruned(share=0.5, model=None):
    model = model or tiny.model("llama")
    for weight in matrices(model):
        sizes = weight.parameter.data.abs()
        weight.parameter.data[sizes < sizes.quantile(share)] = 0
    return model


def zeros(model):
    return torch.cat([weight.parameter.flatten() == 0 for weight in matrices(model)])


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
@pytest.mark.parametrize(
    "methods",
    [
        [],
        [{"kind": "range_qat", "bits": 9}],
        [{"kind": "qat"}],
        [{"kind": "gptq", "size": "80kB", "tokens": 300}],
    ],
    ids=["tuning", "range_qat", "qat", "gptq"],
)
def test_they_outlast_training_and_quantization(methods, share, caplog):
    model = pruned(share)
    before = zeros(model)
    assert zeros(training.compress(model, *methods, steps=3))[before].all()
    assert f"{share:.0%} zeros" in caplog.text


def test_they_bar_no_later_cut():
    model = training.compress(pruned(), steps=2)
    assert not record_of(model).masks
    parameters = count_parameters(model)
    training.compress(model, {"kind": "structured", "ffn": 0.3, "tokens": 200}, steps=0)
    assert count_parameters(model) < parameters


def test_a_format_without_zero_that_was_asked_for_is_said_to_lose_them(caplog):
    model = pruned()
    parelm.attach(model, [{"kind": "qat", "format": "q4_1"}], steps=0).finalize()
    assert "has no exact 0, so they are lost" in caplog.text
    assert "stay zero" not in caplog.text
    assert record_of(model).quantized


@pytest.mark.parametrize("name", ["q4_0", "q5_0", "q8_0"])
def test_the_zeros_that_quantizing_leaves_are_not_taken_for_pruning(name):
    model = tiny.model("llama")
    for weight in matrices(model):
        weight.parameter.data = GGUF_FORMATS[name].round(
            weight.matrix * torch.randn_like(weight.matrix).abs().sqrt()
        )
    assert zeros(model).any()
    assert not inherited_masks(model)


@pytest.mark.parametrize("keep", [True, False])
def test_a_run_keeps_them_unless_told_not_to(keep, text, tmp_path):
    source, _ = families.checkpoint(tmp_path / "source", num_hidden_layers=1)
    bundle = parelm.load(source)
    pruned(model=bundle.model)
    parelm.export(bundle, tmp_path / "pruned", format="hf")
    recipe = tiny.recipe(model=str(tmp_path / "pruned"), steps=2, keep_zeros=keep)
    run = parelm.train(recipe, {"data.tokenizer": {"kind": "model"}}, data=text, out=tmp_path / "run")
    assert zeros(parelm.load(run).model).float().mean() == pytest.approx(0.5 if keep else 0, abs=0.01)
