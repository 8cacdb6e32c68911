"""A model's settings under GGUF's keys."""

import math
from typing import Any

from parelm.exporters.gguf.architecture import Decoder
from parelm.models.families.gguf import Feature
from parelm.models.io.origin import ORIGIN, Origin


def architecture_metadata(decoder: Decoder) -> dict[str, Any]:
    """Keys lack the architecture's prefix. A value's Python type gives its type in the file."""
    config, gguf = decoder.config, decoder.gguf
    metadata = {
        "block_count": len(decoder.layers),
        "context_length": decoder.context,
        "embedding_length": config["hidden_size"],
        f"attention.layer_norm{'_rms' if gguf.rms_norm else ''}_epsilon": float(config[gguf.norm_eps_key]),
        **_attention(decoder),
        **_feed_forward(decoder),
        **decoder.architecture.constants,
    }
    metadata |= {name: float(config[key]) for name, key in gguf.floats.items() if config.get(key) is not None}
    metadata |= {name: bool(config[key]) for name, key in gguf.flags.items()}
    for name, keys in gguf.integers.items():
        unused = (name.startswith("expert") and not decoder.has_experts) or (
            name.startswith("ssm") and Feature.RECURRENCE not in decoder.architecture.features
        )
        if not unused:
            metadata[name] = math.prod(
                config[key] or 0 for key in ([keys] if isinstance(keys, str) else keys)
            )
    return metadata


def _one_or_each(values: list[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else values


def _attention(decoder: Decoder) -> dict[str, Any]:
    architecture, sliding = decoder.architecture, decoder.sliding
    kv_heads = list(map(decoder.kv_heads, decoder.layers))
    metadata: dict[str, Any] = {"attention.head_count": decoder.config["num_attention_heads"]}
    if architecture.recurrence_marked_by == "list":
        metadata["attention.recurrent_layers"] = decoder.recurrent
    else:
        kv_heads = [0 if recurs else count for count, recurs in zip(kv_heads, decoder.recurrent, strict=True)]
    metadata["attention.head_count_kv"] = _one_or_each(kv_heads)
    head_sizes = {"": decoder.head_size(sliding.index(False) if False in sliding else 0)}
    if architecture.sliding_head_size:
        head_sizes["_swa"] = decoder.head_size(sliding.index(True))
    for suffix, size in head_sizes.items():
        metadata |= {f"attention.key_length{suffix}": size, f"attention.value_length{suffix}": size}
    return metadata | _window(decoder) if Feature.WINDOW in architecture.features else metadata


def _window(decoder: Decoder) -> dict[str, Any]:
    sliding, period = decoder.sliding, decoder.architecture.window_period
    if not any(sliding):
        if decoder.has_sliding_rope:
            return {}
        # These graphs insist on a sliding layer, and a window as long as the context hides nothing.
        return {
            "attention.sliding_window": decoder.context,
            "attention.sliding_window_pattern": [True] * len(sliding),
        }
    is_usual = period is not None and sliding == [(layer + 1) % period != 0 for layer in decoder.layers]
    pattern = {} if is_usual else {"attention.sliding_window_pattern": sliding}
    return {"attention.sliding_window": decoder.config["sliding_window"], **pattern}


def _feed_forward(decoder: Decoder) -> dict[str, Any]:
    ffn, experts = decoder.family.ffn, decoder.family.experts
    dense = [
        decoder.inputs_of(layer, ffn.output)
        for layer in decoder.layers
        if decoder.has(layer, f"{ffn.output}.weight")
    ]
    if experts is None or not decoder.has_experts:
        return {"feed_forward_length": _one_or_each(dense)}
    routed = decoder.layout.weights[f"{decoder.family.blocks}.0.{experts.module}.down_proj"]
    metadata: dict[str, Any] = {"expert_count": len(routed.parameter), "feed_forward_length": routed.inputs}
    if dense:
        key = (
            "expert_shared_feed_forward_length"
            if decoder.architecture.shared_expert
            else "feed_forward_length"
        )
        metadata[key] = _one_or_each(dense)
    return metadata


def general_metadata(config: dict[str, Any]) -> dict[str, Any]:
    """The model's name, its license, and what it was made from. Keys lack the prefix `general`."""
    if ORIGIN not in config:
        return {}
    origin = Origin(**config[ORIGIN])
    named = {
        "name": origin.name,
        "license": origin.license,
        "license.name": origin.license_name,
        "license.link": origin.license_link,
        "base_model.count": len(origin.base_models),
    }
    for index, base in enumerate(origin.base_models):
        organization, _, name = base.rpartition("/")
        named |= {
            f"base_model.{index}.name": name,
            f"base_model.{index}.organization": organization,
            f"base_model.{index}.repo_url": f"https://huggingface.co/{base}",
        }
    return {key: value for key, value in named.items() if value}
