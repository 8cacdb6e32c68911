"""How a model has been compressed. The record travels with it, through stages, files and exports."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from parelm.formats.base import Quantized

_ATTRIBUTE = "_parelm_compression"


@dataclass
class CompressionRecord:
    """By parameter name. The parameters themselves always hold the compressed values, as floats."""

    masks: dict[str, Tensor] = field(default_factory=dict)  # True keeps a weight.
    quantized: dict[str, Quantized] = field(default_factory=dict)


def record_of(model: nn.Module) -> CompressionRecord:
    return model.__dict__.setdefault(_ATTRIBUTE, CompressionRecord())


def sparsity(model: nn.Module) -> float:
    """The share of all parameters that pruning has removed. Weights that merely round to 0 do not count."""
    pruned = sum(mask.numel() - int(mask.count_nonzero()) for mask in record_of(model).masks.values())
    return pruned / max(1, sum(parameter.numel() for parameter in model.parameters()))


@dataclass
class Tuning:
    """What adapters need to know of a model in memory. None of it is saved with a model."""

    base: str | None = None  # The model that it was opened as, if an adapter is to stay apart from it.
    adapter: str | None = None  # The folder or hub name of the adapter that it has.
    frozen: frozenset[str] = frozenset()  # Parameters that cannot change, and that checkpoints leave out.
    new_tokens: list[int] = field(default_factory=list)  # Those that the model was never trained on.
    adapted_tokens: set[int] = field(default_factory=set)  # Those whose rows its adapter has replaced.


def tuning_of(model: nn.Module) -> Tuning:
    return model.__dict__.setdefault("_parelm_tuning", Tuning())
