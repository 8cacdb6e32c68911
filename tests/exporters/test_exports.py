from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
import transformers

import parelm
from parelm.core.errors import RunError, UserError
from parelm.data.tokenizers.probes import PROBE_TEXT
from parelm.exporters import hf, registry
from parelm.exporters.gguf import vocabulary
from parelm.exporters.gguf.architecture import Decoder
from parelm.exporters.gguf.writer import write_gguf
from parelm.models.families.gguf import LLAMA
from parelm.models.io.folder import Bundle
from parelm.models.record import record_of
from parelm.runtimes.llamacpp import LlamaRuntime

from support import examples, tiny, training
from support.foreign_tokenizers import qwen_style, sentencepiece_style

families = pytest.mark.parametrize("family", ["own", *tiny.FAMILIES])


def compressed(family):
    bundle = tiny.bundle(family)
    training.compress(bundle.model, examples.PRUNE, {"kind": "qat", "bits": 4, "embedding_bits": 8})
    return bundle


@pytest.mark.parametrize("family", ["own", "gpt2", "llama"])
def test_transformers_loads_an_export_with_the_same_logits(family, tmp_path):
    bundle = compressed(family)
    assert parelm.export(bundle, tmp_path / "hf", format="hf").agreement.logit_error < 1e-4
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")(
        "Zoë sees 12 apples", return_tensors="pt"
    ).input_ids
    logits = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")(ids).logits
    assert ids[0].tolist() == bundle.tokenizer.encode("Zoë sees 12 apples")
    assert torch.allclose(logits.log_softmax(-1), bundle.model.log_probs(bundle.model(ids).hidden), atol=1e-4)


def test_gguf_holds_the_trained_values_and_zeros_and_one_embedding_matrix(tmp_path):
    bundle = compressed("gpt2")
    parelm.export(bundle, tmp_path / "a.gguf")
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "a.gguf").tensors}
    up, name = tensors["blk.1.ffn_up.weight"], "transformer.h.1.mlp.c_fc.weight"
    values = gguf.dequantize(up.data, up.tensor_type).T
    assert (up.tensor_type.name, tensors["token_embd.weight"].tensor_type.name) == ("Q4_0", "Q8_0")
    assert np.array_equal(values, bundle.model.get_parameter(name).detach().numpy())
    assert not values[~record_of(bundle.model).masks[name].numpy()].any()
    assert "output.weight" not in tensors


@pytest.mark.llama
@families
@pytest.mark.parametrize("quantized", [False, True])
def test_llama_cpp_scores_an_export_as_pytorch_does(family, quantized, text, tmp_path):
    bundle = compressed(family) if quantized else tiny.bundle(family)
    assert len(parelm.export(bundle, tmp_path / "a.gguf").agreement.lengths) == (5 if quantized else 6)
    ours, theirs = (
        parelm.evaluate(model, text, context=100, max_tokens=400) for model in (bundle, tmp_path / "a.gguf")
    )
    assert (theirs.tokens, theirs.bits_per_byte) == (ours.tokens, pytest.approx(ours.bits_per_byte, rel=2e-3))


@pytest.mark.llama
@pytest.mark.parametrize("kind", ["bpe", "byte", "char", sentencepiece_style, qwen_style])
def test_an_exported_tokenizer_gives_the_same_ids_in_llama_cpp(kind, tmp_path):
    tokenizer = tiny.tokenizer(kind) if isinstance(kind, str) else kind()
    parelm.export(Bundle(tiny.model(vocab_size=tokenizer.vocab_size), tokenizer, 64), tmp_path / "a.gguf")
    runtime, text = LlamaRuntime(tmp_path / "a.gguf"), tiny.story(seed=5).replace("town. ", "town.  \n\n ")
    assert runtime.codec.encode(text) == tokenizer.encode(text)
    assert runtime.codec.decode(tokenizer.encode(text)) == tokenizer.decode(tokenizer.encode(text))
    assert runtime.codec.bos_id == tokenizer.bos_id


def test_a_word_tokenizer_is_refused_with_the_reason(tmp_path):
    with pytest.raises(UserError, match="cannot reproduce a WordLevel tokenizer"):
        parelm.export(tiny.bundle(kind="word"), tmp_path / "a.gguf")


@pytest.mark.llama
@pytest.mark.parametrize("quantized", [False, True])
def test_a_wrong_gguf_fails_the_export_and_is_not_left_behind(quantized, tmp_path, monkeypatch):
    monkeypatch.setattr(Decoder, "architecture", replace(LLAMA, adjacent_rope=False))
    with pytest.raises(RunError, match="logits differ"):
        parelm.export(compressed("llama") if quantized else tiny.bundle(), tmp_path / "a.gguf")
    assert not any(tmp_path.iterdir())


@pytest.mark.llama
def test_a_wrong_splitting_rule_fails_the_export(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "pre_tokenizer_of", lambda _: "qwen2")
    tokenizer = tiny.tokenizer(text=PROBE_TEXT * 9, vocab_size=500)
    with pytest.raises(RunError, match="tokenizes differently"):
        parelm.export(Bundle(tiny.model(vocab_size=tokenizer.vocab_size), tokenizer, 64), tmp_path / "a.gguf")


def test_a_wrong_hugging_face_config_fails_the_export(tmp_path, monkeypatch):
    """A wrong rotary base shows only at some lengths."""
    bundle = tiny.bundle()
    layout = hf.exported(bundle)
    layout.config["rope_parameters"]["rope_theta"] = 5000.0
    monkeypatch.setattr(hf, "exported", lambda _: layout)
    with pytest.raises(RunError, match="logits differ"):
        parelm.export(bundle, tmp_path / "hf", format="hf")
    assert not any(tmp_path.iterdir())


def test_padding_rows_cannot_be_sampled_from_an_export(tmp_path):
    bundle = tiny.bundle("llama", padding=7)
    size = bundle.tokenizer.vocab_size
    parelm.export(bundle, tmp_path / "a.gguf")
    parelm.export(bundle, tmp_path / "hf", format="hf")
    rows = {tensor.name: tensor.shape[-1] for tensor in gguf.GGUFReader(tmp_path / "a.gguf").tensors}
    assert rows["token_embd.weight"] == rows["output.weight"] == size
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "hf").suppress_tokens == list(
        range(size, size + 7)
    )


def test_without_llama_cpp_the_file_is_written_and_said_not_to_be_run(text, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "llama_cpp_installed", lambda: False)
    (row,) = parelm.train(tiny.recipe() | {"export": "gguf"}, data=text, out=tmp_path).report["exports"]
    assert (row["run"], row["bytes"]) == (False, (tmp_path / "model.gguf").stat().st_size)
    assert "valid" not in row


def test_quantizing_on_export_leaves_the_model_alone(tmp_path):
    bundle = tiny.bundle()
    sizes = [
        parelm.export(bundle, tmp_path / f"{kind}.gguf", weights=kind).bytes
        for kind in ("q4_0", "q8_0", "f16", "f32")
    ]
    assert sizes == sorted(set(sizes))
    assert tiny.same_tensors(bundle.model.state_dict(), tiny.bundle().model.state_dict())
    with pytest.raises(UserError, match="already exists"):
        parelm.export(bundle, tmp_path / "f16.gguf")


def test_an_export_ends_text_where_its_tokenizer_does(tmp_path):
    bundle = tiny.bundle("llama")
    parelm.export(bundle, tmp_path / "hf", format="hf")
    assert (
        transformers.GenerationConfig.from_pretrained(tmp_path / "hf").eos_token_id == bundle.tokenizer.eos_id
    )


@pytest.mark.llama
def test_a_gguf_file_keeps_its_context_and_reads_a_literal_unk_as_text(tmp_path):
    tokenizer = tiny.tokenizer("char", "a <unk> b")
    parelm.export(Bundle(tiny.model("gpt2", tokenizer.vocab_size), tokenizer, 24), tmp_path / "a.gguf")
    assert LlamaRuntime(tmp_path / "a.gguf").context == 24
    assert LlamaRuntime(tmp_path / "a.gguf").codec.encode("a <unk> b") == tokenizer.encode("a <unk> b")


def lopsided(power):
    """The same function, with one channel scaled far down and then back up."""
    bundle = tiny.bundle("llama")
    ffn = bundle.model.model.layers[0].mlp
    ffn.down_proj.weight.data[:, 3] *= 2.0**power
    ffn.up_proj.weight.data[3] /= 2.0**power
    return bundle


@pytest.mark.parametrize("file_format", ["gguf", "onnx"])
def test_a_weight_beyond_float16_is_named_and_kept(file_format, tmp_path, caplog):
    path = tmp_path / f"a.{file_format}"
    if (agreement := parelm.export(lopsided(21), path, format=file_format).agreement) is not None:
        assert agreement.logit_error < 0.005
    assert "model.layers.0.mlp.down_proj.weight has values beyond float16" in caplog.text
    if file_format == "gguf":
        assert all(np.isfinite(tensor.data).all() for tensor in gguf.GGUFReader(path).tensors)


def test_a_weight_beyond_float16_is_not_quantized(text, tmp_path):
    source = lopsided(21).save(tmp_path / "source")
    with pytest.raises(UserError, match=r"down_proj.weight has values beyond float16"):
        parelm.export(source, tmp_path / "a.gguf", weights="q4_0")
    with pytest.raises(UserError, match=r"down_proj.weight has values beyond float16"):
        parelm.shrink(source, data=text, size="1MB", out=tmp_path / "run")


def test_a_refusal_names_only_formats_that_work(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
    with pytest.raises(UserError, match=r"rope_type = 'yarn'. Export to gguf or hf.$"):
        parelm.export(tiny.bundle("llama", rope_parameters=yarn), tmp_path / "a.onnx", format="onnx")
    with pytest.raises(UserError, match=r"hidden_act = 'relu'. Export to hf.$"):
        parelm.export(tiny.bundle("llama", hidden_act="relu"), tmp_path / "a.gguf")


def test_a_file_that_appears_during_an_export_is_not_overwritten(tmp_path, monkeypatch):
    def write(bundle, path, *options):
        (tmp_path / "a.gguf").write_text("theirs")
        write_gguf(bundle, path, *options)

    monkeypatch.setattr(registry, "write_gguf", write)
    with pytest.raises(UserError, match=r"The result is in .*a-1.gguf"):
        parelm.export(tiny.bundle(), tmp_path / "a.gguf")
    assert (tmp_path / "a.gguf").read_text() == "theirs"
    assert gguf.GGUFReader(tmp_path / "a-1.gguf").tensors
