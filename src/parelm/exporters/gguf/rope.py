"""RoPE in llama.cpp's terms. Frequencies that it cannot work out are taken from transformers, as factors."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parelm.core.errors import UserError
from parelm.exporters.gguf.architecture import Decoder
from parelm.models.families.gguf import Feature
from parelm.models.hf import quiet_transformers, transformers_config

_NEVER_TURNS = 1e30  # The factor that stands for a frequency of 0.


class Rope(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


def rope_of(decoder: Decoder) -> Rope:
    settings, architecture = decoder.rope(), decoder.architecture
    if not settings:
        return Rope({}, {})
    full = next((layer for layer in decoder.layers if not decoder.sliding[layer]), 0)
    dimensions, kind = int(decoder.head_size(full) * decoder.rotated_share), settings["rope_type"]
    metadata: dict[str, Any] = {
        "rope.dimension_count": dimensions,
        "rope.freq_base": float(settings["rope_theta"]),
    }
    tensors, gain = {}, 1.0
    if kind == "linear":
        metadata |= {"rope.scaling.type": kind, "rope.scaling.factor": float(settings["factor"])}
    elif kind == "longrope":
        original = settings["original_max_position_embeddings"]
        metadata |= {"rope.scaling.type": kind, "rope.scaling.original_context_length": original}
        tensors["rope_factors_short.weight"], gain = _factors(decoder, dimensions, original)
        tensors["rope_factors_long.weight"], _ = _factors(decoder, dimensions, original + 1)
    elif not decoder.rope_is_native:
        tensors["rope_freqs.weight"], gain = _factors(decoder, dimensions)
    elif kind == "yarn":
        original = settings["original_max_position_embeddings"]
        factor = settings.get("factor") or decoder.config["max_position_embeddings"] / original
        metadata |= {
            "rope.scaling.type": kind,
            "rope.scaling.factor": float(factor),
            "rope.scaling.original_context_length": original,
        }
        # llama.cpp applies the usual one.
        gain = _factors(decoder, dimensions)[1] / (1 + 0.1 * math.log(factor))
    # The gain multiplies queries and keys alike, so it can also correct the scale of their products.
    gain *= math.sqrt(_score_correction(decoder))
    if not math.isclose(gain, 1):
        metadata["rope.scaling.attn_factor"] = gain
    if architecture.sliding_head_size:  # This graph insists on factors.
        tensors.setdefault("rope_freqs.weight", torch.ones(dimensions // 2))
    return Rope(metadata | _sliding_rope(decoder) | _rope_layout(decoder, dimensions), tensors)


def _factors(decoder: Decoder, dimensions: int, length: int | None = None) -> tuple[Tensor, float]:
    """What each plain frequency is divided by, and the gain on sines and cosines."""
    settings = decoder.rope()
    compute = quiet_transformers().modeling_rope_utils.ROPE_INIT_FUNCTIONS[settings["rope_type"]]
    layer_type = "full_attention" if decoder.has_sliding_rope else None
    frequencies, gain = compute(
        transformers_config(decoder.layout.config), seq_len=length, layer_type=layer_type
    )
    plain = settings["rope_theta"] ** -(torch.arange(0, dimensions, 2).double() / dimensions)
    return (plain / frequencies).clamp_max(_NEVER_TURNS).float(), float(gain)


def _score_correction(decoder: Decoder) -> float:
    """The model's scale on attention scores, over the one that llama.cpp takes for granted."""
    key, config = decoder.gguf.score_divisor_key, decoder.config
    if key is None:
        return 1.0
    is_wide = len(decoder.layers) == decoder.architecture.depth_with_wide_scale
    assumed = config["hidden_size"] // config["num_attention_heads"] if is_wide else decoder.head_size(0)
    return math.sqrt(assumed / config[key])


def _sliding_rope(decoder: Decoder) -> dict[str, Any]:
    if not (decoder.has_sliding_rope and any(decoder.sliding)):
        return {}
    settings = decoder.rope("sliding_attention")
    if settings["rope_type"] != "default" or settings.get("partial_rotary_factor", 1) != 1:
        raise UserError("llama.cpp cannot scale the RoPE of sliding layers.")
    size = decoder.head_size(decoder.sliding.index(True))
    own_size = {"rope.dimension_count_swa": size} if decoder.architecture.sliding_head_size else {}
    return {"rope.freq_base_swa": float(settings["rope_theta"]), **own_size}


def _rope_layout(decoder: Decoder, dimensions: int) -> dict[str, Any]:
    """Which layers and dimensions turn."""
    architecture = decoder.architecture
    if Feature.NO_ROPE in architecture.features:
        return {"rope.scaling.finetuned": any(decoder.rotating)}  # Granite's graphs read it as a switch.
    if Feature.ROPE_PATTERN in architecture.features:
        return {"attention.rope_pattern": decoder.rotating}
    if architecture.rope_sections:  # All three are at the same position in text, so any split would do.
        even = [(dimensions // 2 + 2 - axis) // 3 for axis in range(3)]
        return {"rope.dimension_sections": [*(decoder.rope().get("mrope_section") or even), 0][:4]}
    return {}
