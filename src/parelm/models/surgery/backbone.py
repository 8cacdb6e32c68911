"""A model's blocks as its family describes them, and the removal of blocks, heads and FFN channels."""

import copy
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from parelm.core.errors import UserError
from parelm.core.lazy_tensor import LazyTensor, in_memory, is_lazy
from parelm.models.base import LanguageModel
from parelm.models.families import native
from parelm.models.families.base import Branch, Family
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


def _family_of(body: nn.Module) -> Family:
    if isinstance(body, HuggingFaceModel) and body.config.config.get("conv_kernel_size"):
        raise UserError(
            "This model has a convolution between its blocks, as DeBERTa-v2 does, which is not known here."
        )
    if isinstance(body, HuggingFaceModel) and body.family is not None:
        return body.family
    if not isinstance(body, Transformer):
        kind = body.config.config["model_type"] if isinstance(body, HuggingFaceModel) else type(body).__name__
        raise UserError(
            f"The structure of a {kind} model is not known here, so its heads, channels and layers cannot be "
            "removed safely. Use gates."
        )
    config = body.config
    if body.task not in ("causal", "masked") or config.block == "gmlp" or config.norm_placement != "pre":
        obstacle = "that is one stack of attention blocks with pre norms"
    elif config.positions.kind in ("shaw", "t5", "alibi") or config.bare_head:
        obstacle = "whose positions are rotary, absolute or none, and whose heads have an output layer"
    else:
        return native.FAMILY if config.activation == "swiglu" else native.UNGATED
    raise UserError(f"Heads, channels and layers can be removed only from a model {obstacle}. Use gates.")


def _has(block: nn.Module, path: str) -> bool:
    try:
        block.get_submodule(path)
    except AttributeError:
        return False
    return True


class Backbone:
    def __init__(self, model: nn.Module) -> None:
        body = body_of(model) if isinstance(model, LanguageModel) else model
        self.family = _family_of(body)
        assert isinstance(model, LanguageModel) and isinstance(body, LanguageModel)
        self.model, self.body = model, body

    @classmethod
    def if_known(cls, model: nn.Module) -> Self | None:
        """None unless each block is a sum of branches that end in plain linear layers, and stands alone."""
        try:
            backbone = cls(model)
            for block in backbone.blocks:
                for layer in backbone.output_projections(block):
                    _matrix(layer)
        except UserError:
            return None
        return None if backbone.family.blocks_share_state else backbone

    @classmethod
    def for_pruning(cls, model: nn.Module) -> Self:
        """Raises UserError unless every block is attention and one FFN."""
        backbone = cls(model)
        family, experts = backbone.family, backbone.family.experts
        for block in backbone.blocks:
            if (
                not family.can_be_plain
                or backbone.branches(block) != [family.attention, family.ffn]
                or (experts is not None and _has(block, experts.module))
            ):
                raise UserError(
                    f"The blocks of this {family.title} model are not plain attention and one FFN, so its heads, "
                    "channels and layers cannot be removed. Quantize it, or distill it into a smaller model."
                )
            backbone.shape(block)
        return backbone

    @property
    def blocks(self) -> list[nn.Module]:
        return list(self.body.get_submodule(self.family.blocks).children())

    @property
    def head_size(self) -> int:
        attention = self.blocks[0].get_submodule(self.family.attention.module)
        return next(getattr(attention, name) for name in _HEAD_SIZES if hasattr(attention, name))

    @property
    def branch_scale(self) -> float:
        key = self.family.branch_scale_key
        return self.body.config.config[key] if key and isinstance(self.body, HuggingFaceModel) else 1.0

    def branches(self, block: nn.Module) -> list[Branch]:
        """In the order in which they run. Experts have no one output layer, and are not among them."""
        described = self.family.attention, self.family.recurrence, self.family.ffn
        return [branch for branch in described if branch is not None and _has(block, branch.module)]

    def output_projections(self, block: nn.Module) -> list[nn.Module]:
        return [block.get_submodule(branch.output) for branch in self.branches(block)]

    def qkv(self, block: nn.Module) -> list[nn.Module]:
        return list(map(block.get_submodule, self.family.attention.inputs))

    def shape(self, block: nn.Module) -> BlockShape:
        queries, channels = (_matrix(layer).shape[1] for layer in self.output_projections(block))
        keys = (sum(len(_matrix(layer)) for layer in self.qkv(block)) - queries) // 2
        return BlockShape(queries // self.head_size, keys // self.head_size, channels)

    @property
    def can_remove_heads(self) -> bool:
        return not (self.family.attention.norms_span_heads or self.family.attention.shared_bias)

    @property
    def has_free_head_size(self) -> bool:
        """Whether the config can state heads that do not add up to the width."""
        if not isinstance(self.body, HuggingFaceModel):
            return True
        # transformers checks LongRoPE's factors against the width over the heads.
        is_long = (self.body.config.config.get("rope_parameters") or {}).get("rope_type") == "longrope"
        return self.family.attention.free_head_size and not is_long

    def features(self, heads: Tensor) -> Tensor:
        return indices_of(heads, self.head_size)

    def prune_block(self, block: nn.Module, heads: Tensor, kv_heads: Tensor, channels: Tensor) -> None:
        """Keep those with these indices. Each kept key head must keep equally many of its query heads."""
        before = self.shape(block)
        if len(heads) < before.heads:
            self._prune_heads(block, heads, kv_heads, before)
        ffn = self.family.ffn
        for name in ffn.inputs:
            rows = torch.cat([channels, before.ffn_width + channels]) if ffn.fused else channels
            _keep(block.get_submodule(name), outputs=rows)
        _keep(block.get_submodule(ffn.output), inputs=channels)
        setattr(block, NARROWED, self.shape(block))

    def _prune_heads(self, block: nn.Module, heads: Tensor, kv_heads: Tensor, before: BlockShape) -> None:
        attention, size = self.family.attention, self.head_size
        if attention.norms_span_heads:
            raise UserError(
                f"{self.family.title} normalizes queries and keys across all heads, so removing one would change "
                "the rest. Remove layers or FFN channels."
            )
        if attention.shared_bias:
            raise UserError(
                f"{self.family.title} gives each head one position bias in all blocks, so a block cannot lose a "
                "head. Remove layers or FFN channels."
            )
        queries, keys = self.features(heads), self.features(kv_heads)
        if attention.fused_by_head:
            rows = [indices_of(heads, 3 * size)]
        elif len(attention.inputs) == 1:
            first_key, first_value = before.heads * size, (before.heads + before.kv_heads) * size
            rows = [torch.cat([queries, first_key + keys, first_value + keys])]
        else:
            rows = [queries, keys, keys]
        for layer, kept in zip(self.qkv(block), rows, strict=True):
            _keep(layer, outputs=kept)
        _keep(block.get_submodule(attention.output), inputs=queries)
        module: Any = block.get_submodule(attention.module)
        counts = {
            "num_heads": len(heads),
            "num_key_value_heads": len(kv_heads),
            "num_key_value_groups": len(heads) // len(kv_heads),
            "split_size": len(queries),
        }
        _set_existing(module, counts)
        if attention.reads_head_count:
            module.config = copy.copy(module.config)
            module.config.num_attention_heads = len(heads)

    def keep_blocks(self, indices: list[int]) -> None:
        blocks = self.blocks
        self.body.set_submodule(self.family.blocks, nn.ModuleList(blocks[index] for index in indices))
        for index, block in enumerate(self.blocks):
            for module in block.modules():
                _set_existing(module, {"layer_idx": index})
        if isinstance(self.body, HuggingFaceModel):
            config = self.body.config.config
            per_layer = {
                key: [config[key][index] for index in indices]
                for key in self.family.per_layer_keys
                if config.get(key)
            }
            self.body.change_config({"num_hidden_layers": len(indices), **per_layer})
        else:
            self.body.config = self.body.config.model_copy(update={"layers": len(indices)})

    def declare_shape(self) -> None:
        """If all blocks have one shape that the config can state, state it, so that other runtimes load the model."""
        shape, *others = set(map(self.shape, self.blocks))
        if others:
            return
        if not isinstance(self.body, HuggingFaceModel):
            changes = {**shape._asdict(), "head_size": self.head_size}
            self.body.config = self.body.config.model_copy(update=changes)
        elif (settings := self._settings_for(shape, self.body)) is not None:
            self.body.change_config(settings)
        else:
            return
        for block in self.blocks:
            vars(block).pop(NARROWED, None)

    def _settings_for(self, shape: BlockShape, model: HuggingFaceModel) -> dict[str, int] | None:
        width_key = self.family.ffn.width_key
        if shape.heads == model.setting("num_attention_heads"):
            return {width_key: shape.ffn_width}
        if not self.has_free_head_size or model.width % shape.heads:  # transformers insists on that.
            return None
        heads = {"num_attention_heads": shape.heads, "num_key_value_heads": shape.kv_heads}
        return {width_key: shape.ffn_width, "head_dim": self.head_size, **heads}


def indices_of(units: Tensor, size: int) -> Tensor:
    """The rows or columns of units that have `size` each."""
    return (units[:, None] * size + torch.arange(size, device=units.device)).flatten()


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
    source, transposed = _matrix(layer).detach(), is_conv1d(layer)

    def kept(whole: Tensor) -> Tensor:
        return (whole[outputs][:, inputs].T if transposed else whole[outputs][:, inputs]).contiguous()

    if is_lazy(source):  # Planning cuts for the shapes alone.
        like = kept(torch.empty(source.shape, device="meta"))
        layer.weight = nn.Parameter(LazyTensor(like, lambda rows: kept(in_memory(source))[rows]))
    else:
        layer.weight = nn.Parameter(kept(source))
    if isinstance(layer.bias, Tensor):
        layer.bias = nn.Parameter(layer.bias.detach()[outputs].clone())
    rows, columns = _matrix(layer).shape
    _set_existing(layer, {"out_features": rows, "in_features": columns, "nf": rows, "nx": columns})


def _set_existing(module: nn.Module, values: dict[str, int]) -> None:
    for name, value in values.items():
        if hasattr(module, name):
            setattr(module, name, value)
