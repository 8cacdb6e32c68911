"""llama.cpp computes what transformers does, for every family and for each thing that one may do."""

import json

import gguf
import pytest

import parelm
from parelm.core.errors import UserError

from support import families
from support.families import DENSE_GRANITE, WINDOW, long_rope
from support.foreign_tokenizers import sentencepiece

_SLIDE, _FULL = "sliding_attention", "full_attention"
_SOME_SLIDE = {"use_sliding_window": True, "sliding_window": WINDOW, "layer_types": [_FULL, _SLIDE] * 2}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 100.0}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1000.0}


# The family, its settings, and the architecture that llama.cpp is to run it as.
VARIANTS = {
    "llama3-rope": ("llama", {"rope_parameters": _LLAMA3, "tie_word_embeddings": True}, "llama"),
    "linear-rope": ("llama", {"rope_parameters": _LINEAR}, "llama"),
    "dynamic-rope": ("llama", {"rope_parameters": _LINEAR | {"rope_type": "dynamic"}}, "llama"),
    "yarn": ("qwen3", {"rope_parameters": _YARN}, "qwen3"),
    "yarn-with-a-gain": ("qwen2", {"rope_parameters": _YARN | {"attention_factor": 1.4}}, "qwen2"),
    "yarn-with-other-bounds": ("qwen2", {"rope_parameters": _YARN | {"beta_fast": 2.0}}, "llama"),
    "biases-and-wide-heads": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}, "llama"),
    "padding-rows": ("qwen2", {"padding": 7}, "qwen2"),
    "no-window": ("mistral", {"sliding_window": None}, "llama"),
    "window-past-the-context": ("mistral", {"sliding_window": 4096}, "llama"),
    "other-layers-without-rope": ("smollm3", {"no_rope_layers": [1, 0, 1, 1]}, "granite_swa"),
    "those-and-a-window": ("smollm3", _SOME_SLIDE | {"no_rope_layers": [1, 0, 1, 1]}, "granite_swa"),
    "phi-short-factors": ("phi3", long_rope(256), "phi3"),
    "phi-long-factors": ("phi3", long_rope(32), "phi3"),
    "phi-4-mini": (
        "phi3",
        long_rope(32, 6, partial_rotary_factor=0.75) | {"tie_word_embeddings": True},
        "phi3",
    ),
    "neox-in-sequence": ("gpt_neox", {"use_parallel_residual": False}, "gptneox"),
    "neox-tied": ("gpt_neox", {"tie_word_embeddings": True}, "gptneox"),
    "olmo-tied": ("olmo2", {"tie_word_embeddings": True}, "olmo2"),
    "gemma2-uncapped": (
        "gemma2",
        {"attn_logit_softcapping": None, "final_logit_softcapping": None},
        "gemma2",
    ),
    "gemma2-other-pattern": ("gemma2", {"layer_types": [_FULL, _SLIDE, _SLIDE, _SLIDE]}, "gemma2"),
    "gemma2-27b-depth": (
        "gemma2",
        {"num_hidden_layers": 46, "head_dim": 32, "query_pre_attn_scalar": 16},
        "gemma2",
    ),
    "gemma3-linear-rope": (
        "gemma3_text",
        {"rope_parameters": {_FULL: _LINEAR, _SLIDE: {"rope_type": "default", "rope_theta": 50.0}}},
        "gemma3",
    ),
    "gemma3-all-sliding": ("gemma3_text", {"layer_types": [_SLIDE] * 4}, "gemma3"),
    "gemma3-none-sliding": ("gemma3_text", {"layer_types": [_FULL] * 4}, "gemma3"),
    "gemma4-experts": (
        "gemma4_text",
        {
            "enable_moe_block": True,
            "top_k_experts": 2,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "num_kv_shared_layers": 0,
            "hidden_size_per_layer_input": 0,
        },
        "gemma4",
    ),
    "granite4-dense": ("granitemoehybrid", DENSE_GRANITE | {"position_embedding_type": "rope"}, "granite"),
    "granite4-dense-without-rope": ("granitemoehybrid", DENSE_GRANITE, "granite"),
    "granite4-mamba-groups": (
        "granitemoehybrid",
        {"num_local_experts": 0, "mamba_n_groups": 2},
        "granitehybrid",
    ),
    "qwen3.5-one-value-head-each": ("qwen3_5_text", {"linear_num_value_heads": 2}, "qwen35"),
}


def architecture(path):
    return gguf.GGUFReader(path).fields["general.architecture"].contents()


def errors_in_llama_cpp(path, network, tokens=40):
    ids = families.probe(tokens)
    found = families.llama_cpp_log_probs(path, ids)
    return families.errors(found, families.log_probs_of(network, ids)[:, : found.shape[1]])


@pytest.mark.sweep
@pytest.mark.llama
@pytest.mark.parametrize("model_type", families.DECODERS)
def test_llama_cpp_gives_the_originals_logits_past_any_window(model_type, tmp_path):
    source, network = families.checkpoint(tmp_path / "source", model_type)
    parelm.export(source, tmp_path / "a.gguf", weights="f32")
    assert errors_in_llama_cpp(tmp_path / "a.gguf", network).max() < 0.01


@pytest.mark.sweep
@pytest.mark.llama
@pytest.mark.parametrize("variant", VARIANTS)
def test_llama_cpp_gives_the_originals_logits_under_other_settings(variant, tmp_path):
    model_type, settings, expected = VARIANTS[variant]
    source, network = families.checkpoint(tmp_path / "source", model_type, **settings)
    parelm.export(source, tmp_path / "a.gguf", weights="f32")
    assert architecture(tmp_path / "a.gguf") == expected
    assert errors_in_llama_cpp(tmp_path / "a.gguf", network).max() < 0.01


@pytest.mark.llama
@pytest.mark.parametrize(
    ("model_type", "settings", "expected"),
    [
        ("mistral", {"sliding_window": WINDOW}, "llama"),
        ("phi3", {"sliding_window": WINDOW}, "phi3"),
        ("qwen2", _SOME_SLIDE, "qwen2"),
        ("qwen3", _SOME_SLIDE, "qwen3"),
    ],
)
def test_a_window_that_llama_cpp_lacks_becomes_the_files_context(
    model_type, settings, expected, tmp_path, caplog
):
    source, network = families.checkpoint(tmp_path / "source", model_type, **settings)
    parelm.export(source, tmp_path / "a.gguf", weights="f32")
    assert f"context is the window's {WINDOW} tokens" in caplog.text
    assert gguf.GGUFReader(tmp_path / "a.gguf").fields[f"{expected}.context_length"].contents() == WINDOW
    assert errors_in_llama_cpp(tmp_path / "a.gguf", network, WINDOW).max() < 0.01


@pytest.mark.llama
def test_a_mistral_config_with_layer_types_is_a_llama_in_gguf(tmp_path):
    source, network = families.checkpoint(tmp_path / "source", "mistral", sliding_window=128)
    config = json.loads((source / "config.json").read_text()) | {"layer_types": [_FULL, _SLIDE] * 2}
    (source / "config.json").write_text(json.dumps(config))
    parelm.export(source, tmp_path / "a.gguf", weights="f32")
    assert architecture(tmp_path / "a.gguf") == "llama"
    assert errors_in_llama_cpp(tmp_path / "a.gguf", network).max() < 0.01


@pytest.mark.parametrize(
    ("options", "kind"), [({}, "gemma4"), ({"extra": ["\n", ".\n"], "merges": [(".", "\n")]}, "llama")]
)
def test_gemma_4s_vocabulary_has_the_merges_that_ollama_tokenizes_by(options, kind, tmp_path):
    tokenizer = sentencepiece("gemma", **options)
    source = families.saved(tmp_path / "source", families.network("gemma4_text", tokenizer), tokenizer)
    fields = gguf.GGUFReader(parelm.export(source, tmp_path / "a.gguf").path).fields
    assert fields["tokenizer.ggml.model"].contents() == kind
    assert set(fields["tokenizer.ggml.merges"].contents()) == set(map(" ".join, tokenizer.merges))


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("qwen3", {"attention_bias": True}, r"no place for model.layers.0.self_attn.o_proj.bias"),
        ("gemma2", {"tie_word_embeddings": False}, "a head that is not tied.*Export to hf"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob = False"),
        ("lfm2", {"conv_bias": True}, "no place for.*bias"),
        ("llama", {"hidden_act": "relu"}, "hidden_act = 'relu'"),
        ("qwen3_5_text", {"linear_value_head_dim": 16}, "linear_value_head_dim to be equal"),
        ("olmo2", {"rope_parameters": _LLAMA3}, "this kind of RoPE scaling"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused_by_name(model_type, settings, message, tmp_path):
    source, _ = families.checkpoint(tmp_path / "source", model_type, **settings)
    with pytest.raises(UserError, match=message):
        parelm.export(source, tmp_path / "a.gguf")
