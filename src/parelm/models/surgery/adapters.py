"""Applies a stored adapter to its base: merged into the weights, or held beside them."""

from typing import Any

import torch
from torch import Tensor, nn

from parelm.core.errors import UserError
from parelm.layers.lora import held_factors, hold
from parelm.models.hf import HuggingFaceModel
from parelm.models.io.peft_folder import MERGE_REMEDY, Adapter
from parelm.models.record import tuning_of
from parelm.models.weights import dense_parts


def can_be_held(adapter: Adapter, model: HuggingFaceModel, source: str) -> bool:
    """The head is applied as a plain matrix, so nothing can stand beside it."""
    on_head = any(_layer(model, name, source) is model.output_layer for name in adapter.factors)
    return not (adapter.magnitudes or adapter.replaced or adapter.in_embeddings or on_head)


def rows_needed(adapter: Adapter, model: HuggingFaceModel, source: str) -> tuple[int, set[int]]:
    """The size of the vocabulary that it was trained with, as far as it shows, and the rows that it brings."""
    brought = {token for tokens, _ in adapter.token_rows.values() for token in tokens}
    for name, tensor in adapter.replaced.items():
        if _layer(model, name.rpartition(".")[0], source) is model.input_table():
            brought |= set(range(len(tensor)))
    return 1 + max(brought, default=0), brought


def _layer(model: HuggingFaceModel, name: str, source: str) -> Any:
    """An adapter may have been trained on the body alone, or on a multimodal model around it."""
    body = model.body_name
    for candidate in (name, f"{body}.{name}", name.replace("language_model.", "", 1)):
        try:
            return model.get_submodule(candidate)
        except AttributeError:
            continue
    raise UserError(
        f"The adapter {source} has weights for {name}, and its base model has no such layer. Check "
        f"base_model_name_or_path in its adapter_config.json. If that is right: {MERGE_REMEDY}"
    )


def _require_shape(found: tuple[int, ...], wanted: tuple[int, ...], name: str, source: str) -> None:
    if tuple(found) != tuple(wanted):
        raise UserError(
            f"The adapter {source} makes {name} {list(found)}, and in its base model that is {list(wanted)}. "
            "Set base_model_name_or_path in its adapter_config.json to the model that it was trained on."
        )


@torch.no_grad()
def apply_adapter(adapter: Adapter, model: HuggingFaceModel, source: str, merge: bool) -> None:
    """Unless it is merged, no parameter is changed in place, so a base can be shared."""
    _replace_parameters(adapter, model, source)
    for name, (tokens, rows) in adapter.token_rows.items():
        old = _layer(model, name, source).weight
        _require_shape(rows.shape, (len(tokens), old.shape[1]), name, source)
        new = nn.Parameter(old.float().index_copy(0, torch.tensor(tokens), rows))
        for layer in model.modules():
            if getattr(layer, "weight", None) is old:
                layer.weight = new
        tuning_of(model).adapted_tokens |= set(tokens)
    for name, factors in adapter.factors.items():
        layer = _layer(model, name, source)
        if layer in (model.input_table(), model.output_layer):
            _untie(model)
        dense = dense_parts(layer)
        if dense is None and name not in adapter.in_embeddings:
            raise UserError(f"The adapter {source} changes {name}, which is no linear layer. {MERGE_REMEDY}")
        matrix = layer.weight.T if dense is None else dense[0]
        _require_shape((len(factors.b), factors.a.shape[1]), matrix.shape, name, source)
        if not merge:
            hold(layer, factors)
            continue
        matrix += factors.delta()
        if name in adapter.magnitudes:
            # DoRA keeps the sum's direction, and gives each output its own length.
            matrix *= (adapter.magnitudes[name] / matrix.norm(dim=1))[:, None]


def _replace_parameters(adapter: Adapter, model: HuggingFaceModel, source: str) -> None:
    places: dict[tuple[nn.Module, str], Tensor] = {}
    for name, values in adapter.replaced.items():
        path, _, key = name.rpartition(".")
        layer = _layer(model, path, source)
        if not isinstance(getattr(layer, key, None), Tensor):
            raise UserError(
                f"The adapter {source} holds {name}, which its base has no place for. {MERGE_REMEDY}"
            )
        _require_shape(values.shape, getattr(layer, key).shape, name, source)
        places[layer, key] = values
    # peft trains a saved module as a copy, so a tied pair may have come apart.
    pair = [
        places.get((layer, "weight"), layer.weight) for layer in (model.input_table(), model.output_layer)
    ]
    if not torch.equal(*pair):
        _untie(model)
    for (layer, key), values in places.items():
        getattr(layer, key).copy_(values)


def _untie(model: HuggingFaceModel) -> None:
    if model.output_layer.weight is model.input_table().weight:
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
