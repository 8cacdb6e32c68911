"""A model with its task's head in the hub's layout, as transformers and sentence-transformers read it."""

import functools
import json
import re
from pathlib import Path
from typing import Any

import tokenizers
from torch import Tensor, nn

from parelm.core.errors import UserError
from parelm.core.tensor_files import save_tensors
from parelm.data.labeled.scheme import Scheme, comes_from_checkpoint, scheme_of, under_scheme
from parelm.data.tokenizers.base import SOURCE_RULES, Tokenizer
from parelm.exporters.verify import Agreement, compare_logits
from parelm.exporters.verify_tokens import compare_tokens
from parelm.models.families.base import TaskHead
from parelm.models.heads import EmbedderConfig, PooledConfig
from parelm.models.hf import HuggingFaceModel
from parelm.models.io.fine_tuned.checkpoint import head_names, task_head
from parelm.models.io.fine_tuned.sentence_modules import POOLINGS
from parelm.models.io.folder import WEIGHTS_FILE, Bundle
from parelm.models.io.loading import load_bundle
from parelm.models.io.origin import ORIGIN, Origin
from parelm.models.pooling import Dense, Truncate
from parelm.models.surgery.structure import describe_structure
from parelm.models.task_model import Embedder, TaskModel
from parelm.runtimes.pytorch import TorchRuntime
from parelm.tasks.registry import task_named

_PROBLEMS = {
    "classes": "single_label_classification",
    "label_sets": "multi_label_classification",
    "numbers": "regression",
}
_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOLERANCE = 1e-3


def _parts(bundle: Bundle) -> tuple[TaskModel, HuggingFaceModel]:
    model = bundle.model
    assert isinstance(model, TaskModel) and isinstance(model.body, HuggingFaceModel)
    return model, model.body


def _write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def write_description(bundle: Bundle, folder: Path) -> None:
    """All but the encoder's weights: config.json, the tokenizer's files, and sentence-transformers' own."""
    (model, body), scheme = _parts(bundle), scheme_of(bundle.tokenizer)
    _write_json(folder / "config.json", _config(model, body, scheme))
    _write_tokenizer(bundle, model.config.token_types, folder)
    if isinstance(model, Embedder):
        _write_modules(bundle, scheme, folder)
    elif model.task == "rankings" and scheme.prompts:
        _write_json(folder / "modules.json", [_module(0, "Transformer", "")])
        _write_json(
            folder / "config_sentence_transformers.json", _prompts(scheme) | {"model_type": "CrossEncoder"}
        )


def _config(model: TaskModel, body: HuggingFaceModel, scheme: Scheme) -> dict[str, Any]:
    config = dict(body.config.config)
    ending = {"embeddings": "Model", "tags": "ForTokenClassification", "calls": "ForTokenClassification"}.get(
        model.task, "ForSequenceClassification"
    )
    labels = model.config.labels or ["LABEL_0"]
    config |= {
        "architectures": [re.sub(r"(For\w+LM|LMHeadModel)$", ending, config["architectures"][0])],
        "dtype": "float32",
        "id2label": dict(enumerate(labels)),
        "label2id": {label: number for number, label in enumerate(labels)},
        "problem_type": _PROBLEMS.get(model.task),
    }
    for stale in ("_num_labels", "sbert_ce_default_activation_function", "sentence_transformers"):
        config.pop(stale, None)
    if model.task == "rankings":
        activation = nn.Sigmoid if scheme.activation == "sigmoid" else nn.Identity
        config["sentence_transformers"] = {"activation_fn": _class_path(activation)}
        config["sbert_ce_default_activation_function"] = _class_path(activation)
    return config


def _class_path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _write_tokenizer(bundle: Bundle, token_types: bool, folder: Path) -> None:
    """tokenizer.json cuts and pads by itself, for programs that read no other file."""
    tokenizer = under_scheme(bundle.tokenizer, None)
    backend = tokenizers.Tokenizer.from_str(tokenizer.cutting_at(bundle.context).to_str())
    backend.enable_padding(pad_id=tokenizer.pad_id, pad_token=tokenizer.tokens[tokenizer.pad_id])
    (folder / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8")
    settings = {key: value for key, value in tokenizer.settings.items() if key != SOURCE_RULES}
    settings.setdefault("pad_token", tokenizer.tokens[tokenizer.pad_id])
    settings |= {
        **_tokenizer_class(tokenizer, token_types),
        "model_max_length": bundle.context,
        "model_input_names": ["input_ids", *(["token_type_ids"] if token_types else []), "attention_mask"],
        "padding_side": "right",
    }
    _write_json(folder / "tokenizer_config.json", settings)
    _write_json(
        folder / "special_tokens_map.json", {key: settings[key] for key in _TOKENS if key in settings}
    )


def _tokenizer_class(tokenizer: Tokenizer, token_types: bool) -> dict[str, Any]:
    """transformers.js gives token types only by BERT's class. In Python that class builds its own normalizer."""
    steps = [*tokenizer.steps("normalizer"), *tokenizer.steps("pre_tokenizer")]
    is_berts = [step["type"] for step in steps] == ["BertNormalizer", "BertPreTokenizer"]
    if not (
        token_types and is_berts and tokenizer.family == "wordpiece" and "cls_token" in tokenizer.settings
    ):
        return {"tokenizer_class": "PreTrainedTokenizerFast"}
    return {
        "tokenizer_class": "BertTokenizer",
        "do_lower_case": steps[0]["lowercase"],
        "strip_accents": steps[0]["strip_accents"],
        "tokenize_chinese_chars": steps[0]["handle_chinese_chars"],
    }


def _module(index: int, kind: str, path: str) -> dict[str, Any]:
    return {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}


def _prompts(scheme: Scheme) -> dict[str, Any]:
    return {"prompts": scheme.prompts, "default_prompt_name": scheme.default_prompt}


def _write_modules(bundle: Bundle, scheme: Scheme, folder: Path) -> None:
    """With the keys of older releases, which newer ones read too."""
    model, body = _parts(bundle)
    head = model.config.head
    assert isinstance(head, EmbedderConfig)
    pooling: dict[str, Any] = {key: name in head.pooling for name, (_, key) in POOLINGS.items()}
    if head.pooling != [name for name in POOLINGS if name in head.pooling]:
        pooling = {"pooling_mode": [POOLINGS[name][0] for name in head.pooling]}
    pooling |= {"word_embedding_dimension": body.width, "include_prompt": scheme.pools_prompt}
    _write_json(folder / "1_Pooling/config.json", pooling)
    modules = [_module(0, "Transformer", ""), _module(1, "Pooling", "1_Pooling")]
    settings = _prompts(scheme) | {"similarity_fn_name": scheme.similarity}
    for index, layer in enumerate(model.pooler, start=2):
        if isinstance(layer, Truncate):
            settings["truncate_dim"] = layer.width
            continue
        kind = type(layer).__name__
        modules.append(_module(index, kind, f"{index}_{kind}"))
        _write_layer(layer, folder / f"{index}_{kind}")
    _write_json(folder / "modules.json", modules)
    _write_json(
        folder / "sentence_bert_config.json", {"max_seq_length": bundle.context, "do_lower_case": False}
    )
    _write_json(folder / "config_sentence_transformers.json", settings)


def _write_layer(layer: nn.Module, folder: Path) -> None:
    if isinstance(layer, Dense):
        prefix, linear = "", layer.linear
        settings = {
            "in_features": linear.in_features,
            "out_features": linear.out_features,
            "bias": linear.bias is not None,
            "activation_function": _class_path(type(layer.activation)),
        }
    elif isinstance(layer, nn.LayerNorm):
        prefix, settings = "norm.", {"dimension": layer.normalized_shape[0]}
    else:
        return
    _write_json(folder / "config.json", settings)
    save_tensors(
        _stored({prefix + name: value for name, value in layer.named_parameters()}), folder / WEIGHTS_FILE
    )


def _stored(tensors: dict[str, Any]) -> dict[str, Tensor]:
    return {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}


def has_hub_layout(bundle: Bundle) -> bool:
    """Whether transformers has a class with its very layers."""
    model = bundle.model
    if not (isinstance(model, TaskModel) and isinstance(body := model.body, HuggingFaceModel)):
        return False
    if (head := _head_of(model, body)) is None or model.bottleneck is not None:
        return False
    if isinstance(model, Embedder):
        return True
    if body.task == "causal" and model.head.labels.bias.any():  # That class has no bias.
        return False
    kinds = [kind for kind, layer in (("dense", head.dense), ("layer_norm", head.norm)) if layer is not None]
    return comes_from_checkpoint(bundle.tokenizer) and [layer.kind for layer in model.config.pooler] == kinds


def _head_of(model: TaskModel, body: HuggingFaceModel) -> TaskHead | None:
    return task_head(
        body.config.config, tags=not isinstance(model.config.head, PooledConfig | EmbedderConfig)
    )


def check_hub_encoder(bundle: Bundle) -> None:
    if edits := describe_structure(bundle.model):
        raise UserError(
            f"{edits[0]['module']} is {edits[0]['edit'].replace('_', ' ')}, which transformers has no layer for."
        )
    model, body = _parts(bundle)
    widths = {layer.linear.out_features for layer in model.pooler.modules() if isinstance(layer, Dense)}
    if not isinstance(model, Embedder) and widths - {body.width}:
        raise UserError(
            "The head's dense layer is wider than the pruned encoder, which transformers cannot build."
        )


def write_and_compare_hub_encoder(bundle: Bundle, folder: Path) -> Agreement:
    """Loading a checkpoint compares it with transformers' own class, so this need only compare the two models."""
    model, body = _parts(bundle)
    folder.mkdir()
    write_description(bundle, folder)
    tensors = dict(body.named_parameters())
    if isinstance(model, Embedder):
        tensors = {name.removeprefix(f"{body.body_name}."): tensor for name, tensor in tensors.items()}
    else:
        head = _head_of(model, body)
        assert head is not None
        names = head_names(head)
        tensors |= {names[name]: tensor for name, tensor in model.named_parameters() if name in names}
        if body.task == "causal":
            del tensors[names["head.labels.bias"]]
    save_tensors(_stored(tensors), folder / WEIGHTS_FILE, metadata={"format": "pt"})
    if ORIGIN in body.config.config:
        (folder / "README.md").write_text(Origin(**body.config.config[ORIGIN]).model_card(), encoding="utf-8")
    reloaded = TorchRuntime(load_bundle(folder))
    compare_tokens(bundle, reloaded.codec.encode, "transformers")
    probe = functools.partial(task_named(model.task).probe, reloaded)
    return compare_logits(bundle, probe, "transformers", _TOLERANCE)
