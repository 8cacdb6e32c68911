"""Cuts a model's embedding and head down to a trimmed tokenizer."""

from typing import Any

import torch
from torch import nn

from parelm.core.errors import UserError
from parelm.data.tokenizers.base import Tokenizer
from parelm.models.hf import HuggingFaceModel
from parelm.models.io.folder import Bundle
from parelm.models.native.transformer import Transformer
from parelm.models.record import record_of
from parelm.models.task_model import TaskModel, body_of
from parelm.models.weights import weights_of


def trim_to(bundle: Bundle, tokenizer: Tokenizer) -> Bundle:
    """Changes the bundle's model. One whose tokenizer is not `tokenizer`'s parent is returned as it is."""
    model, old_ids = bundle.model, bundle.tokenizer.backend.get_vocab()
    if tokenizer.vocab_size >= bundle.tokenizer.vocab_size or not old_ids.keys() >= set(tokenizer.tokens):
        return bundle
    embeddings = [
        weight
        for weight in weights_of(model).values()
        if weight.is_embedding and not weight.is_position_embedding
    ]
    record = record_of(model)
    compressed = any(weight.name in record.masks | record.quantized for weight in embeddings)
    is_causal = isinstance(model, Transformer | HuggingFaceModel) and model.task == "causal"
    if not (is_causal or isinstance(model, TaskModel)) or compressed:
        raise UserError(
            "Only a causal Transformer or a task model can have its vocabulary trimmed, and only before its "
            "embedding is compressed. Drop data.tokenizer.trim."
        )
    rows = torch.tensor([old_ids[token] for token in tokenizer.tokens])
    new_ids = {old: new for new, old in enumerate(rows.tolist())}
    cut = {weight.parameter: nn.Parameter(weight.parameter.detach()[rows]) for weight in embeddings}
    owners: list[Any] = [module for module in model.modules() if getattr(module, "weight", None) in cut]
    for module in owners:
        module.weight = cut[module.weight]
        setattr(module, "num_embeddings" if isinstance(module, nn.Embedding) else "out_features", len(rows))
        if isinstance(module, nn.Embedding):
            module.padding_idx = new_ids.get(module.padding_idx)
        if getattr(module, "bias", None) is not None:
            module.bias = nn.Parameter(module.bias.detach()[rows])
    body = body_of(model)
    model.vocab_size = body.vocab_size = len(rows)
    if isinstance(body, HuggingFaceModel):
        changes: dict[str, Any] = dict.fromkeys(
            body.family.vocabulary_keys if body.family else ["vocab_size"], len(rows)
        )
        for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
            old = body.config.config.get(key)
            changes[key] = (
                [new_ids[token] for token in old if token in new_ids]
                if isinstance(old, list)
                else new_ids.get(old)
            )
        body.change_config(changes)
    return Bundle(model, tokenizer, bundle.context)
