"""The names of our Transformer's parameters in MEAD's npz archives."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parelm.core.errors import UserError, warn_once
from parelm.models.native.electra import Electra
from parelm.models.native.transformer import Transformer

_ATTENTION = {
    "query": "w_Q",
    "key": "w_K",
    "value": "w_V",
    "out": "w_O",
    "relative.keys": "rpr_key",
    "relative.values": "rpr_value",
    "relative.table": "rel_embedding",
}
# Its archive of an ELECTRA holds the discriminator's encoder alone. The rest goes under names that it never reads.
_OURS, _UNKNOWN_TO_MEAD = "parelm", ("generator.", "detector")
_NEEDED: dict[str, list[Any]] = {
    "block": ["attention"],
    "norm": ["layer"],
    "activation": ["gelu", "relu"],
    "bias": [True],
}


def check_mead_shape(model: nn.Module) -> Transformer:
    if not isinstance(model, Transformer):
        raise UserError(
            "MEAD's npz holds our transformer, encoder, electra and encoder_decoder. Use another format."
        )
    config = model.config
    for key, allowed in _NEEDED.items():
        if getattr(config, key) not in allowed:
            raise UserError(
                f"MEAD's models have {key}: {str(allowed[0]).lower()}. Give the model that setting."
            )
    if config.positions.kind == "rotary" or config.head_shape.kv_heads != config.heads:
        raise UserError(
            "MEAD has no rotary positions and no grouped queries. Choose other positions or heads."
        )
    if model.task == "seq2seq" and (not config.tie or config.head_bias):
        raise UserError("MEAD's encoder-decoders have a tied head with no bias. Give the model that.")
    return model


def mead_names(network: nn.Module) -> dict[str, str]:
    """From MEAD's name to ours. A tied embedding has two."""
    model = check_mead_shape(network)
    own = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    if model.config.tie and not model.config.head_bias:
        own = [name for name in own if not name.startswith("head.")]
    post = model.config.norm_placement == "post"
    if model.task != "seq2seq":
        return {
            f"{_OURS}/{name}"
            if name.startswith(_UNKNOWN_TO_MEAD)
            else _renamed(name, "TLM", "Embeddings/x", post, decoder=False): name
            for name in own
        }
    return {
        _renamed(name.removeprefix("encoder."), "Seq2Seq", "SrcEmbeddings/x", post, decoder=False)
        if name.startswith("encoder.")
        else _renamed(name, "Seq2Seq", "TgtEmbedding/y", post, decoder=True): name
        for name in own
    }


def _renamed(name: str, root: str, embeddings: str, post: bool, decoder: bool) -> str:
    stack = f"Transformer{'Decoder' if decoder else 'Encoder'}Stack"
    owner, leaf = re.fullmatch(r"(.*?)(\.weight|\.bias|)", name).groups()  # type: ignore[union-attr]
    leaf = {".weight": "/weights", ".bias": "/bias", "": ""}[leaf]
    if owner == "position_table":
        return f"{root}/{embeddings}/pos_weights"
    outside = {"embedding": embeddings, "final_norm": f"{stack}/ln", "head": "output"}
    if owner in outside:
        return f"{root}/{outside[owner]}{leaf}"
    _, layer, part = owner.split(".", 2)
    norms = ["attention_norm", "source_norm", "ffn_norm"] if decoder else ["attention_norm", "ffn_norm"]
    if post:  # There MEAD numbers a norm after the layer that follows it.
        norms.insert(0, norms.pop())
    parts = {norm: f"ln{number}" for number, norm in enumerate(norms, start=1)}
    parts |= {"ffn.up": "ffn/expansion", "ffn.down": "ffn/squeeze"}
    for ours, theirs in (("attention", "self_attn" if decoder else "attn"), ("source_attention", "src_attn")):
        parts |= {f"{ours}.{key}": f"{theirs}/{value}" for key, value in _ATTENTION.items()}
    return f"{root}/{stack}/{layer}/{parts[part]}{leaf}"


def read_npz(path: Path, model: nn.Module) -> dict[str, Tensor]:
    """Under the names that `model` has. An array that it has no place for keeps MEAD's."""
    names = mead_names(model)
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = {key: torch.from_numpy(archive[key]) for key in archive.files}
    except Exception as error:  # A damaged file can raise nearly anything.
        raise UserError(f"Cannot read {path} as an npz archive of numbers: {error}. Copy it again.") from None
    roots = ({key.partition("/")[0] for key in keys} - {_OURS} for keys in (names, arrays))
    wanted, found = (min(some, default="") for some in roots)
    if wanted != found:
        raise UserError(
            f"{path} holds a '{found}', and this model needs a '{wanted}'. To start an encoder-decoder's "
            "encoder from a language model, set init.into: encoder."
        )
    tensors = {names.get(key, key): values for key, values in arrays.items()}
    return (
        _with_generator(tensors, path, model)
        if isinstance(model, Electra) and "detector" not in tensors
        else tensors
    )


def _with_generator(tensors: dict[str, Tensor], path: Path, model: Electra) -> dict[str, Tensor]:
    """MEAD saves the generator in a file of its own, and the discriminator's output layer nowhere."""
    warn_once(f"{path} holds no output layer for the discriminator, so that starts afresh")
    tensors = tensors | {"detector": model.detector.detach(), "detector_bias": model.detector_bias.detach()}
    beside = path.with_name(path.name.replace("-discrim-", "-gen-"))
    if beside == path or not beside.is_file():
        return tensors
    return tensors | {
        f"generator.{name}": values for name, values in read_npz(beside, model.generator).items()
    }


def write_npz(model: nn.Module, path: Path) -> None:
    arrays: dict[str, Any] = {
        key: model.get_parameter(name).detach().cpu().numpy() for key, name in mead_names(model).items()
    }
    with path.open("wb") as file:
        np.savez(file, **arrays)
