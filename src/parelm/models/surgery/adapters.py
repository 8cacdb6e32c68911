"""Applies a stored adapter to its base: merged into the weights, or held beside them.

A `model` is a `HuggingFaceModel`, or transformers' own network for a task.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn

from parelm.core.errors import UserError, warn_once
from parelm.data.tokenizers.base import Tokenizer
from parelm.layers.lora import held_factors, hold
from parelm.models.hf import HuggingFaceModel
from parelm.models.io.peft_folder import Adapter
from parelm.models.record import tuning_of
from parelm.models.weights import dense_parts

BASE_REMEDY = "as --base to shrink or export, or name it in the adapter_config.json."
# What a text model, or a body, is opened without: the towers for images and sound, and the head of another task.
_LEFT_OUT = re.compile(
    r"(^|\.)(vis(ion_\w+|ual)|audio_\w+|embed_(vision|audio)|multi_modal_projector|(pre_)?classifier|score|pooler)\b"
)


def _token_layers(model: Any) -> list[Any]:
    """The embedding, and then the head of a language model."""
    if isinstance(model, HuggingFaceModel):
        return [model.input_table(), model.output_layer]
    return [model.get_input_embeddings()]


def under_names_of(model: Any, adapter: Adapter, source: str) -> Adapter:
    """It may have been trained on the body alone, or on another model around that. All else here needs these names."""
    body = model.body_name if isinstance(model, HuggingFaceModel) else model.base_model_prefix
    layers, left_out = dict(model.named_modules(remove_duplicate=False)), []

    def name_of(layer: str) -> str | None:
        bare = layer.replace("language_model.", "", 1)
        candidates = layer, bare, f"{body}.{bare.removeprefix('model.')}", bare.removeprefix(f"{body}.")
        if (name := next(filter(layers.__contains__, candidates), None)) is not None:
            return name
        if not _LEFT_OUT.search(layer):
            raise UserError(
                f"The adapter {source} has weights for {layer}, and its base model has no such layer. Give the "
                f"model that it was trained on {BASE_REMEDY} If that is the one: {adapter.remedy}"
            )
        left_out.append(layer)
        return None

    renamed = adapter.renamed(name_of)
    if left_out:
        warn_once(f"The adapter {source} has weights for layers that are not used, such as {left_out[0]}")
    return renamed


def can_be_held(adapter: Adapter, model: HuggingFaceModel) -> bool:
    """The head is applied as a plain matrix, so nothing can stand beside it."""
    on_head = any(model.get_submodule(name) is model.output_layer for name in adapter.factors)
    return not (adapter.magnitudes or adapter.replaced or adapter.in_embeddings or on_head)


def rows_needed(adapter: Adapter, model: Any, tokenizer: Tokenizer, of_base: Tokenizer, source: str) -> int:
    """Of the embedding that it was trained with, which may have gained rows or lost its spare ones."""
    layers, stored = _token_layers(model), len(_token_layers(model)[0].weight)
    for name, values in adapter.replaced.items():
        if model.get_submodule(name.rpartition(".")[0]) is layers[0] and len(values) >= tokenizer.vocab_size:
            return len(values)
    # A token may have been renamed, and two added ones swapped. An ordinary one moves only in another tokenizer.
    ids, added = of_base.backend.get_vocab(), tokenizer.backend.get_added_tokens_decoder()
    for index, token in enumerate(tokenizer.tokens):
        if ids.get(token, index) != index and index not in added:
            raise UserError(
                f"The tokenizer saved with {source} is not its base model's: {token!r} is id {index} there, and "
                f"{ids[token]} in the base. Give the model that it was trained on {BASE_REMEDY}"
            )
    brought = {token for tokens, _ in adapter.token_rows.values() for token in tokens}
    if lacking := set(range(stored, tokenizer.vocab_size)) - brought:
        raise UserError(
            f"The tokenizer saved with {source} has tokens that its base lacks, such as "
            f"{tokenizer.tokens[min(lacking)]!r}, and the adapter has no embeddings for them. Save it with them "
            f"(modules_to_save), or give the model that it was trained on {BASE_REMEDY}"
        )
    return max(stored, 1 + max(brought, default=0))


def _require_shape(found: tuple[int, ...], wanted: tuple[int, ...], name: str, source: str) -> None:
    if tuple(found) != tuple(wanted):
        raise UserError(
            f"The adapter {source} makes {name} {list(found)}, and in its base model that is {list(wanted)}. "
            f"Give the model that it was trained on {BASE_REMEDY}"
        )


@torch.no_grad()
def apply_adapter(adapter: Adapter, model: Any, source: str, merge: bool) -> None:
    """Unless it is merged, no parameter is changed in place, so a base can be shared."""
    _replace_parameters(adapter, model, source)
    for name, (tokens, rows) in adapter.token_rows.items():
        old = model.get_submodule(name).weight
        _require_shape(rows.shape, (len(tokens), old.shape[1]), name, source)
        places = torch.tensor(tokens, device=old.device)
        new = nn.Parameter(old.float().index_copy(0, places, rows.to(old.device)))
        for layer in model.modules():
            if getattr(layer, "weight", None) is old:
                layer.weight = new
        tuning_of(model).adapted_tokens |= set(tokens)
    for name, factors in adapter.factors.items():
        layer = model.get_submodule(name)
        if layer in _token_layers(model):
            _untie(model)
        dense = dense_parts(layer)
        if dense is None and name not in adapter.in_embeddings:
            raise UserError(
                f"The adapter {source} changes {name}, which is no linear layer. {adapter.remedy}"
            )
        matrix = layer.weight.T if dense is None else dense[0]
        _require_shape((len(factors.b), factors.a.shape[1]), matrix.shape, name, source)
        if not merge:
            hold(layer, factors)
            continue
        matrix += factors.delta()
        if name in adapter.magnitudes:
            # DoRA keeps the sum's direction, and gives each output its own length.
            matrix *= (adapter.magnitudes[name] / matrix.norm(dim=1))[:, None]


def _replace_parameters(adapter: Adapter, model: Any, source: str) -> None:
    places: dict[tuple[nn.Module, str], Tensor] = {}
    for name, values in adapter.replaced.items():
        path, _, key = name.rpartition(".")
        layer = model.get_submodule(path)
        if not isinstance(getattr(layer, key, None), Tensor):
            raise UserError(
                f"The adapter {source} holds {name}, which its base has no place for. {adapter.remedy}"
            )
        _require_shape(values.shape, getattr(layer, key).shape, name, source)
        places[layer, key] = values
    # peft trains a saved module as a copy, so a tied pair may have come apart.
    tables = [places.get((layer, "weight"), layer.weight) for layer in _token_layers(model)]
    if not torch.equal(tables[0], tables[-1]):
        _untie(model)
    for (layer, key), values in places.items():
        getattr(layer, key).copy_(values)


def _untie(model: Any) -> None:
    if isinstance(model, HuggingFaceModel) and model.output_layer.weight is model.input_table().weight:
        model.output_layer.weight = nn.Parameter(model.output_layer.weight.detach().clone())
        model.change_config({"tie_word_embeddings": False})


def held_adapter(model: HuggingFaceModel) -> Adapter:
    factors = {name: held_factors(layer) for name, layer in model.named_modules()}
    adapter = Adapter({name: found for name, found in factors.items() if found is not None})
    if tokens := sorted({*tuning_of(model).adapted_tokens, *tuning_of(model).new_tokens}):
        # A tied matrix is named once, by its embedding.
        owners = {
            model.output_layer.weight: model.output_layer,
            model.input_table().weight: model.input_table(),
        }
        for name, layer in model.named_modules():
            if layer in owners.values():
                adapter.token_rows[name] = tokens, layer.get_parameter("weight")[tokens].float()
    return adapter
