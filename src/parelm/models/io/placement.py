"""The one rule for weights: a device keeps them, as they are stored, if they fit, and otherwise they stream to it.

A weight that is read on demand gives the same values either way, so what happens to be free changes no result.
"""

import weakref

import torch
from torch import nn

from parelm.core.devices import BATCH_SHARE, capacity_bytes, memory_bytes
from parelm.core.lazy_tensor import LazyTensor, Source, sources_of

_kept = weakref.WeakSet[Source]()  # Copies of a model share these, and so one upload serves them all.


def keep_weights(model: nn.Module, working_bytes: int = 0) -> None:
    """Call it before work that takes so many more bytes on the model's device. It may also let the weights go."""
    lazy = [one for one in model.parameters() if isinstance(one, LazyTensor) and not one.is_cpu]
    if not lazy:
        return
    device, sources = lazy[0].device, {source for one in lazy for source in sources_of(one.read)}
    missing = [source for source in sources if source.copy is None]
    if has_room(sum(source.tensor.nbytes for source in missing) + working_bytes, device):
        for source in missing:
            source.copy = source.tensor.to(device)
        _kept.update(missing)
    elif not has_room(working_bytes, device):
        release_weights()


def release_weights() -> None:
    """Those of every model, which then stream."""
    for source in _kept:
        source.copy = None
    _kept.clear()


def reclaimable_bytes(device: torch.device) -> int:
    """What `release_weights` would free there."""
    return 0 if device.type == "cpu" else sum(source.tensor.nbytes for source in _kept)


def move_if_it_fits(model: nn.Module, device: torch.device) -> bool:
    """For a model that only runs. One that cannot stream its weights may have to stay on the CPU."""
    held = [one for one in model.parameters() if one.is_cpu and not isinstance(one, LazyTensor)]
    # An adapter must follow the base that it shares with another model.
    is_on_cpu = all(one.is_cpu for one in model.parameters())
    if device.type != "cpu" and is_on_cpu and not has_room(sum(one.nbytes for one in held), device):
        return False
    keep_weights(model.to(device))
    return True


def has_room(size: int, device: torch.device) -> bool:
    """Beside a batch, and as much again for the gaps between tensors."""
    return size + 2 * BATCH_SHARE * capacity_bytes(device) <= memory_bytes(device)
