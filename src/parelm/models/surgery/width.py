"""Makes a Transformer's residual stream narrower, by projecting every tensor that reads or writes it."""

from typing import Any

import torch
from torch import Tensor, nn

from parelm.core.errors import UserError
from parelm.models.base import LanguageModel, ModelConfig
from parelm.models.hf import HuggingFaceConfig, HuggingFaceModel
from parelm.models.native.transformer import Transformer
from parelm.models.surgery.backbone import Backbone
from parelm.models.task_model import Embedder, TaskModel


def can_rotate(backbone: Backbone) -> bool:
    """Whether the stream has no preferred basis: it is only added to, and read through RMS norms."""
    body, family = backbone.body, backbone.family
    is_rms = (
        body.config.norm == "rms"
        if isinstance(body, Transformer)
        else family.gguf is not None and family.gguf.rms_norm
    )
    branches = family.attention, family.ffn
    return (
        is_rms
        and backbone.model.task == "causal"
        and not any(branch.norm_after or branch.norm_of_sum for branch in branches)
    )


def build_narrower(backbone: Backbone, width: int, rotates: bool) -> LanguageModel:
    """A new model of that width, with the blocks' present heads and channels. Its values are random.

    If it `rotates`, it gets a head of its own: the directions that predict a token are not those that read it.
    """
    model, config = backbone.model, _narrower_config(backbone, width, rotates)
    if isinstance(model, TaskModel):
        config = model.config.model_copy(update={"body": config})
    with torch.random.fork_rng(devices=[]):
        narrow = config.build(model.vocab_size).to(model.device).train(model.training)
    old, new = (dict(side.named_parameters(remove_duplicate=False)) for side in (model, narrow))
    if isinstance(model, Embedder) and narrow.width != model.width:
        raise UserError(
            "A narrower embedder would give shorter vectors, which match none that are stored. Remove layers, "
            "heads or FFN channels."
        )
    for name in old.keys() | new.keys():
        sizes = (
            zip(old[name].shape, new[name].shape, strict=True) if name in old and name in new else [(0, 1)]
        )
        if any(
            before != after and (before, after) != (backbone.body.width, width) for before, after in sizes
        ):
            raise UserError(f"{name} does not fit a width of {width}. Remove layers, heads or FFN channels.")
    return narrow


def _narrower_config(backbone: Backbone, width: int, unties: bool) -> ModelConfig:
    body, shape = backbone.body, backbone.shape(backbone.blocks[0])
    if isinstance(body, Transformer):
        if body.config.positions.kind == "sinusoidal":
            raise UserError("Sinusoidal positions depend on the width. Remove layers, heads or FFN channels.")
        changes = {"width": width, "head_size": backbone.head_size, **shape._asdict()}
        changes["tie"] = body.config.tie and not unties
        return body.config.model_copy(update=changes)
    assert isinstance(body, HuggingFaceModel)
    settings = body.config.config
    sizes: dict[str, Any] = {
        "hidden_size": width,
        "num_attention_heads": shape.heads,
        backbone.family.ffn.width_key: shape.ffn_width,
    }
    if unties:
        sizes["tie_word_embeddings"] = False
    if "num_key_value_heads" in settings:
        sizes["num_key_value_heads"] = shape.kv_heads
    if backbone.has_free_head_size:
        sizes["head_dim"] = backbone.head_size
    if settings.get("embedding_size") == body.width:  # Then ELECTRA has no layer between the two.
        sizes["embedding_size"] = width
    return HuggingFaceConfig(config=settings | body.under_own_names(sizes))


@torch.no_grad()
def project(backbone: Backbone, narrow: LanguageModel, basis: Tensor, rotates: bool) -> None:
    """Fills `narrow`. `basis` is [width, new width], orthonormal, and only picks channels unless it `rotates`.

    Gains do not turn with the stream. After a rotation they are all alike, and their readers are to be refitted.
    """
    model, family = backbone.model, backbone.family
    for name, parameter in narrow.named_parameters():
        old = values = model.get_parameter(name).detach()
        for axis, size in enumerate(parameter.shape):
            if size != old.shape[axis]:
                values = (values.movedim(axis, -1) @ basis).movedim(-1, axis)
        if rotates and values is not old and old.ndim == 1 and name.endswith("weight"):
            # Their typical size stays, and so does that of the matrices, which the learning rate is set by.
            typical = (old + family.gain_offset).square().mean().sqrt()
            values = (typical - family.gain_offset).expand_as(values)
        parameter.copy_(values)
    if isinstance(backbone.body, HuggingFaceModel):
        narrow.input_table().weight.mul_(
            _lookup_scale(model.input_table()) / _lookup_scale(narrow.input_table())
        )


def _lookup_scale(table: nn.Embedding) -> float:
    """Gemma's is the root of the width."""
    return float(getattr(table, "embed_scale", 1.0))


def become(model: nn.Module, narrow: LanguageModel) -> None:
    """A method changes its model in place, and each kind of layer has attributes of its own for the width."""
    vars(model).update(vars(narrow))
