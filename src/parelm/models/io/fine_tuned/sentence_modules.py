"""sentence-transformers' files: the modules after an encoder, its prompts and its maximum length."""

from dataclasses import dataclass, field
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from parelm.core.errors import UserError
from parelm.models.heads import EmbedderConfig
from parelm.models.io.hub import explaining_failures, json_file, pretrained_file
from parelm.models.pooling import (
    ACTIVATIONS,
    DenseConfig,
    LayerNormConfig,
    NormalizeConfig,
    PoolerLayer,
    Pooling,
    TruncateConfig,
)

# For each pooling, in the order in which several are joined: its name there, and the key of older releases.
POOLINGS: dict[Pooling, tuple[str, str]] = {
    "first": ("cls", "pooling_mode_cls_token"),
    "max": ("max", "pooling_mode_max_tokens"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "mean_sqrt_length": ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    "weighted_mean": ("weightedmean", "pooling_mode_weightedmean_tokens"),
    "last": ("lasttoken", "pooling_mode_lasttoken"),
}
_VECTOR = "sentence_embedding"


@dataclass
class Modules:
    head: EmbedderConfig | None = None  # None unless the model is an embedder.
    layers: list[PoolerLayer] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)  # Of those layers, by our names.
    scheme: dict[str, Any] = field(default_factory=dict)
    max_length: int | None = None
    lowercases: bool = False
    activation: str | None = None  # A cross-encoder's, as the path of a class.


def modules_of(source: str) -> Modules:
    """All is empty for a model that sentence-transformers did not save."""
    listed: Any = json_file(source, "modules.json", list)
    if not listed:
        return Modules()
    with explaining_failures(source):
        return _read(source, [(module["type"].rpartition(".")[2], module["path"]) for module in listed])


def _unsupported(source: str, what: str) -> UserError:
    return UserError(
        f"{source} is a sentence-transformers model with {what}, which parelm does not support. Give one that has "
        "a Transformer in its top folder, then Pooling, then any of Dense, LayerNorm, Dropout and Normalize."
    )


def _read(source: str, listed: list[tuple[str, str]]) -> Modules:
    (first, first_folder), *rest = listed
    if first != "Transformer" or first_folder:
        raise _unsupported(source, f"the module {first} in '{first_folder or '.'}'")
    encoder = json_file(source, "sentence_bert_config.json")
    model = json_file(source, "config_sentence_transformers.json")
    modules = Modules(
        scheme={"prompts": model.get("prompts") or {}, "default_prompt": model.get("default_prompt_name")},
        max_length=encoder.get("max_seq_length"),
        lowercases=bool(encoder.get("do_lower_case")),
        activation=model.get("activation_fn"),
    )
    for key in ("query_length", "document_length", "processing_kwargs"):
        if model.get(key) or encoder.get(key):
            raise _unsupported(source, f"the setting {key}")
    if "message" in (encoder.get("modality_config") or {}):
        raise _unsupported(source, "a chat template around each text")
    if not rest and model.get("model_type") == "CrossEncoder":
        return modules
    if not rest or rest[0][0] != "Pooling":
        raise _unsupported(source, f"the module {rest[0][0]}" if rest else "no Pooling")
    pooling = _settings(source, rest[0][1])
    modules.head = EmbedderConfig(pooling=_poolings(pooling))
    modules.scheme["pools_prompt"] = pooling.get("include_prompt", True)
    modules.scheme["similarity"] = (model.get("similarity_fn_name") or "cosine").removesuffix("_product")
    for kind, folder in rest[1:]:
        if kind != "Dropout":
            _add_layer(source, modules, kind, folder)
    if width := model.get("truncate_dim"):
        modules.layers.append(TruncateConfig(width=width))
    return modules


def _settings(source: str, folder: str) -> dict[str, Any]:
    if not (settings := json_file(source, f"{folder}/config.json")):
        raise UserError(
            f"{source} lists {folder} in modules.json, and has no config.json there. Copy that folder too."
        )
    return settings


def _poolings(settings: dict[str, Any]) -> list[Pooling]:
    if (named := settings.get("pooling_mode")) is not None:
        ours = {name: pooling for pooling, (name, _) in POOLINGS.items()}
        return [ours[name] for name in ([named] if isinstance(named, str) else named)]
    return [pooling for pooling, (_, key) in POOLINGS.items() if settings.get(key)] or ["mean"]


def _add_layer(source: str, modules: Modules, kind: str, folder: str) -> None:
    if kind not in ("Dense", "LayerNorm", "Normalize"):
        raise _unsupported(source, f"the module {kind}")
    settings = (
        json_file(source, f"{folder}/config.json") if kind == "Normalize" else _settings(source, folder)
    )
    reads = {settings.get(key) or _VECTOR for key in ("module_input_name", "module_output_name")}
    if reads != {_VECTOR} or settings.get("use_residual"):
        raise _unsupported(source, f"a {kind} that has a residual or reads other than the {_VECTOR}")
    if kind == "Normalize":
        modules.layers.append(NormalizeConfig())
        return
    for name, tensor in _weights(source, folder).items():
        modules.tensors[f"pooler.{len(modules.layers)}.{name.removeprefix('norm.')}"] = tensor
    if kind == "LayerNorm":
        modules.layers.append(LayerNormConfig())
        return
    named = settings.get("activation_function", "Tanh").rpartition(".")[2]
    activations = {module.__name__: name for name, module in ACTIVATIONS.items()}
    if named not in activations:
        raise _unsupported(source, f"the activation {named}")
    modules.layers.append(
        DenseConfig(
            width=settings["out_features"], bias=settings.get("bias", True), activation=activations[named]
        )
    )


def _weights(source: str, folder: str) -> dict[str, Tensor]:
    if (path := pretrained_file(source, f"{folder}/model.safetensors")) is not None:
        return load_file(path)
    if (path := pretrained_file(source, f"{folder}/pytorch_model.bin")) is not None:
        return torch.load(path, map_location="cpu", weights_only=True)
    raise UserError(f"{source} has no weights in {folder}. Copy that folder whole.")
