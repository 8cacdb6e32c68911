"""A model that leaves its matrices in their files gives what one that is loaded whole gives."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import parelm
from parelm.core.errors import UserError
from parelm.core.lazy_tensor import as_stored, is_lazy
from parelm.core.tensor_files import save_tensors
from parelm.evaluation.inspection import inspect_tensors
from parelm.exporters.gguf.writer import gguf_size, write_gguf
from parelm.models.io import loading
from parelm.models.io.loading import load_bundle, load_lazily
from parelm.models.record import record_of
from parelm.models.weights import weights_fingerprint

from support import examples, families, tiny, training

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "head_dim": 64}


def assert_alike(source, tmp_path):
    whole, lazy = load_bundle(source), load_lazily(source)
    assert all(is_lazy(parameter) for parameter in lazy.model.parameters() if parameter.ndim > 1)
    assert weights_fingerprint(lazy.model) == weights_fingerprint(whole.model)
    found, wanted = (families.our_log_probs(bundle.model, families.probe()) for bundle in (lazy, whole))
    assert families.errors(found, wanted).max() < 1e-4
    for name, bundle in (("whole", whole), ("lazy", lazy)):
        write_gguf(bundle, tmp_path / f"{name}.gguf")
        bundle.save(tmp_path / name)
    for name in ("{}.gguf", "{}/model.safetensors"):
        assert (tmp_path / name.format("lazy")).read_bytes() == (tmp_path / name.format("whole")).read_bytes()
    return lazy


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", families.DECODERS)
def test_a_16_bit_checkpoint_of_any_family(model_type, tmp_path):
    tokenizer = tiny.tokenizer()
    source = families.saved(
        tmp_path / "source", families.network(model_type, tokenizer).bfloat16(), tokenizer
    )
    assert_alike(source, tmp_path)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model_type", "shape", "methods"),
    [
        ("gpt2", {}, [{"kind": "qat", "format": "q5_1"}]),
        ("gpt2", {"hidden_size": 256, "num_hidden_layers": 1}, [{"kind": "qat", "format": "iq2_xs"}]),
        ("llama", WIDE, [{"kind": "gptq", "format": "iq3_s", "embedding_format": "q2_k", "tokens": 99}]),
        ("llama", {}, [examples.PRUNE_FIRST, {"kind": "qat", "bits": 4}]),
        ("llama", {}, [examples.PRUNE_FIRST]),
        ("llama", {}, [{"kind": "range_qat", "bits": 5, "bias_bits": 8, "mode": "asymmetric"}]),
        ("qwen3_moe", {}, [{"kind": "gptq", "bits": 4, "tokens": 99}]),
    ],
)
def test_a_compressed_model_folder(model_type, shape, methods, tmp_path):
    bundle = parelm.load(families.checkpoint(tmp_path / "source", model_type, **shape)[0])
    training.compress(bundle.model, *methods, steps=0)
    lazy = assert_alike(bundle.save(tmp_path / "compressed"), tmp_path)
    assert tiny.same_tensors(lazy.model.state_dict(), bundle.model.state_dict())
    formats = {name: quantized.format for name, quantized in record_of(lazy.model).quantized.items()}
    assert gguf_size(lazy, formats) == (tmp_path / "lazy.gguf").stat().st_size


def test_the_commands_read_a_large_model_on_demand(text, tmp_path, monkeypatch):
    source, _ = families.checkpoint(tmp_path / "source")
    whole = parelm.evaluate(source, text, max_tokens=200).loss, inspect_tensors(source)
    monkeypatch.setattr(loading, "LAZY_ABOVE", 0)
    monkeypatch.setattr(loading, "read_whole", None)
    assert parelm.evaluate(source, text, max_tokens=200).loss == pytest.approx(whole[0], rel=1e-5)
    assert inspect_tensors(source) == whole[1]
    assert parelm.export(source, tmp_path / "a.gguf").bytes > 0


@pytest.mark.parametrize("part", ["codes", "scales"])
def test_a_damaged_folder_is_refused_when_it_is_opened(part, tmp_path):
    bundle = tiny.bundle("llama")
    training.compress(bundle.model, "qat", steps=0)
    folder = bundle.save(tmp_path / "model")
    tensors = {name: tensor.clone() for name, tensor in tiny.stored_weights(tmp_path).items()}
    tensors[f"lm_head.weight:{part}"] = tensors[f"lm_head.weight:{part}"][:-1]
    save_tensors(tensors, folder / "model.safetensors")
    tiny.drop_checksums(folder)
    with pytest.raises(UserError, match=r"lm_head\.weight has"):
        load_lazily(folder)


def test_loading_on_demand_draws_no_random_number(tmp_path):
    folder, state = tiny.bundle("llama").save(tmp_path / "model"), torch.get_rng_state()
    load_lazily(folder)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("load", [load_lazily, loading.load_frozen])
def test_a_few_float32_tensors_keep_their_digits_and_leave_the_rest_in_16_bits(load, tmp_path):
    """As Qwen3.5 is published."""
    source, _ = families.checkpoint(tmp_path / "source", "qwen3_5_text")
    wide = ("A_log", "linear_attn.norm.weight", "conv1d.weight")
    tensors = load_file(source / "model.safetensors")
    tensors = {name: tensor if name.endswith(wide) else tensor.bfloat16() for name, tensor in tensors.items()}
    save_tensors(tensors, source / "model.safetensors")
    model, whole = load(source).model, load_bundle(source).model
    for name, parameter in model.named_parameters():
        assert torch.equal(parameter.detach().clone().float(), whole.get_parameter(name)), name
        is_wide = parameter.ndim == 1 or name.endswith(wide)
        assert as_stored(parameter).dtype == (torch.float32 if is_wide else torch.bfloat16), name
    found, wanted = (families.our_log_probs(one, families.probe()) for one in (model, whole))
    assert families.errors(found, wanted).max() < 1e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_inspect_gives_a_checkpoints_own_types_sizes_and_zeros(dtype, tmp_path):
    source, _ = families.checkpoint(tmp_path / "source")
    network = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    name = "model.layers.0.mlp.up_proj.weight"
    matrix = network.get_parameter(name).data
    matrix[0, :5], matrix[1, :2] = 0.0, -0.0
    network.save_pretrained(source)
    (facts,) = (tensor for tensor in inspect_tensors(source) if tensor.name == name)
    assert (f"torch.{facts.format}", facts.bytes) == (str(dtype), matrix.nbytes)
    assert facts.zeros == 7 / matrix.numel()
