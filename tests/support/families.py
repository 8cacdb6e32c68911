"""A tiny model of any registered family, so that a new family file joins the shared tests by itself."""

import json

import torch
import transformers

from parelm.models.families.registry import families

from support import tiny

WINDOW = 8
LAYERS = 4
# For whichever of these keys a family's config has. None is a default that a wrong reading would share.
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "hidden_dim": 96,
    "rms_norm_eps": 1e-3,
    "query_pre_attn_scalar": 24,
    "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 3.0,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.5,
    "num_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "moe_intermediate_size": 32,
    "shared_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
    "block_multiple_of": 32,
    "hidden_size_per_layer_input": 32,
}
_SLIDE, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
# What the defaults would leave untried in so few layers.
PARTICULAR = {
    "gemma2": {"sliding_window": WINDOW},
    "gemma3_text": {
        "sliding_window": WINDOW,
        "layer_types": [_SLIDE, _SLIDE, _FULL, _SLIDE],
        "attn_logit_softcapping": None,
    },
    "gemma4_text": {
        "sliding_window": WINDOW,
        "layer_types": [_SLIDE, _FULL, _SLIDE, _FULL],
        "global_head_dim": 32,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    },
    # Its delta rule normalizes with 1e-6 in transformers, and with this in llama.cpp.
    "qwen3_5_text": {"rms_norm_eps": 1e-6},
    "qwen3_5_moe_text": {"rms_norm_eps": 1e-6},
    "electra": {"embedding_size": 32},
    "modernbert": {"local_attention": WINDOW, "cls_token_id": 0, "sep_token_id": 0},
    "mistral": {"sliding_window": 64},
    "ministral": {"sliding_window": 64, "layer_types": [_FULL, _SLIDE] * 2},
    "lfm2": {"layer_types": ["conv", _FULL, "conv", _FULL]},
    "granitemoehybrid": {"layer_types": [_LINEAR, _FULL, _LINEAR, _LINEAR]},
}
DENSE_GRANITE = {"layer_types": [_FULL] * LAYERS, "num_local_experts": 0, "num_experts_per_tok": 0}
MODEL_TYPES = sorted(families())
DECODERS = [name for name in MODEL_TYPES if families()[name].sequence_head is None]


def config(model_type, tokenizer, padding=0, **changes):
    defaults = transformers.AutoConfig.for_model(model_type)
    keys = {*json.loads(defaults.to_json_string(use_diff=False)), *defaults.attribute_map}
    settings = {key: value for key, value in SMALL.items() if key in keys}
    settings |= {key: tokenizer.vocab_size + padding for key in keys if key.startswith("vocab_size")}
    ids = {
        "bos_token_id": tokenizer.eos_id,
        "eos_token_id": tokenizer.eos_id,
        "pad_token_id": tokenizer.pad_id,
    }
    return transformers.AutoConfig.for_model(
        model_type, **settings | ids | PARTICULAR.get(model_type, {}) | changes
    )


def network(model_type, tokenizer, **changes):
    """Straight from transformers, with random gains, biases and scales."""
    torch.manual_seed(0)
    auto = transformers.AutoModelForCausalLM if model_type in DECODERS else transformers.AutoModelForMaskedLM
    made = tiny.scramble(auto.from_config(config(model_type, tokenizer, **changes)))
    for name, buffer in made.named_buffers():
        if name.endswith("scalar"):
            buffer.uniform_(0.5, 1.5)
    return made


def saved(folder, made, tokenizer):
    made.save_pretrained(folder)
    tokenizer.save(folder)
    return folder


def checkpoint(folder, model_type="llama", **changes):
    """The folder, and the network in it."""
    tokenizer = tiny.tokenizer().with_tokens([] if model_type in DECODERS else ["[MASK]"])
    made = network(model_type, tokenizer, **changes)
    return saved(folder, made, tokenizer), made


def probe(tokens=40):
    return torch.tensor(tiny.tokenizer().encode(tiny.story(12, seed=3))[:tokens])


@torch.no_grad()
def log_probs_of(made, ids):
    """Of a network of transformers."""
    return made(ids[None]).logits[0].log_softmax(-1)


@torch.no_grad()
def our_log_probs(model, ids):
    return model.log_probs(model(ids[None]).hidden)[0]


def llama_cpp_log_probs(path, ids):
    """Through llama-cpp-python's own interface, with no code of ours."""
    from llama_cpp import Llama

    model = Llama(str(path), n_ctx=256, logits_all=True, verbose=False, n_threads=1, n_threads_batch=1)
    model.eval(ids.tolist())
    return torch.tensor(model.scores[: len(ids)]).log_softmax(-1)


def errors(found, wanted):
    """At each position, relative to the spread of the logits."""
    return (found - wanted).std(-1) / wanted.std(-1)


def long_rope(original, pairs=8, **settings):
    factors = {
        "short_factor": torch.linspace(1, 2, pairs).tolist(),
        "long_factor": torch.linspace(2, 9, pairs).tolist(),
    }
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": original}
    return {"max_position_embeddings": 4 * original, "rope_parameters": rope | factors | settings}
