"""A set of parameters with its own optimizer, schedule and clipping. Any part of a run may bring one."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from parelm.core.clock import Clock
from parelm.core.patterns import select
from parelm.optim.config import GroupConfig, OptimizerConfig, OptimizerKind
from parelm.optim.schedules import ScheduleConfig


class ParameterGroup:
    """`tables` names the matrices that are looked up by row; Muon leaves those, and vectors, to AdamW."""

    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        optimizer: OptimizerConfig,
        schedule: ScheduleConfig,
        clip: float | None = None,
        *,
        tables: Collection[str] = (),
        trained: bool = False,
        width: int = 1,
    ) -> None:
        self.parameters = parameters
        self.rate = 0.0
        self._schedule = schedule
        self._clip = clip
        self._width = width
        # Noam's formula holds the whole rate but for a factor, which is usually 1 or 2.
        noam_default = schedule.kind == "noam" and optimizer.lr is None
        self._peak_rate = 1.0 if noam_default else optimizer.chosen_rate(trained, width)

        overrides: dict[str, GroupConfig] = {}
        for group in reversed(optimizer.groups):
            overrides |= dict.fromkeys(select(parameters, group.match, "optimizer.groups"), group)
        alike: dict[tuple[OptimizerKind, float, float], list[nn.Parameter]] = defaultdict(list)
        for name, parameter in parameters.items():
            group = overrides.get(name, GroupConfig(match=[]))
            kind = group.kind or optimizer.chosen_kind(trained)
            if kind == "muon" and (parameter.ndim != 2 or name in tables):
                kind = "adamw"
            usual_decay = optimizer.weight_decay if parameter.ndim > 1 else 0.0
            decay = usual_decay if group.weight_decay is None else group.weight_decay
            alike[kind, self._peak_rate if group.lr is None else group.lr, decay].append(parameter)
        self.optimizers = [
            optimizer.build(kind, found, lr, decay) for (kind, lr, decay), found in alike.items()
        ]

    def set_rate(self, clock: Clock) -> None:
        factor = self._schedule.factor(clock, self._width)
        self.rate = self._peak_rate * factor
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * factor

    def clip_gradients(self) -> Tensor:
        """Returns their norm before clipping."""
        parameters = list(self.parameters.values())
        norm = torch.nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None])
        if self._clip is not None:
            torch.nn.utils.clip_grads_with_norm_(parameters, self._clip, norm)
        return norm

    def step(self) -> None:
        if self.rate > 0:  # A schedule that has not started must not gather momentum.
            for optimizer in self.optimizers:
                optimizer.step()

    def zero_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        """By parameter name, so that a checkpoint does not depend on how parameters are grouped."""
        names: dict[Tensor, str] = {parameter: name for name, parameter in self.parameters.items()}
        return {
            names[each]: state for optimizer in self.optimizers for each, state in optimizer.state.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer in self.optimizers:
            owned = set(optimizer.param_groups[0]["params"])
            for name, saved in state.items():
                if (parameter := self.parameters[name]) in owned:
                    optimizer.state[parameter] = {
                        key: value.to(parameter.device, copy=True) for key, value in saved.items()
                    }
