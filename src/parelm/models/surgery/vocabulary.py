"""Fits a model's embedding and head to a tokenizer that is trimmed, or that has gained tokens."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from parelm.core.errors import UserError
from parelm.data.chat.chatml import has_template
from parelm.data.chat.rendering import CHATML_TOKENS, ChatTemplate
from parelm.data.tokenizers.base import Tokenizer
from parelm.data.tokenizers.learning import can_learn_tokens
from parelm.data.tokenizers.spacing import Twins, twins_in
from parelm.models.base import LanguageModel
from parelm.models.hf import HuggingFaceModel
from parelm.models.io.folder import Bundle
from parelm.models.native.transformer import Transformer
from parelm.models.record import record_of, tuning_of
from parelm.models.task_model import TaskModel, body_of
from parelm.models.weights import Weight, weights_of

# Rows that no text has trained get the same gradients, and end nearly parallel, or decay to nothing.
_PARALLEL = 0.998  # A cosine. Instruction tuning alone brings SmolLM2's and Granite's from 1.000 to 0.993.
_VANISHED = 0.01  # Of the median row's length.
_ROWS_AT_ONCE = 8192


def token_matrices(model: LanguageModel) -> list[Weight]:
    """Those with a row for each token."""
    return [
        weight
        for weight in weights_of(model).values()
        if weight.is_embedding and not weight.is_position_embedding
    ]


def _change_rows(model: LanguageModel, change: Callable[[Tensor], Tensor]) -> None:
    changed = {
        weight.parameter: nn.Parameter(change(weight.parameter.detach())) for weight in token_matrices(model)
    }
    owners: list[Any] = [module for module in model.modules() if getattr(module, "weight", None) in changed]
    for module in owners:
        module.weight = changed[module.weight]
        setattr(
            module,
            "num_embeddings" if isinstance(module, nn.Embedding) else "out_features",
            len(module.weight),
        )
        if getattr(module, "bias", None) is not None:
            module.bias = nn.Parameter(change(module.bias.detach()))


def grow_vocabulary(model: LanguageModel, tokens: int, rows: int | None = None) -> None:
    """To so many tokens, in matrices of so many `rows`. A new token starts near the mean of the others."""
    known, record, matrices = min(tokens, model.vocab_size), record_of(model), token_matrices(model)
    if not isinstance(model, Transformer | HuggingFaceModel) or any(
        weight.name in record.masks | record.quantized for weight in matrices
    ):
        raise UserError(
            "Only a Transformer whose embedding is not compressed can gain a chat template's tokens. Start from "
            "the original model, or set data.chat_template to a Jinja file that needs no new token."
        )
    rows = max(tokens, rows or len(matrices[0].parameter))

    def grown(matrix: Tensor) -> Tensor:
        result = torch.cat([matrix[:rows], matrix.new_zeros(max(0, rows - len(matrix)), *matrix.shape[1:])])
        if matrix.ndim == 1:  # An adapter stores no bias, so it must be what the base will give again.
            return result
        # The noise tells the new tokens apart from the first step on.
        noise = torch.randn(tokens - known, *matrix.shape[1:], generator=torch.Generator().manual_seed(0))
        spread = 0.1 * matrix[:1024].float().std()
        result[known:tokens] = matrix[:known].mean(0, dtype=torch.float32) + spread * noise.to(matrix.device)
        return result

    _change_rows(model, grown)
    model.vocab_size = tokens
    if isinstance(model, HuggingFaceModel):
        model.change_config(
            dict.fromkeys(model.family.vocabulary_keys if model.family else ["vocab_size"], rows)
        )


def with_template_of(bundle: Bundle, tokenizer: Tokenizer) -> Bundle:
    """Changes the bundle's model, if the run has given its tokenizer another chat template and that one's tokens."""
    template, own = tokenizer.settings.get("chat_template"), bundle.tokenizer
    if not template or template == own.settings.get("chat_template") or bundle.model.task != "causal":
        return bundle
    # A base model may have these already, and never have been trained on them.
    familiar = {own.tokens[index] for index in (*own.end_ids, own.start_id)}
    new = [
        token
        for token in CHATML_TOKENS
        if token in str(template) and token in tokenizer.special_tokens and token not in familiar
    ]
    grown = own.with_tokens(new)
    if grown.vocab_size > own.vocab_size:
        grow_vocabulary(bundle.model, grown.vocab_size)
    tuning_of(bundle.model).new_tokens = [grown.special_tokens[token] for token in new]
    return Bundle(bundle.model, grown, bundle.context)


def untrained_tokens(bundle: Bundle, ids: list[int]) -> list[int]:
    """Those of these added tokens that the model has no use for yet, or whose rows look never to have been trained."""
    tokenizer = bundle.tokenizer
    own = ChatTemplate(tokenizer).own_tokens if has_template(tokenizer) else set()
    familiar = {*tokenizer.end_ids, tokenizer.start_id, *(tokenizer.special_tokens[token] for token in own)}
    found = {index for index in ids if index in tokenizer.special_ids and index not in familiar}
    for weight in token_matrices(bundle.model):
        if len(weight.parameter) >= tokenizer.vocab_size:  # An adaptive embedding is in bands.
            found.update(_blank_rows(weight.parameter.detach(), ids))
    return sorted(found)


def _blank_rows(matrix: Tensor, ids: list[int]) -> list[int]:
    """Those that are next to zero, or parallel to another row, or to the mean that new rows usually start from."""
    rows, lengths, cosines = functional.normalize(matrix[ids].float()), [], []
    total = torch.zeros_like(rows[0])
    for start in range(0, len(matrix), _ROWS_AT_ONCE):
        part = matrix[start : start + _ROWS_AT_ONCE].float()
        lengths.append(part.norm(dim=1))
        cosines.append(rows @ part.T / lengths[-1].clamp_min(1e-30))
        total += part.sum(0)
    length, cosine = torch.cat(lengths), torch.cat(cosines, 1)
    cosine[range(len(ids)), ids] = rows @ functional.normalize(total, dim=0)
    is_blank = (cosine.amax(1) > _PARALLEL) | (length[ids] < _VANISHED * length.median())
    return list(itertools.compress(ids, is_blank.tolist()))


def _pieces_of(tokenizer: Tokenizer, parent: Tokenizer, has_learned: bool) -> list[list[int]] | None:
    """The parent's ids for each token, or None if that is no parent."""
    old_ids = parent.backend.get_vocab()
    new = set(tokenizer.tokens) - old_ids.keys()
    parts = new & {entry["content"] for entry in tokenizer.definition["added_tokens"] if not entry["special"]}
    merged = set(map("".join, tokenizer.merges)) if new - parts and can_learn_tokens(parent) else set()
    if new and not (has_learned and new <= parts | merged):
        return None
    if tokenizer.fingerprint == parent.fingerprint or not (
        has_learned or tokenizer.vocab_size < parent.vocab_size
    ):
        return None

    def pieces(token: str) -> list[int]:
        if token in parts:  # Its signs are those of all the others, so its words count more.
            ids = parent.encode(token)
            words = [index for index in ids if any(map(str.isalpha, parent.decode([index])))]
            return [*ids, *words * 3]
        return [piece.id for piece in parent.backend.model.tokenize(token)]

    return [pieces(token) if token in new else [old_ids[token]] for token in tokenizer.tokens]


def _new_rows(matrix: Tensor, pieces: list[list[int]], twins: Twins) -> Tensor:
    rows = matrix[torch.tensor([ids[0] for ids in pieces])]
    if joined := [index for index, ids in enumerate(pieces) if len(ids) > 1]:
        rows[joined] = torch.stack([matrix[torch.tensor(pieces[index])].mean(0) for index in joined])
    if twins.new and twins.old:
        # One step leads from any word with its space to the word without, and a model can learn to take it.
        bare, spaced = (matrix[torch.tensor(list(ids))].float() for ids in (twins.old, twins.old.values()))
        step = (bare - spaced).mean(0)
        rows[list(twins.new)] = (matrix[torch.tensor(list(twins.new.values()))] + step).to(rows.dtype)
    return rows


def trim_to(bundle: Bundle, tokenizer: Tokenizer, has_learned: bool = False) -> Bundle:
    """Changes the bundle's model. One whose tokenizer is not `tokenizer`'s parent is returned as it is.

    A token that it `has_learned` starts as the mean of its old pieces.
    """
    model, pieces = bundle.model, _pieces_of(tokenizer, bundle.tokenizer, has_learned)
    if pieces is None:
        return bundle
    embeddings = token_matrices(model)
    record = record_of(model)
    compressed = any(weight.name in record.masks | record.quantized for weight in embeddings)
    is_causal = isinstance(model, Transformer | HuggingFaceModel) and model.task == "causal"
    is_body = isinstance(model, HuggingFaceModel) and model.is_headless
    if not (is_causal or is_body or isinstance(model, TaskModel)) or compressed:
        raise UserError(
            "Only a causal Transformer or a task model can have its vocabulary changed, and only before its "
            "embedding is compressed. Drop data.tokenizer.trim and learn."
        )
    new_ids: dict[Any, int] = {ids[0]: new for new, ids in enumerate(pieces) if len(ids) == 1}
    twins = twins_in(tokenizer, bundle.tokenizer)
    _change_rows(model, lambda matrix: _new_rows(matrix, pieces, twins))
    for module in model.modules():
        if isinstance(module, nn.Embedding) and module.weight in {
            weight.parameter for weight in token_matrices(model)
        }:
            module.padding_idx = None if module.padding_idx is None else new_ids.get(module.padding_idx)
    tuning_of(model).new_tokens = [new_ids[token] for token in tuning_of(model).new_tokens]
    body = body_of(model)
    model.vocab_size = body.vocab_size = len(pieces)
    if isinstance(body, HuggingFaceModel):
        changes: dict[str, Any] = dict.fromkeys(
            body.family.vocabulary_keys if body.family else ["vocab_size"], len(pieces)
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
