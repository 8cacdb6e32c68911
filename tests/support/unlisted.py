"""Tiny models of families that have no file of ours, which llama.cpp's converter knows."""

import json

import torch
import transformers

from support import families, tiny

# K-quants need rows that 256 divides.
SHAPE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 2}
COMPARED = ["cohere", "glm4", "granitemoe", "ministral3", "mixtral", "olmo3", "stablelm", "starcoder2"]
_SLIDE, _FULL = "sliding_attention", "full_attention"
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
_SHARED_EXPERT = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
SETTINGS = {
    "cohere": {"logit_scale": 0.5},
    "deepseek_v3": _SHARED_EXPERT
    | dict.fromkeys(("head_dim", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 32)
    | {"q_lora_rank": 64, "kv_lora_rank": 64, "num_key_value_heads": 4, "num_nextn_predict_layers": 0},
    "gemma3n_text": {
        "num_hidden_layers": 5,
        "num_kv_shared_layers": 0,
        "layer_types": [_SLIDE] * 4 + [_FULL],
        "activation_sparsity_pattern": [0.95] * 5,
        "hidden_size_per_layer_input": 256,
    },
    "glm4_moe": _SHARED_EXPERT | {"num_nextn_predict_layers": 1},
    "gpt_oss": {"rope_parameters": _YARN},
    "mamba2": {"intermediate_size": 512, "num_heads": 8, "n_groups": 1, "state_size": 16, "chunk_size": 16},
    "ministral3": {
        "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
    },
    "nemotron_h": {
        "num_hidden_layers": 3,
        "layers_block_type": ["mamba", "attention", "moe"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 64,
        "ssm_state_size": 16,
        "n_groups": 1,
        "chunk_size": 16,
        "n_routed_experts": 4,
        "moe_shared_expert_intermediate_size": 256,
    },
    "olmo3": {"num_hidden_layers": 4, "sliding_window": 16, "layer_types": [_SLIDE] * 3 + [_FULL]},
    "qwen3_next": {"num_hidden_layers": 4},
}


def network(model_type, tokenizer, **changes):
    """In bfloat16, as most are published. The usual random weights would be too large for this width."""
    torch.manual_seed(0)
    config = families.config(model_type, tokenizer, **SHAPE | SETTINGS.get(model_type, {}) | changes)
    made = tiny.scramble(transformers.AutoModelForCausalLM.from_config(config))
    with torch.no_grad():
        for parameter in made.parameters():
            if parameter.ndim > 1:
                parameter.mul_(0.4)
    return made.bfloat16()


def checkpoint(folder, model_type, **changes):
    tokenizer = tiny.tokenizer()
    return families.saved(folder, network(model_type, tokenizer, **changes), tokenizer)


def disguised(folder):
    """Renames a Llama's family to one that has no file here, and computes the same."""
    path = folder / "config.json"
    renamed = {"model_type": "seed_oss", "architectures": ["SeedOssForCausalLM"], "attention_bias": False}
    path.write_text(json.dumps(json.loads(path.read_text()) | renamed))
    return folder
