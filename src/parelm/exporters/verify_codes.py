"""Checks a GGUF file's quantized tensors without running it, since llama.cpp's own noise could hide a wrong one."""

from pathlib import Path

import torch
from torch import Tensor

from parelm.data.collate import evenly
from parelm.exporters.gguf.matching import HALF_TYPES
from parelm.exporters.gguf.source import SourceGguf
from parelm.exporters.gguf.task_models import decoder_of
from parelm.exporters.gguf.tensors import placements
from parelm.exporters.verify_tokens import MismatchError
from parelm.formats.gguf_file import Entry, read_gguf
from parelm.models.io.folder import Bundle
from parelm.models.weights import Weight, weights_of

SAMPLED_WEIGHTS = 1 << 14  # Of each tensor. A mistake in a writer affects all rows alike.
_TOLERANCE = 1e-3  # Of the largest weight. Both sides multiply the same scales, in some order.


def compare_codes(bundle: Bundle, path: Path, weights: int | None = SAMPLED_WEIGHTS) -> None:
    """So many `weights` of each tensor, or else all."""
    decoder = decoder_of(bundle)
    sources = {placement.stored.name: placement for placement in placements(decoder, bundle.model.vocab_size)}
    for entry in _quantized_in(path):
        placement = sources[entry.name]
        weight = decoder.layout.weights[placement.source]
        layers = len(weight.parameter) if weight.is_experts else 1
        rows = torch.arange(weight.parameter.numel() // weight.inputs).view(layers, -1)[:, placement.rows]
        _compare_rows(entry, torch.arange(entry.rows), weight, rows.flatten(), weights, placement.columns)


def compare_codes_by_origin(bundle: Bundle, path: Path, source: SourceGguf) -> None:
    weights = weights_of(bundle.model)
    for entry in _quantized_in(path):
        for name, rows, places in source.origins.get(entry.name, ()):
            _compare_rows(
                entry, torch.from_numpy(places), weights[name], torch.from_numpy(rows), SAMPLED_WEIGHTS
            )


def _quantized_in(path: Path) -> list[Entry]:
    return [entry for entry in read_gguf(path).entries if entry.type not in (*HALF_TYPES, "F32", "I32")]


def _compare_rows(
    entry: Entry,
    places: Tensor,
    weight: Weight,
    rows: Tensor,
    weights: int | None,
    columns: Tensor | None = None,
) -> None:
    """The tensor's `places` should hold those `rows` of the weight, which are counted through all experts."""
    chosen = torch.tensor(evenly(range(len(rows)), weights and max(1, weights // weight.inputs)))
    found, rows = torch.from_numpy(entry.floats(places[chosen].numpy())), rows[chosen]
    if weight.is_experts:  # Only those that are asked for are read.
        outputs = weight.parameter.shape[1]
        experts, which = (rows // outputs).unique(return_inverse=True)
        wanted = weight.parameter.detach()[experts][which, rows % outputs].cpu()
    else:
        wanted = weight.matrix[rows].cpu()
    wanted = wanted if columns is None else wanted[:, columns]
    if not (found - wanted).abs().max() <= _TOLERANCE * wanted.abs().max():
        raise MismatchError(
            f"In the file, {entry.name} decodes to other values than {weight.name} has. Nothing was exported. "
            "Please report this with the model's config.json."
        )
