import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import parelm
from parelm.core.errors import RunError, UserError
from parelm.exporters.onnx import layers as onnx_layers

from support import examples, tiny, training

CACHE = {"cache": {"size": 30, "share": 0.4, "theta": 0.1}}
GATES = {"kind": "gradual_gates", "sparsity": 0.5}
UNEVEN = {"kind": "structured", "heads": 0.3, "ffn": 0.4, "uniform": False, "multiple": 4, "tokens": 200}
SHAPES = {
    **{family: (family, {}, []) for family in ("own", *tiny.FAMILIES)},
    "micronet": ("micronet", CACHE, []),
    "sru": ("sru", {"tanh": True, "rescale": True, **CACHE}, []),
    "plain-sru": ("sru", {"cutoffs": [], "cluster_widths": None, "rank": None, "layer_norm": False}, []),
    "xl": ("transformer_xl", {}, []),
    "pre-norm-xl": ("transformer_xl", {"pre_norm": True}, []),
    "compacted-sru": ("sru", {}, [GATES]),
    "factorized-gpt2": ("gpt2", {}, [GATES]),
    "selective": ("own", {}, [GATES | {"factorize": False}]),
    "uneven-gpt2": ("gpt2", {}, [UNEVEN]),
    "uneven-qwen2": ("qwen2", {}, [UNEVEN]),
    "word-tokens": ("own", {"kind": "word"}, []),
}


def scores(text, *models):
    return [parelm.evaluate(model, text, context=37, max_tokens=150).loss for model in models]


def test_neighbors_of_one_format_are_multiplied_together(tmp_path):
    bundle = tiny.bundle()
    finer = dict.fromkeys(("blocks.1.attention.value", "blocks.1.ffn.up"), "q8_0")
    training.compress(bundle.model, {"kind": "qat", "bits": 4, "per_tensor": finer}, steps=0)
    assert parelm.export(bundle, tmp_path / "a.onnx", format="onnx").agreement.logit_error < 0.03
    operators = [node.op_type for node in onnx.load(tmp_path / "a.onnx").graph.node]
    assert (operators.count("MatMulNBits"), operators.count("GroupQueryAttention")) == (4 + 6 + 1, 2)


@pytest.mark.parametrize("shape", SHAPES)
def test_onnx_runtime_scores_and_generates_as_pytorch_does(shape, text, tmp_path):
    family, settings, methods = SHAPES[shape]
    bundle, file = tiny.bundle(family, **settings), tmp_path / "a.onnx"
    training.compress(bundle.model, *methods, steps=0)
    assert parelm.export(bundle, file, format="onnx", weights="f32").agreement.logit_error < 1e-4
    onnx.checker.check_model(file)
    ours, theirs = scores(text, bundle, file)
    assert theirs == pytest.approx(ours, rel=1e-5)
    assert (
        len({parelm.generate(model, "The cat", temperature=0, max_tokens=12) for model in (bundle, file)})
        == 1
    )


@pytest.mark.parametrize(
    ("number_format", "bits"),
    [
        ("q4_0", 4.5),
        ("q8_0", 8.5),
        ("q5_0", 8.5),
        ("iq4_nl", 8.5),
        ("q6_k", 10),
        ("iq3_s", 9),
        ("iq2_xs", 10),
    ],
)
def test_integer_kernels_run_the_stored_codes_with_one_embedding_matrix(number_format, bits, text, tmp_path):
    bundle, file = tiny.bundle(width=256, ffn_width=256, layers=1), tmp_path / "a.onnx"
    training.compress(bundle.model, {"kind": "qat", "format": number_format}, steps=0)
    parelm.export(bundle, file, format="onnx")
    graph = onnx.load(file).graph
    operators = [node.op_type for node in graph.node]
    assert [operators.count(name) for name in ("MatMulNBits", "GatherBlockQuantized", "MatMul")] == [5, 1, 0]
    parameters = sum(parameter.numel() for parameter in bundle.model.parameters())
    assert sum(len(tensor.raw_data) for tensor in graph.initializer) == pytest.approx(
        parameters * bits / 8, rel=0.02
    )
    ours, theirs = scores(text, bundle, file)
    assert theirs == pytest.approx(ours, rel=5e-3)


def test_quantized_activations_are_quantized_in_the_graph_too(text, tmp_path):
    bundle, file = tiny.bundle("micronet"), tmp_path / "a.onnx"
    (unquantized,) = scores(text, bundle)
    training.compress(bundle.model, {"kind": "range_qat", "bits": None, "activation_bits": 3}, steps=0)
    parelm.export(bundle, file, format="onnx", weights="f32")
    ours, theirs = scores(text, bundle, file)
    assert abs(theirs - ours) < 0.1 * abs(ours - unquantized)


def test_the_file_runs_by_its_documented_inputs_alone_and_has_no_padding_rows(tmp_path):
    bundle = tiny.bundle("llama", padding=7)
    training.compress(bundle.model, examples.PRUNE, steps=0)
    parelm.export(bundle, tmp_path / "a.onnx", format="onnx", weights="f32")
    past = {
        f"past.{layer}.{part}": np.zeros((1, 2, 0, 16), np.float32)
        for layer in range(2)
        for part in ("key", "value")
    }
    inputs = {"input_ids": np.array([[5, 6, 7]]), "logits_to_keep": np.array([2]), **past}
    logits, keys = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(["logits", "present.1.key"], inputs)
    expected = bundle.model.log_probs(bundle.model(torch.tensor([[5, 6, 7]])).hidden[:, 1:])
    assert torch.allclose(torch.from_numpy(logits).log_softmax(-1), expected, atol=1e-4)
    assert keys.shape == (1, 2, 3, 16)


def test_a_wrong_graph_fails_the_export(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_layers, "_epsilon", lambda _: 1.0)
    with pytest.raises(RunError, match="logits differ"):
        parelm.export(tiny.bundle(), tmp_path / "a.onnx", format="onnx")
    assert not any(tmp_path.iterdir())


def test_a_damaged_file_is_refused(tmp_path):
    (tmp_path / "a.onnx").write_bytes(b"not a model")
    with pytest.raises(UserError, match="cannot load"):
        parelm.generate(tmp_path / "a.onnx")


def test_a_quantized_activation_that_the_graph_lacks_is_refused(tmp_path):
    bundle = tiny.bundle("gpt2")
    training.compress(
        bundle.model, {"kind": "range_qat", "activation_bits": 8, "activations": "*.mlp.act"}, steps=0
    )
    with pytest.raises(UserError, match=r"no place for transformer\.h\.0\.mlp\.act"):
        parelm.export(bundle, tmp_path / "a.onnx", format="onnx")
