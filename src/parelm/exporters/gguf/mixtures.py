"""The size of the file that llama.cpp's quantizer makes under one of its names, such as Q4_K_M.

Each name is a mixture: a usual type, and others for some tensors. These are its choices for a dense model, given an
importance matrix. With eight experts it spends more on attention, which is not counted here.
"""

import re
from typing import NamedTuple

import gguf

from parelm.exporters.gguf.source import is_quantizable
from parelm.exporters.gguf.writer import planned_tensors, size_with
from parelm.formats.gguf_file import GgufFile
from parelm.models.io.folder import Bundle
from parelm.models.task_model import body_of

_USUAL = {
    **{name: name for name in ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q6_k")},
    **{name: name for name in ("iq2_xxs", "iq2_xs", "iq3_xxs", "iq3_s", "iq4_xs", "iq4_nl")},
    **{f"q{bits}_k_{size}": f"q{bits}_k" for bits in (3, 4, 5) for size in "sm"},
    "q2_k_s": "q2_k",
    "q3_k_l": "q3_k",
    "iq2_s": "iq2_xs",
    "iq2_m": "iq2_s",
    "iq3_xs": "iq3_s",
    "iq3_m": "iq3_s",
}
_ALIASES = {f"q{bits}_k": f"q{bits}_k_m" for bits in (3, 4, 5)}
MIXTURES = sorted([*_USUAL, *_ALIASES])

# Where 256 does not divide a row. The IQ formats give way to iq4_nl.
_NARROW = {"q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
_TWO_BIT_STEP = {"iq2_xxs": "q2_k", "iq2_xs": "q2_k", "iq2_s": "iq3_s", "iq2_m": "iq3_s"}


class _Place(NamedTuple):
    layer: int
    layers: int
    shares_values: (
        bool  # Four or more query heads to a value head make values small, and so cheap to keep well.
    )

    def among_first(self, part: int) -> bool:
        return self.layer < self.layers // part

    @property
    def is_outer(self) -> bool:
        return self.among_first(8) or self.layer >= 7 * self.layers // 8

    @property
    def is_favored(self) -> bool:
        return self.is_outer or (self.layer - self.layers // 8) % 3 == 2


def _exceptions(role: str, place: _Place) -> dict[str, str | None]:
    """By mixture, the type of a tensor that does not take the usual one."""

    def when(condition: bool, choice: str, *mixtures: str) -> dict[str, str | None]:
        return dict.fromkeys(mixtures, choice) if condition else {}

    favored = when(place.is_favored, "q6_k", "q4_k_m", "q5_k_m")
    if role == "output":
        return dict.fromkeys(_USUAL, "q6_k") | when(True, "q5_k", *_TWO_BIT_STEP, "iq3_xxs") | {"q8_0": None}
    if role == "token_embd":
        return {**_TWO_BIT_STEP, "iq3_xxs": "iq3_s"}
    if role in ("attn_v", "attn_qkv"):
        return {
            **_TWO_BIT_STEP,
            "q2_k": "q3_k",
            "iq3_m": "q4_k",
            "q3_k_m": "q5_k" if place.layer < 2 else "q4_k",
            "q3_k_l": "q5_k",
            **when(
                place.shares_values, "q4_k", *_TWO_BIT_STEP, "q2_k", "q2_k_s", "iq3_xxs", "iq3_xs", "iq3_s"
            ),
            **when(place.shares_values, "q5_k", "iq4_nl", "iq4_xs"),
            **when(place.layer < 4, "q5_k", "q4_k_s"),
            **favored,
        }
    if role in ("attn_q", "attn_k"):
        return {"iq3_xs": "iq3_xxs", "iq3_xxs": "iq2_s"}
    if role == "attn_output":
        return {
            **when(True, "iq3_s", "iq2_s", "iq2_m", "iq3_xxs"),
            "q2_k": "q3_k",
            "q3_k_m": "q4_k",
            "iq3_m": "q4_k",
            "q3_k_l": "q5_k",
        }
    if role.startswith("ffn_down"):
        early = {
            **_TWO_BIT_STEP,
            "q2_k_s": "q4_k",
            "iq3_m": "q4_k",
            "q4_k_s": "q5_k",
            "q4_0": "q4_1",
            "q5_0": "q5_1",
        }
        return {
            "q2_k": "q3_k",
            "q3_k_m": "q5_k" if place.among_first(16) else "q4_k",
            "q3_k_l": "q5_k",
            **(early if place.among_first(8) else {}),
            **favored,
        }
    return when(role.startswith(("ffn_gate", "ffn_up")) and not place.is_outer, "iq3_xxs", "iq3_xs")


def mixture_size(bundle: Bundle, mixture: str, source: GgufFile | None = None) -> int:
    """Of the `source`, if it is given, or else of our own 16-bit file."""
    mixture = _ALIASES.get(mixture, mixture)
    entries = planned_tensors(bundle) if source is None else source.entries
    config = body_of(bundle.model).huggingface_layout().config
    heads = config.get("num_attention_heads") or 1
    shares_values = heads // (config.get("num_key_value_heads") or heads) >= 4
    found = [re.fullmatch(r"(?:blk\.(\d+)\.)?(.+?)(?:\.weight)?", entry.name) for entry in entries]
    places = [(int(match[1] or 0), match[2]) for match in found if match is not None]
    layers, is_tied = 1 + max(layer for layer, _ in places), (0, "output") not in places
    retyped = []
    for entry, (layer, role) in zip(entries, places, strict=True):
        if is_quantizable(entry):
            role = "output" if role == "token_embd" and is_tied else role
            choice = _exceptions(role, _Place(layer, layers, shares_values)).get(mixture) or _USUAL[mixture]
            if entry.shape[-1] % gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[choice.upper()]][0]:
                choice = "q8_0" if role == "output" else _NARROW.get(choice, "iq4_nl")
            entry = entry._replace(type=choice.upper())
        retyped.append(entry)
    return size_with(bundle, retyped) if source is None else source.size_with(retyped)
