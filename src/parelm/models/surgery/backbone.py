"""Where a Transformer keeps its blocks, heads and FFN channels, and how to take some of them out."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from parelm.core.errors import UserError
from parelm.models.base import LanguageModel
from parelm.models.hf import HuggingFaceModel
from parelm.models.native.transformer import Transformer
from parelm.models.task_model import body_of
from parelm.models.weights import dense_parts, is_conv1d

NARROWED = "narrowed_to"  # The attribute of a block whose shape is not the one in its model's config.
_HEAD_SIZES = ("head_size", "head_dim", "attention_head_size")


class BlockShape(NamedTuple):
    heads: int
    kv_heads: int
    ffn_width: int


@dataclass(frozen=True)
class Family:
    blocks: str
    attention: str
    qkv: tuple[str, ...]  # One layer if they are fused.
    attention_out: str
    ffn_in: tuple[str, ...]
    ffn_out: str
    norms_after: tuple[str, ...] = ()  # Where the norms follow the two sums, as in BERT.
    ffn_key: str = "intermediate_size"


_OURS = Family(
    "blocks", "attention", ("query", "key", "value"), "attention.out", ("ffn.gate", "ffn.up"), "ffn.down"
)
_GPT2 = Family(
    "transformer.h", "attn", ("c_attn",), "attn.c_proj", ("mlp.c_fc",), "mlp.c_proj", ffn_key="n_inner"
)
_LLAMA = Family(
    "model.layers",
    "self_attn",
    ("q_proj", "k_proj", "v_proj"),
    "self_attn.o_proj",
    ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.down_proj",
)
_BERT = Family(
    "bert.encoder.layer",
    "attention.self",
    ("query", "key", "value"),
    "attention.output.dense",
    ("intermediate.dense",),
    "output.dense",
    ("attention.output.LayerNorm", "output.LayerNorm"),
)
_DISTILBERT = Family(
    "distilbert.transformer.layer",
    "attention",
    ("q_lin", "k_lin", "v_lin"),
    "attention.out_lin",
    ("ffn.lin1",),
    "ffn.lin2",
    ("sa_layer_norm", "output_layer_norm"),
    "hidden_dim",
)
FAMILIES = {
    "gpt2": _GPT2,
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _LLAMA),
    "bert": _BERT,
    "distilbert": _DISTILBERT,
    **dict.fromkeys(("roberta", "xlm-roberta"), replace(_BERT, blocks="roberta.encoder.layer")),
}


def _our_family(model: Transformer) -> Family:
    config = model.config
    if model.task not in ("causal", "masked") or config.block == "gmlp" or config.norm_placement != "pre":
        obstacle = "that is one stack of attention blocks with pre norms"
    elif config.positions.kind in ("shaw", "t5", "alibi") or config.bare_head:
        obstacle = "whose positions are rotary, absolute or none, and whose heads have an output layer"
    else:
        return _OURS if config.activation == "swiglu" else replace(_OURS, ffn_in=("ffn.up",))
    raise UserError(f"Heads, channels and layers can be removed only from a model {obstacle}. Use gates.")


class Backbone:
    def __init__(self, model: nn.Module) -> None:
        body = body_of(model) if isinstance(model, LanguageModel) else None
        family = _our_family(body) if isinstance(body, Transformer) else None
        if isinstance(body, HuggingFaceModel):
            family = FAMILIES.get(body.config.config["model_type"])
        if family is None or body is None or not isinstance(model, LanguageModel):
            raise UserError(
                f"Heads, channels and layers can be removed from our transformer and from {', '.join(FAMILIES)}. "
                "For other models, use gates."
            )
        self.model, self.body, self._family = model, body, family
        attention = self.blocks[0].get_submodule(family.attention)
        self.head_size: int = next(
            getattr(attention, name) for name in _HEAD_SIZES if hasattr(attention, name)
        )

    @classmethod
    def if_known(cls, model: nn.Module) -> Self | None:
        """None for another family, or if gates have replaced some layers."""
        try:
            backbone = cls(model)
            for block in backbone.blocks:
                backbone.shape(block)
        except UserError:
            return None
        return backbone

    @property
    def blocks(self) -> list[nn.Module]:
        return list(self.body.get_submodule(self._family.blocks).children())

    def output_projections(self, block: nn.Module) -> tuple[nn.Module, nn.Module]:
        """The two layers that read the heads and the channels."""
        return block.get_submodule(self._family.attention_out), block.get_submodule(self._family.ffn_out)

    def norms_after(self, block: nn.Module) -> list[nn.Module]:
        """Those that follow the mixers' sums. None do where the norms come first."""
        return list(map(block.get_submodule, self._family.norms_after))

    def qkv(self, block: nn.Module) -> list[nn.Module]:
        return [block.get_submodule(f"{self._family.attention}.{name}") for name in self._family.qkv]

    def shape(self, block: nn.Module) -> BlockShape:
        heads, channels = (_matrix(layer).shape[1] for layer in self.output_projections(block))
        keys = heads if len(self._family.qkv) == 1 else len(_matrix(self.qkv(block)[1]))
        return BlockShape(heads // self.head_size, keys // self.head_size, channels)

    def features(self, heads: Tensor) -> Tensor:
        return (heads[:, None] * self.head_size + torch.arange(self.head_size, device=heads.device)).flatten()

    def prune_block(self, block: nn.Module, heads: Tensor, kv_heads: Tensor, channels: Tensor) -> None:
        """Keep those with these indices. Each kept key head must keep equally many of its query heads."""
        queries, keys, layers = self.features(heads), self.features(kv_heads), self.qkv(block)
        before = self.shape(block).heads * self.head_size
        rows = (
            [torch.cat([queries, before + keys, 2 * before + keys])]
            if len(layers) == 1
            else [queries, keys, keys]
        )
        for layer, kept in zip(layers, rows, strict=True):
            _keep(layer, outputs=kept)
        for name in self._family.ffn_in:
            _keep(block.get_submodule(name), outputs=channels)
        for layer, kept in zip(self.output_projections(block), (queries, channels), strict=True):
            _keep(layer, inputs=kept)
        counts = {
            "num_heads": len(heads),
            "split_size": len(queries),
            "num_key_value_groups": len(heads) // len(kv_heads),
        }
        _set_existing(block.get_submodule(self._family.attention), counts)
        setattr(block, NARROWED, self.shape(block))

    def keep_blocks(self, indices: list[int]) -> None:
        blocks = self.blocks
        self.body.set_submodule(self._family.blocks, nn.ModuleList(blocks[index] for index in indices))
        for index, block in enumerate(self.blocks):
            _set_existing(block.get_submodule(self._family.attention), {"layer_idx": index})
        if isinstance(self.body, HuggingFaceModel):
            kinds = self.body.config.config.get("layer_types")
            per_layer = {"layer_types": [kinds[index] for index in indices]} if kinds else {}
            self.body.change_config({"num_hidden_layers": len(indices), **per_layer})
        else:
            self.body.config = self.body.config.model_copy(update={"layers": len(indices)})

    def declare_shape(self) -> None:
        """If all blocks have one shape that the config can state, state it, so that other runtimes load the model."""
        shape, *others = set(map(self.shape, self.blocks))
        model = self.body
        if others:
            return
        if not isinstance(model, HuggingFaceModel):
            model.config = model.config.model_copy(update={**shape._asdict(), "head_size": self.head_size})
        elif self._family is not _LLAMA and shape.heads * self.head_size == model.width:
            model.change_config({self._family.ffn_key: shape.ffn_width})
        elif self._family is _LLAMA and model.width % shape.heads == 0:  # transformers insists on that.
            keys = ("num_attention_heads", "num_key_value_heads", "intermediate_size", "head_dim")
            model.change_config(dict(zip(keys, (*shape, self.head_size), strict=True)))
        else:
            return
        for block in self.blocks:
            vars(block).pop(NARROWED, None)


def _matrix(layer: nn.Module) -> Tensor:
    dense = dense_parts(layer)
    if dense is None:
        raise UserError(
            "Heads and channels cannot be removed once gates have reshaped a model. Remove them first."
        )
    return dense[0]


def _keep(
    layer: nn.Module, outputs: Tensor | slice = slice(None), inputs: Tensor | slice = slice(None)
) -> None:
    matrix = _matrix(layer).detach()[outputs][:, inputs]
    layer.weight = nn.Parameter((matrix.T if is_conv1d(layer) else matrix).contiguous())
    if isinstance(layer.bias, Tensor):
        layer.bias = nn.Parameter(layer.bias.detach()[outputs].clone())
    rows, columns = matrix.shape
    _set_existing(layer, {"out_features": rows, "in_features": columns, "nf": rows, "nx": columns})


def _set_existing(module: nn.Module, values: dict[str, int]) -> None:
    for name, value in values.items():
        if hasattr(module, name):
            setattr(module, name, value)
