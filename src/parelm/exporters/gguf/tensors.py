"""Where each of a model's tensors goes in a GGUF file, and how it changes on the way."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from parelm.core.errors import UserError
from parelm.exporters.gguf.architecture import Decoder
from parelm.models.families.gguf import Stored


@dataclass(frozen=True)
class Placement:
    """One tensor of the file. `rows` and `columns` index each layer of the source's `Weight.as_stack`."""

    source: str
    stored: Stored
    rows: Tensor | slice = field(default_factory=lambda: slice(None))
    columns: Tensor | None = None
    offset: float = 0.0  # Added to the values.


def placements(decoder: Decoder, vocab_size: int) -> list[Placement]:
    """Raises UserError if a tensor has no place, for then llama.cpp would compute something else."""
    family, found = decoder.family, []
    for source in (*decoder.layout.weights, *decoder.layout.buffers):
        in_block = re.fullmatch(rf"{re.escape(family.blocks)}\.(\d+)\.(.+)", source)
        layer, path = (int(in_block[1]), in_block[2]) if in_block else (None, source)
        parts = list(_Placer(decoder, source, layer, vocab_size).place(path))
        if not parts:
            raise UserError(f"llama.cpp's {decoder.architecture.name} has no place for {source}.")
        prefix = "" if layer is None else f"blk.{layer}."
        found += [
            replace(part, stored=replace(part.stored, name=prefix + part.stored.name)) for part in parts
        ]
    if decoder.architecture.needs_head and f"{family.head}.weight" not in decoder.layout.weights:
        found.append(
            Placement(f"{family.embedding}.weight", Stored("output.weight", float32=False), slice(vocab_size))
        )
    return found


def _module_names(decoder: Decoder) -> dict[str | None, str]:
    """Of the modules that keep their rows together."""
    family = decoder.family
    attention, ffn = family.attention, family.ffn
    names = {
        family.embedding: "token_embd",
        family.final_norm: "output_norm",
        family.head: "output",
        attention.norm_before: "attn_norm",
        attention.norm_after: "post_attention_norm",
        attention.output: "attn_output",
        ffn.norm_before: "ffn_norm",
        ffn.norm_after: "post_ffw_norm",
        ffn.output: f"ffn_down{_ffn_suffix(decoder)}",
    }
    names.update(zip(attention.qk_norms, ("attn_q_norm", "attn_k_norm"), strict=False))
    names.update(decoder.gguf.names)
    return names


def _ffn_suffix(decoder: Decoder) -> str:
    return "_shexp" if decoder.has_experts and decoder.architecture.shared_expert else ""


@dataclass(frozen=True)
class _Placer:
    decoder: Decoder
    source: str
    layer: int | None
    vocab_size: int

    def place(self, path: str) -> Iterator[Placement]:
        decoder, experts = self.decoder, self.decoder.family.experts
        if (stored := decoder.gguf.stored.get(path)) is not None:
            yield self._with_value_heads(stored)
        elif experts is not None and path == f"{experts.router}.weight":
            yield Placement(self.source, Stored("ffn_gate_inp.weight"))
        elif self.source in decoder.layout.weights:
            module, _, suffix = path.rpartition(".")
            if experts is not None and module == experts.module:
                module, suffix = path, "weight"
            for name, rows in self._parts(module).items():
                if suffix == "weight" or (suffix == "bias" and name in decoder.architecture.biases):
                    offset = (
                        decoder.family.gain_offset if name.endswith("norm") and suffix == "weight" else 0.0
                    )
                    yield Placement(
                        self.source, Stored(f"{name}.{suffix}", float32=False), rows, offset=offset
                    )

    def _parts(self, module: str) -> dict[str, Tensor | slice]:
        """The tensors that a module's rows become."""
        family, weight = self.decoder.family, self.decoder.layout.weights[self.source]
        if module in family.attention.inputs:
            return self._qkv(family.attention.inputs.index(module))
        if weight.is_experts:
            return (
                self._halves("_exps") if module.endswith("gate_up_proj") else {"ffn_down_exps": slice(None)}
            )
        if module in family.ffn.inputs:
            suffix = _ffn_suffix(self.decoder)
            if family.ffn.fused and not self.decoder.architecture.fused:
                return self._halves(suffix)
            return {f"ffn_{'up' if module == family.ffn.inputs[-1] else 'gate'}{suffix}": slice(None)}
        if (name := _module_names(self.decoder).get(module)) is None:
            return {}
        # Padding must never be sampled.
        return {name: slice(self.vocab_size if weight.is_embedding else None)}

    def _halves(self, suffix: str) -> dict[str, Tensor | slice]:
        weight = self.decoder.layout.weights[self.source]
        half = weight.parameter.shape[int(weight.is_experts)] // 2
        return {f"ffn_gate{suffix}": slice(half), f"ffn_up{suffix}": slice(half, None)}

    def _qkv(self, index: int) -> dict[str, Tensor | slice]:
        decoder, attention = self.decoder, self.decoder.family.attention
        assert self.layer is not None
        weight, size = decoder.layout.weights[self.source], decoder.head_size(self.layer)
        rows = torch.arange(weight.parameter.shape[-1 if weight.transposed else 0])
        if attention.fused_by_head:
            rows = rows.view(-1, 3, size).transpose(0, 1).flatten()
        if len(attention.inputs) > 1:
            parts = {("attn_q", "attn_k", "attn_v")[index]: rows}
        elif decoder.architecture.fused:
            parts = {"attn_qkv": rows}
        else:
            keys = decoder.kv_heads(self.layer) * size
            parts = dict(
                zip(
                    ("attn_q", "attn_k", "attn_v"),
                    rows.split([len(rows) - 2 * keys, keys, keys]),
                    strict=True,
                )
            )
        turned = ("attn_q", "attn_k") if decoder.architecture.adjacent_rope else ()
        return {
            name: part.view(-1, 2, size // 2).mT.flatten() if name in turned else part
            for name, part in parts.items()
        }

    def _with_value_heads(self, stored: Stored) -> Placement:
        """In transformers value head j reads key head j // r, and in llama.cpp key head j mod the key heads."""
        if stored.value_heads is None:
            return Placement(self.source, stored)
        config, weight = self.decoder.config, self.decoder.layout.weights[self.source]
        groups, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
        count = weight.inputs if stored.value_heads == "columns" else len(weight.parameter)
        first = count - heads * config["linear_value_head_dim"] if stored.value_heads == "last_rows" else 0
        values = torch.arange(first, count).view(groups, heads // groups, -1).transpose(0, 1).flatten()
        if stored.value_heads == "columns":
            return Placement(self.source, stored, columns=values)
        return Placement(self.source, stored, torch.cat([torch.arange(first), values]))
