"""The traced graphs of encoders, in plain ONNX Runtime, against transformers' own classes."""

import collections

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers

import parelm
from parelm.models.surgery.backbone import Backbone

from support import encoders

LOADERS = {"tags": "AutoModelForTokenClassification", "embeddings": "AutoModel"}
FUSED = ("bert", "distilbert", "roberta", "xlm-roberta", "electra")
CASES = [*((family, "classes") for family in encoders.FAMILIES), ("modernbert", "tags"), ("roberta", "tags")]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("family", "task"),
    [
        *CASES,
        ("bert", "rankings"),
        ("mpnet", "embeddings"),
        ("qwen3", "embeddings"),
        *((family, "classes") for family in encoders.DECODERS),
    ],
)
def test_a_padded_batch_gives_what_transformers_gives(family, task, tmp_path):
    source = encoders.checkpoint(tmp_path / "model", task, family)
    file = parelm.export(source, tmp_path / "a.onnx", format="onnx", weights="f32").path
    network = getattr(transformers, LOADERS.get(task, "AutoModelForSequenceClassification")).from_pretrained(
        source
    )
    session, tokenizer = (
        onnxruntime.InferenceSession(file),
        transformers.AutoTokenizer.from_pretrained(source),
    )
    assert session.get_outputs()[0].name == ("last_hidden_state" if task == "embeddings" else "logits")
    for pairs in (encoders.pairs(), [("bread", "a")]):
        inputs = tokenizer(
            *map(list, zip(*pairs, strict=True)), padding=True, truncation=True, return_tensors="pt"
        )
        assert {port.name for port in session.get_inputs()} == set(inputs)
        with torch.no_grad():
            wanted = network(**inputs)[0].numpy()
        found = session.run(None, {name: ids.numpy() for name, ids in inputs.items()})[0]
        real = inputs["attention_mask"].bool().numpy() if wanted.ndim == 3 else slice(None)
        assert found.shape == wanted.shape
        np.testing.assert_allclose(found[real], wanted[real], atol=2e-4)
    operators = collections.Counter(node.op_type for node in onnx.load(file).graph.node)
    assert operators["MultiHeadAttention"] == (3 if family in FUSED else 0)


def test_a_quantized_file_holds_codes_and_a_text_does_not_depend_on_its_batch(tmp_path):
    source = encoders.checkpoint(tmp_path / "model", "classes")
    export = parelm.export(source, tmp_path / "a.onnx", format="onnx", weights="q4_0")
    operators = collections.Counter(node.op_type for node in onnx.load(export.path).graph.node)
    assert (operators["MatMulIntegerToFloat"], operators["GatherBlockQuantized"]) == (3 * 6 + 1, 1)
    assert export.bytes < (source / "model.safetensors").stat().st_size / 3.5
    session, tokenizer = (
        onnxruntime.InferenceSession(export.path),
        transformers.AutoTokenizer.from_pretrained(source),
    )

    def logits(texts):
        return session.run(None, dict(tokenizer(texts, padding=True, truncation=True, return_tensors="np")))[
            0
        ]

    alone = np.concatenate([logits([text]) for text in encoders.texts()])
    np.testing.assert_allclose(logits(encoders.texts()), alone, atol=0.02)


def test_an_embedders_file_pools_without_its_prompt_as_the_model_does(tmp_path):
    settings = {"include_prompt": False, "prompts": {"query": "Who asks: "}, "layers": ("Dense", "Normalize")}
    source = encoders.embedder(tmp_path / "model", pooling=["mean", "max"], **settings)
    file = parelm.export(source, tmp_path / "a.onnx", format="onnx", weights="f32").path
    texts = encoders.write_lines(tmp_path / "texts.txt", encoders.texts())
    ours, wanted = (
        [item.examples[0]["embedding"] for item in parelm.predict(model, texts, prompt_name="query")]
        for model in (file, source)
    )
    np.testing.assert_allclose(ours, wanted, atol=1e-4)
    assert "prompt_length" not in [port.name for port in onnxruntime.InferenceSession(file).get_inputs()]


@pytest.mark.parametrize("family", ["distilbert", "modernbert"])
def test_blocks_of_unlike_shapes_are_traced(family, tmp_path):
    bundle = parelm.load(encoders.checkpoint(tmp_path / "model", "tags", family))
    backbone, head = Backbone(bundle.model), torch.tensor([1])
    backbone.prune_block(backbone.blocks[1], head, head, torch.arange(32))
    assert parelm.export(bundle, tmp_path / "a.onnx", format="onnx").agreement.logit_error < 0.005
