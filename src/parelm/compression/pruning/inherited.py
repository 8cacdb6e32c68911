"""Finds the zeros that another tool's pruning left in a Hugging Face checkpoint, which stores no masks."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from parelm.core.lazy_tensor import as_stored, in_memory
from parelm.core.sharding import whole
from parelm.models.base import LanguageModel
from parelm.models.hf import HuggingFaceModel
from parelm.models.record import record_of
from parelm.models.task_model import body_of
from parelm.models.weights import Weight, weights_of

# A model that was quantized and stored as floats has zeros too, but its other values repeat as often.
_FEWEST_ZEROS = 0.05
_MORE_ZEROS_THAN_QUANTIZING_LEAVES = 0.45
_DISTINCT_SHARE = 0.9
_SAMPLED_ABOVE = 1 << 16  # Values.
_SAMPLED_ROWS = 127
_RUN, _RUNS = 32, 4096  # Neighbors that would share a scale, and how many such runs are looked at.


def is_pruned_elsewhere(model: nn.Module) -> bool:
    return any(_pruned_weights(model))


def _pruned_weights(model: nn.Module) -> Iterator[Weight]:
    """Among those of which the model's record knows nothing."""
    if isinstance(model, LanguageModel) and isinstance(body_of(model), HuggingFaceModel):
        known = record_of(model).masks.keys() | record_of(model).quantized.keys()
        yield from (
            weight
            for name, weight in weights_of(model).items()
            if name not in known and _looks_pruned(weight)
        )


def inherited_masks(model: nn.Module) -> dict[str, Tensor]:
    """True keeps."""
    return {weight.name: whole(weight.parameter.detach()) != 0 for weight in _pruned_weights(model)}


def _looks_pruned(weight: Weight) -> bool:
    if not weight.is_compressible or weight.parameter.numel() < _RUN:
        return False
    values = as_stored(whole(weight.parameter.detach()))
    if values.numel() > _SAMPLED_ABOVE and len(values) > _SAMPLED_ROWS:
        values = values[torch.linspace(0, len(values) - 1, _SAMPLED_ROWS, device=values.device).long()]
    if int(values.count_nonzero()) > (1 - _FEWEST_ZEROS / 2) * values.numel():
        return False  # As most are, which then need not be read whole.
    matrix = in_memory(weight.matrix)
    if weight.is_embedding:  # Rows of zeros are padding, or tokens that are still to be learned.
        matrix = matrix[matrix.any(1)]
    values = matrix.flatten()
    zeros = 1 - int(values.count_nonzero()) / max(1, len(values))
    if zeros < _FEWEST_ZEROS or zeros == 1:  # A matrix of zeros is one that starts so.
        return False
    runs = values[: len(values) // _RUN * _RUN].view(-1, _RUN)
    runs = runs[:: max(1, len(runs) // _RUNS)].sort().values
    repeats = ((runs[:, 1:] == runs[:, :-1]) & (runs[:, 1:] != 0)).sum()
    return zeros >= _MORE_ZEROS_THAN_QUANTIZING_LEAVES or bool(
        repeats <= (1 - _DISTINCT_SHARE) * runs.count_nonzero()
    )
