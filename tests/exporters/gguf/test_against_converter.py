"""Each family's file is the one that llama.cpp's converter writes for the same tiny model."""

import json

import gguf
import numpy as np
import pytest

import parelm

from support import converter, families, foreign_tokenizers

pytestmark = pytest.mark.converter

_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
_SECTIONED_ROPE = {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}}
# The converter reads config.json in the words of the published ones, which transformers has since replaced.
AS_PUBLISHED = {
    "gpt2": {"n_ctx": 128},
    "gpt_neox": {"rotary_pct": 0.25},
    "granitemoehybrid": {"layer_types": ["mamba", "attention", "mamba", "mamba"]},
    "ministral": {"model_type": "mistral", "architectures": ["MistralForCausalLM"]},
    "qwen3_5_text": _SECTIONED_ROPE,
    "qwen3_5_moe_text": _SECTIONED_ROPE,
}
# Where the two files may differ, since llama.cpp does not read the key for that family, or as the reason says.
FREE_KEYS = {
    "gemma4_text": {"expert_count", "expert_feed_forward_length"},
    "ministral": {"context_length"},  # Ours ends at the sliding window, which llama.cpp does not apply.
    "mistral": {"context_length"},
    "phi3": {"attention.sliding_window", "rope.scaling.original_context_length"},
    "qwen3_5_text": {"full_attention_interval"},  # Ours lists the recurrent layers.
    "qwen3_5_moe_text": {"full_attention_interval"},
    "qwen3_moe": {"feed_forward_length"},
    "smollm3": {"attention.rope_pattern"},
}
# llama.cpp reads these of Qwen3.5 either way, and older releases only apart.
JOINED = {"attn_qkv_gate": ["attn_qkv", "attn_gate"], "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"]}
VOCABULARY = [f"tokenizer.ggml.{key}" for key in ("model", "tokens", "token_type", "merges", "eos_token_id")]


def both_files(source, model_type):
    config = source / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | AS_PUBLISHED.get(model_type, {})))
    flags = ["--no-mtp"] if model_type.startswith("qwen3_5") else []
    theirs = converter.convert(source, source.parent / "theirs.gguf", *flags)
    return gguf.GGUFReader(parelm.export(source, source.parent / "ours.gguf").path), gguf.GGUFReader(theirs)


def values_of(file, keys):
    return {key: file.fields[key].contents() for key in keys if key in file.fields}


@pytest.mark.parametrize("model_type", families.DECODERS)
def test_a_familys_metadata_and_tensors_are_the_converters(model_type, tmp_path):
    ours, theirs = both_files(families.checkpoint(tmp_path / "source", model_type)[0], model_type)
    prefix = theirs.fields["general.architecture"].contents() + "."
    free = {prefix + key for key in ("vocab_size", *FREE_KEYS.get(model_type, ()))}
    keys = ["general.architecture", *VOCABULARY, *(key for key in theirs.fields if key.startswith(prefix))]
    assert values_of(ours, set(keys) - free) == values_of(theirs, set(keys) - free)
    unseen = {tensor.name: tensor for tensor in ours.tensors}
    for tensor in theirs.tensors:
        role = tensor.name.split(".")[-2]
        parts = [unseen.pop(tensor.name.replace(role, part)) for part in JOINED.get(role, [role])]
        assert {part.tensor_type for part in parts} == {tensor.tensor_type}, tensor.name
        found = np.concatenate([part.data for part in parts]).squeeze()
        np.testing.assert_allclose(found, tensor.data.squeeze(), rtol=1e-6, err_msg=tensor.name)
    assert not unseen


def test_gemma_4s_vocabulary_is_the_converters(tmp_path):
    tokenizer = foreign_tokenizers.sentencepiece("gemma")
    source = families.saved(tmp_path / "source", families.network("gemma4_text", tokenizer), tokenizer)
    ours, theirs = (values_of(file, VOCABULARY) for file in both_files(source, "gemma4_text"))
    for values in (ours, theirs):  # The converter has no type for the unknown token.
        del values["tokenizer.ggml.token_type"][tokenizer.unknown_id]
    assert ours == theirs
