"""Models whose matrices stay in their files, as 16-bit floats or as codes, and are read when they are needed.

Such a model gives the results of one that is loaded as float32, and cannot be trained.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from parelm.core.lazy_tensor import LazyTensor, Reader, Stored
from parelm.formats.base import Quantized
from parelm.models.record import record_of


def lazy_parameter(shape: torch.Size, read: Reader) -> nn.Parameter:
    return nn.Parameter(LazyTensor(torch.empty(shape, device="meta"), read))


def stored_parameter(stored: Tensor) -> nn.Parameter:
    """As float32. A vector is too small to be worth reading again."""
    if stored.ndim < 2 or not stored.numel():
        return nn.Parameter(stored.to(torch.float32, copy=True))
    return lazy_parameter(stored.shape, Stored(stored))


def replace_parameters(model: nn.Module, replacements: Mapping[Tensor, nn.Parameter]) -> None:
    """Tied ones stay tied."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, replacements.get(parameter, parameter))


def read_on_demand(network: nn.Module) -> None:
    """For one that transformers has loaded in its stored precision, which leaves its tensors mapped from the files."""
    replace_parameters(network, {old: stored_parameter(old.detach()) for old in network.parameters()})


def read_whole(model: nn.Module) -> None:
    """Makes it an ordinary model."""
    lazy = [parameter for parameter in model.parameters() if isinstance(parameter, LazyTensor)]
    replace_parameters(model, {old: nn.Parameter(old.detach().clone()) for old in lazy})
    quantized = record_of(model).quantized
    for name, found in quantized.items():
        if isinstance(found.codes, LazyTensor):
            quantized[name] = Quantized(found.format, found.codes.clone(), found.scales.clone())


def reads_on_demand(model: nn.Module) -> bool:
    return any(isinstance(parameter, LazyTensor) for parameter in model.parameters())


@contextmanager
def without_weights() -> Iterator[None]:
    """Modules that are built meanwhile have their parameters on the meta device, and real buffers."""

    def to_meta(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"))

    with torch.random.fork_rng(devices=[]), register_module_parameter_registration_hook(to_meta):
        yield
