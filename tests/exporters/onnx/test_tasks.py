"""Exports of the Transformer's options, of encoders and of encoder-decoders. Each export compares logits itself."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers

import parelm
from parelm.core.errors import RunError, UserError
from parelm.exporters.onnx import attention as onnx_attention

from support import tiny, training

CASES = [
    (family, name)
    for family in ("own", "encoder", "encoder_decoder")
    for name, options in tiny.OPTIONS.items()
    if family != "encoder_decoder" or "block" not in options
]


@pytest.mark.parametrize(("family", "name"), CASES)
def test_every_option_runs_in_onnx_runtime(family, name, tmp_path):
    export = parelm.export(
        tiny.bundle(family, **tiny.OPTIONS[name]), tmp_path / "a.onnx", format="onnx", weights="f32"
    )
    assert export.agreement.logit_error < 1e-4


@pytest.mark.parametrize("family", tiny.BIDIRECTIONAL)
def test_a_hugging_face_model_loads_reloads_and_exports_with_its_own_logits(family, tmp_path):
    bundle = tiny.bundle(family)
    assert (
        parelm.export(bundle, tmp_path / "a.onnx", format="onnx", weights="f32").agreement.logit_error < 1e-4
    )
    parelm.export(bundle, tmp_path / "hf", format="hf")
    ids, paired = tiny.batch().inputs, bundle.model.task == "seq2seq"
    auto = transformers.AutoModelForSeq2SeqLM if paired else transformers.AutoModelForMaskedLM
    logits = auto.from_pretrained(tmp_path / "hf")(ids, **{"decoder_input_ids": ids} if paired else {}).logits
    for folder in (tmp_path / "hf", bundle.save(tmp_path / "ours")):
        model = parelm.load(folder).model
        hidden = model.read(parelm.Batch(ids, ids, source=ids if paired else None)).hidden
        assert torch.allclose(model.log_probs(hidden), logits.log_softmax(-1), atol=1e-5)


def test_an_encoders_file_runs_by_its_documented_inputs_and_holds_no_generator(text, tmp_path):
    bundle, file = tiny.bundle("electra", share_embeddings=False), tmp_path / "a.onnx"
    parelm.export(bundle, file, format="onnx", weights="f32")
    inputs = {
        "input_ids": [[5, 6, 7], [8, 9, 0]],
        "attention_mask": [[1, 1, 1], [1, 1, 0]],
        "wanted": [[0, 0, 0], [1, 1, 0]],
    }
    (logits,) = onnxruntime.InferenceSession(file).run(
        None, {name: np.array(values) for name, values in inputs.items()}
    )
    model = bundle.model
    expected = model(torch.tensor([[8, 9]])).hidden[0] @ model.detector + model.detector_bias
    assert torch.allclose(torch.from_numpy(logits[:, 0]), expected, atol=1e-5)
    own = sum(
        parameter.nbytes for name, parameter in model.named_parameters() if not name.startswith("generator.")
    )
    assert sum(len(tensor.raw_data) for tensor in onnx.load(file).graph.initializer) == pytest.approx(
        own, rel=0.02
    )
    with pytest.raises(UserError, match="no generator"):
        parelm.evaluate(file, text)


def test_an_encoder_decoders_embedding_matrix_is_stored_once_as_integers(tmp_path):
    bundle = tiny.bundle("encoder_decoder", width=64)
    training.compress(bundle.model, {"kind": "qat", "bits": 8}, steps=0)
    parelm.export(bundle, tmp_path / "a.onnx", format="onnx")
    stored = sum(len(tensor.raw_data) for tensor in onnx.load(tmp_path / "a.onnx").graph.initializer)
    assert stored == pytest.approx(
        sum(parameter.numel() for parameter in bundle.model.parameters()) * 8.5 / 8, rel=0.04
    )


@pytest.mark.parametrize("family", ["encoder", "encoder_decoder"])
def test_a_graph_that_attends_to_padding_fails_the_export(family, tmp_path, monkeypatch):
    original = onnx_attention.View.of
    blind = lambda writer, queries, keys, mask: original(writer, queries, keys, mask and mask + 1)  # noqa: E731
    monkeypatch.setattr(onnx_attention.View, "of", blind)
    with pytest.raises(RunError, match="logits differ"):
        parelm.export(tiny.bundle(family), tmp_path / "a.onnx", format="onnx")


@pytest.mark.parametrize(
    ("bundle", "message"),
    [
        (lambda: tiny.bundle(positions="alibi"), "'positions' is not Llama's"),
        (lambda: tiny.bundle("bert"), "for causal models"),
    ],
)
def test_what_gguf_cannot_hold_is_refused(bundle, message, tmp_path):
    with pytest.raises(UserError, match=message):
        parelm.export(bundle(), tmp_path / "a.gguf")
