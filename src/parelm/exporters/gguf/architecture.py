"""Chooses which of llama.cpp's architectures holds a model, from what the model needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from parelm.core.errors import UserError
from parelm.exporters.layout import Exported
from parelm.exporters.settings import require_settings
from parelm.models.families.base import Family
from parelm.models.families.gguf import Architecture, Feature, Gguf
from parelm.models.families.registry import family_of

# GPT-2's names for the common settings.
_ALIASES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
}
_NATIVE_ROPE = ("default", "dynamic", "linear")  # Within the model's context, dynamic RoPE is the default.


@dataclass(frozen=True)
class Decoder:
    """A model's settings in the terms that llama.cpp asks for. Lists have an entry for each layer."""

    layout: Exported
    family: Family
    gguf: Gguf

    @classmethod
    def of(cls, layout: Exported) -> "Decoder":
        family = family_of(layout.config)
        if family is None or family.gguf is None:
            raise UserError(f"GGUF export does not know {layout.config['model_type']} models.")
        require_settings(layout.config, family.gguf.requires, "GGUF")
        for first, second in family.gguf.equal:
            if layout.config[first] != layout.config[second]:
                raise UserError(f"llama.cpp needs {first} and {second} to be equal.")
        decoder = cls(layout, family, family.gguf)
        if decoder.architecture.sliding_head_size:
            decoder._check_shared_layers()
        return decoder

    def _check_shared_layers(self) -> None:
        """llama.cpp takes shared keys from the last two layers that have their own: a sliding and a full one."""
        shared = self.config["num_kv_shared_layers"]
        own = self.sliding[: len(self.sliding) - shared]
        if len(set(own)) < 2 or (shared and own[-2:] != [True, False]):
            raise UserError(
                f"llama.cpp cannot run {self.family.title} with this order of sliding and full layers."
            )

    @cached_property
    def config(self) -> dict[str, Any]:
        return {_ALIASES.get(key, key): value for key, value in self.layout.config.items()}

    @property
    def layers(self) -> range:
        return range(self.config["num_hidden_layers"])

    def has(self, layer: int, name: str) -> bool:
        return f"{self.family.blocks}.{layer}.{name}" in self.layout.weights

    def inputs_of(self, layer: int, module: str) -> int:
        return self.layout.weights[f"{self.family.blocks}.{layer}.{module}.weight"].inputs

    def of_layer(self, layer: int) -> dict[str, Any]:
        """The config, with what a layer has of its own."""
        own = {
            int(index): settings for index, settings in (self.config.get("per_layer_config") or {}).items()
        }
        return self.config | own.get(layer, {})

    def head_size(self, layer: int) -> int:
        config = self.of_layer(layer)
        return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]

    def kv_heads(self, layer: int) -> int:
        config = self.of_layer(layer)
        return config.get("num_key_value_heads") or config["num_attention_heads"]

    @cached_property
    def recurrent(self) -> list[bool]:
        return [not self.has(layer, f"{self.family.attention.output}.weight") for layer in self.layers]

    @cached_property
    def has_experts(self) -> bool:
        experts = self.family.experts
        return experts is not None and any(
            self.has(layer, f"{experts.module}.down_proj") for layer in self.layers
        )

    @cached_property
    def sliding(self) -> list[bool]:
        if not (self.family.attention.slides and self.config.get("sliding_window")):
            return [False] * len(self.layers)
        kinds = self.config.get("layer_types") or ["sliding_attention"] * len(self.layers)
        return [kind == "sliding_attention" for kind in kinds]

    @property
    def window(self) -> int | None:
        """None unless it hides something within the model's context."""
        if any(self.sliding) and self.config["sliding_window"] < self.config["max_position_embeddings"]:
            return self.config["sliding_window"]
        return None

    @cached_property
    def rotating(self) -> list[bool]:
        """Whether each layer has RoPE."""
        setting = "rope" if self.gguf.rope_layers_key is None else self.config[self.gguf.rope_layers_key]
        if isinstance(setting, list):
            return [bool(setting[layer]) for layer in self.layers]
        return [setting == "rope"] * len(self.layers)

    def rope(self, kind: str = "full_attention") -> Mapping[str, Any]:
        """The RoPE settings of a kind of layer, or nothing for a model with learned positions."""
        settings = self.config.get("rope_parameters") or {}
        return (settings.get(kind) or {}) if self.has_sliding_rope else settings

    @property
    def has_sliding_rope(self) -> bool:
        """Whether each kind of layer has RoPE settings of its own."""
        return "rope_type" not in (self.config.get("rope_parameters") or {"rope_type": None})

    @property
    def rope_is_native(self) -> bool:
        """Whether llama.cpp works its frequencies out by itself."""
        rope = self.rope()
        if rope.get("rope_type") == "yarn":
            bounds = rope.get("beta_fast") or 32, rope.get("beta_slow") or 1
            return bounds == (32, 1) and rope.get("truncate", True) and not self.has_sliding_rope
        return rope.get("rope_type", "default") in _NATIVE_ROPE

    @property
    def rotated_share(self) -> float:
        """Of each head. Proportional RoPE covers it all, with frequencies of 0 for the rest."""
        rope = self.rope()
        return 1.0 if rope.get("rope_type") == "proportional" else rope.get("partial_rotary_factor") or 1.0

    def _lacks(self, architecture: Architecture) -> list[Feature]:
        is_long = self.rope().get("rope_type") == "longrope"
        period = architecture.rope_period
        usual = [period is None or (layer + 1) % period != 0 for layer in self.layers]
        unusual_rope = self.rotating != usual
        lacks_rope = not any(self.rotating) and Feature.NO_ROPE in architecture.features
        queries = self.head_size(0) * self.config["num_attention_heads"]
        needs = {
            Feature.WINDOW: self.window is not None,
            Feature.FREE_HEAD_SIZE: queries != self.config["hidden_size"],
            Feature.OWN_HEAD: f"{self.family.head}.weight" in self.layout.weights,
            Feature.ROPE_FACTORS: not (self.rope_is_native or is_long),
            Feature.LONG_ROPE: is_long,
            Feature.PARTIAL_ROPE: self.rotated_share != 1,
            Feature.ROPE_PATTERN: unusual_rope and not lacks_rope,
            Feature.EXPERTS: self.has_experts,
            Feature.RECURRENCE: any(self.recurrent),
        }
        return [
            feature for feature, needed in needs.items() if needed and feature not in architecture.features
        ]

    @cached_property
    def architecture(self) -> Architecture:
        """The first that lacks at most a window, up to which it is exact. Fewer programs know the later ones."""
        for architecture in self.gguf.architectures:
            if self._lacks(architecture) in ([], [Feature.WINDOW]):
                return architecture
        lacking = min(map(self._lacks, self.gguf.architectures), key=len)
        what = " and ".join(feature.value for feature in lacking)
        raise UserError(f"llama.cpp cannot run {self.family.title} with {what}.")

    @property
    def loses_window(self) -> bool:
        return self.window is not None and Feature.WINDOW not in self.architecture.features

    @property
    def context(self) -> int:
        """The most tokens for which llama.cpp computes what the model does."""
        return self.config["sliding_window" if self.loses_window else "max_position_embeddings"]
