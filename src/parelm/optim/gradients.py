"""Limits on the size of gradients, sparse ones included."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from parelm.core.sharding import local, whole


def _values(parameter: nn.Parameter) -> Tensor:
    """A sparse gradient lists a row once for each time that it was used, so those are added up first."""
    assert parameter.grad is not None
    if not parameter.grad.is_sparse:
        return parameter.grad
    parameter.grad = parameter.grad.coalesce()
    return parameter.grad.values()


@torch.no_grad()
def limit_gradients(
    parameters: Iterable[nn.Parameter], most_norm: float | None, most_value: float | None = None
) -> Tensor:
    """Clamp each value, then scale all down to the norm. Returns the norm before either."""
    gradients = [_values(parameter) for parameter in parameters if parameter.grad is not None]
    norm = before = whole(nn.utils.get_total_norm(gradients))
    if most_value is not None:
        for gradient in gradients:
            local(gradient).clamp_(-most_value, most_value)
        norm = whole(nn.utils.get_total_norm(gradients))
    if most_norm is not None:
        factor = (most_norm / (norm + 1e-6)).clamp_max(1)
        for gradient in gradients:
            local(gradient).mul_(factor.to(gradient.device))
    return before
