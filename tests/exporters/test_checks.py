"""Sound exports pass their check, however much the model magnifies a runtime's rounding. Planted faults fail it."""

import itertools
from dataclasses import replace

import onnx
import pytest
import torch

import parelm
from parelm.core.errors import RunError
from parelm.exporters import registry
from parelm.exporters.gguf import writer
from parelm.exporters.gguf.architecture import Decoder
from parelm.exporters.onnx import layers
from parelm.exporters.verify import compare_runtime
from parelm.exporters.verify_codes import compare_codes
from parelm.exporters.verify_tokens import MismatchError
from parelm.formats.base import Quantized
from parelm.models.families.gguf import LLAMA
from parelm.models.io.loading import load_lazily
from parelm.runtimes.llamacpp import LlamaRuntime
from parelm.runtimes.pytorch import TorchRuntime

from support import encoders, families, labelled, tiny

seeds = pytest.mark.parametrize("seed", range(12))


def with_sharp_attention(seed):
    bundle = tiny.bundle("llama", seed=seed)
    for block in bundle.model.model.layers:
        block.self_attn.q_proj.weight.data *= 4
        block.self_attn.k_proj.weight.data *= 4
    return bundle


def with_large_keys(seed):
    """As in a primed model, their rounding to float16 moves the attention. What they share cancels in exact sums."""
    bundle = tiny.bundle("gpt2", seed=seed)
    for block in bundle.model.transformer.h:
        block.attn.c_attn.bias.data[64:128] += 200
    return bundle


def with_sharp_classes(seed, folder):
    bundle, _ = labelled.untrained("classes", folder, "bert", hidden_size=64)
    tiny.scramble(bundle.model, seed)
    for name, weight in bundle.model.named_parameters():
        weight.data *= 3 if weight.ndim > 1 and "embeddings" not in name else 1
    return bundle


@pytest.mark.llama
def test_llama_cpps_float16_cache_alone_can_exceed_the_layouts_tolerance(tmp_path):
    writer.write_gguf(bundle := with_large_keys(0), tmp_path / "a.gguf", half=False)
    assert compare_runtime(bundle, LlamaRuntime(tmp_path / "a.gguf", exact=True), 0.005).logit_error < 1e-3
    with pytest.raises(MismatchError):
        compare_runtime(bundle, LlamaRuntime(tmp_path / "a.gguf"), 0.005)


@pytest.mark.sweep
@pytest.mark.llama
@seeds
def test_a_sound_gguf_file_passes(seed, tmp_path):
    for make, weights in itertools.product((with_large_keys, with_sharp_attention), ("f16", "q4_0")):
        path = tmp_path / f"{make.__name__}-{weights}.gguf"
        assert parelm.export(make(seed), path, weights=weights).agreement


@pytest.mark.sweep
@seeds
def test_a_sound_onnx_file_passes(seed, tmp_path):
    for name, bundle in (("a", with_sharp_attention(seed)), ("b", with_sharp_classes(seed, tmp_path))):
        assert parelm.export(bundle, tmp_path / f"{name}.onnx", format="onnx", weights="q4_0").agreement


@pytest.mark.sweep
@pytest.mark.parametrize("family", families.DECODERS)
def test_the_codes_of_every_family_are_found_in_its_file(family, tmp_path):
    bundle = parelm.load(families.checkpoint(tmp_path / "model", family)[0])
    parelm.attach(bundle.model, [{"kind": "qat", "bits": 4}], steps=0).finalize()
    for half, source in ((True, bundle), (False, load_lazily(bundle.save(tmp_path / "saved")))):
        writer.write_gguf(source, path := tmp_path / f"{half}.gguf", half)
        compare_codes(source, path, weights=500)
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2] + bytes(32) + data[len(data) // 2 :])
    with pytest.raises(MismatchError):
        compare_codes(source, path)


def with_one_code_changed(quantized):
    codes = quantized.codes.clone()
    codes[:, 0] = (codes[:, 0] + 8) % 16
    return Quantized(quantized.format, codes, quantized.scales)


@pytest.mark.sweep
@pytest.mark.llama
@seeds
def test_a_faulty_gguf_file_fails(seed, tmp_path, monkeypatch):
    packed, bundle = writer._packed, with_sharp_attention(seed)

    def one_bit_off(weight, *others):
        data = packed(weight, *others).copy()
        data[..., 0, -1] ^= "layers.1.mlp.up_proj" in weight.name
        return data

    monkeypatch.setattr(writer, "_packed", one_bit_off)
    with pytest.raises(RunError, match=r"blk\.1\.ffn_up\.weight decodes to"):
        parelm.export(bundle, tmp_path / "a.gguf", weights="q4_0")
    monkeypatch.undo()
    monkeypatch.setattr(Decoder, "architecture", replace(LLAMA, adjacent_rope=False))
    with pytest.raises(RunError, match="logits differ"):
        parelm.export(bundle, tmp_path / "a.gguf", weights="q4_0")
    assert not any(tmp_path.iterdir())


@pytest.mark.sweep
@seeds
def test_an_onnx_file_with_wrong_codes_in_one_matrix_fails(seed, tmp_path, monkeypatch):
    integers, bundle = layers.LayerWriter._integers, with_sharp_classes(seed, tmp_path)
    wrong = bundle.model.body.bert.encoder.layer[0].output.dense.weight.shape

    def planted(self, quantized):
        is_wrong = quantized.codes.shape == wrong and not vars(self).setdefault("has_fault", False)
        self.has_fault = getattr(self, "has_fault", False) or is_wrong
        return integers(self, with_one_code_changed(quantized) if is_wrong else quantized)

    monkeypatch.setattr(layers.LayerWriter, "_integers", planted)
    with pytest.raises(RunError, match="logits differ"):
        parelm.export(bundle, tmp_path / "a.onnx", format="onnx", weights="q4_0")


def test_a_model_that_no_integer_kernel_suits_keeps_its_codes_and_multiplies_in_floats(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_NOISE_TOLERANCE", 0.003)
    export = parelm.export(
        with_sharp_classes(0, tmp_path), tmp_path / "a.onnx", format="onnx", weights="q4_0"
    )
    nodes = [node for node in onnx.load(export.path).graph.node if node.op_type == "MatMulNBits"]
    assert {onnx.helper.get_node_attr_value(node, "accuracy_level") for node in nodes} == {0}


@pytest.mark.parametrize("file_format", ["gguf", "onnx"])
def test_rounding_on_export_gives_the_distance_from_the_source(file_format, tmp_path):
    bundle = tiny.bundle("llama")
    coarse, fine = (
        parelm.export(bundle, tmp_path / f"{weights}.{file_format}", format=file_format, weights=weights)
        for weights in ("q4_0", "q8_0")
    )
    rounded = tiny.bundle("llama")
    parelm.attach(rounded.model, [{"kind": "qat", "bits": 4}], steps=0).finalize()
    ids = bundle.tokenizer.encode(tiny.story(20))[:128]
    wanted, found = (TorchRuntime(one).window_logits(ids) for one in (bundle, rounded))
    expected = torch.nn.functional.kl_div(found, wanted, log_target=True, reduction="batchmean").item()
    assert coarse.distance.nats == pytest.approx(expected, rel=0.3)
    assert coarse.distance.nats > 10 * fine.distance.nats
    assert parelm.export(bundle, tmp_path / f"f16.{file_format}", format=file_format).distance is None


def test_a_rounded_embedders_distance_is_a_cosine(tmp_path):
    source = encoders.embedder(tmp_path / "model")
    distance = parelm.export(source, tmp_path / "a.onnx", format="onnx", weights="q4_0").distance
    assert distance.nats is None
    assert 0.8 < distance.cosine < 0.9999
