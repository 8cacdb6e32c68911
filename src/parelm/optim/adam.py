"""Adam and AdamW on PyTorch's fused kernel. Its own classes import the compiler, which adds seconds to every run."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam


class LeanOptimizer(torch.optim.Optimizer):
    """Without the two inherited methods that would import the compiler."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.param_groups.append(self.defaults | param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in (parameter for group in self.param_groups for parameter in group["params"]):
            parameter.grad = None


class Adam(LeanOptimizer):
    decouples_decay = False

    def __init__(
        self, params: Iterable[Tensor], lr: float, betas: tuple[float, float], eps: float, weight_decay: float
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            used = [parameter for parameter in group["params"] if parameter.grad is not None]
            for parameter in (parameter for parameter in used if not self.state[parameter]):
                moments = {"exp_avg": torch.zeros_like(parameter), "exp_avg_sq": torch.zeros_like(parameter)}
                self.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}
            means, squares, steps = (
                [self.state[parameter][key] for parameter in used]
                for key in ("exp_avg", "exp_avg_sq", "step")
            )
            adam(
                used,
                [parameter.grad for parameter in used],
                means,
                squares,
                [],
                steps,
                fused=True,
                decoupled_weight_decay=self.decouples_decay,
                amsgrad=False,
                maximize=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                **{key: group[key] for key in ("lr", "eps", "weight_decay")},
            )


class AdamW(Adam):
    decouples_decay = True
