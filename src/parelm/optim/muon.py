"""Muon (Jordan et al., 2024): momentum, orthogonalized. Matrices of one shape are handled as one batch."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from parelm.core.devices import has_fast_bf16
from parelm.core.sharding import is_sharded, local, rows_for, whole
from parelm.optim.adam import LeanOptimizer

_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
# The typical size of an AdamW update. Matching it lets one learning rate serve both (Liu et al., 2025).
_UPDATE_RMS = 0.2


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of [count, short, long] near 1, by Newton-Schulz steps."""
    a, b, c = _QUINTIC
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    if has_fast_bf16(x.device):  # The iteration is coarse by design, and loses nothing by it.
        x = x.bfloat16()
    elif x.shape[2] >= 2 * x.shape[1]:
        return _through_gram(x)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices.dtype)


def _through_gram(x: Tensor) -> Tensor:
    """The same steps, as one square matrix that multiplies x at the end. It needs float32, and suits a long x."""
    a, b, c = _QUINTIC
    gram, total = x @ x.mT, None
    for remaining in reversed(range(_ITERATIONS)):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        total = factor if total is None else factor @ total
        gram = factor @ gram @ factor if remaining else gram
    assert total is not None
    return total @ x


def _wide(matrix: Tensor) -> Tensor:
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix


class Muon(LeanOptimizer):
    def __init__(
        self, params: Iterable[Tensor], lr: float, momentum: float = 0.95, weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for index, parameter in enumerate(group["params"]):
                if parameter.grad is not None and parameter.numel():
                    # Sharded matrices are gathered one at a time, as together they may not fit.
                    by_shape[index if is_sharded(parameter) else tuple(sorted(parameter.shape))].append(
                        parameter
                    )
            for parameters in by_shape.values():
                directions = [
                    _wide(whole(self._look_ahead(parameter, group["momentum"]))) for parameter in parameters
                ]
                for parameter, update in zip(parameters, orthogonalize(torch.stack(directions)), strict=True):
                    update = rows_for(parameter, update if update.shape == parameter.shape else update.T)
                    step_size = group["lr"] * _UPDATE_RMS * max(parameter.shape) ** 0.5
                    local(parameter).mul_(1 - group["lr"] * group["weight_decay"]).add_(
                        update, alpha=-step_size
                    )

    def _look_ahead(self, parameter: Tensor, momentum: float) -> Tensor:
        assert parameter.grad is not None
        state = self.state[parameter]
        if not state:
            state["momentum"] = torch.zeros_like(parameter)
        state["momentum"].lerp_(parameter.grad, 1 - momentum)
        return parameter.grad.lerp(state["momentum"], momentum)
