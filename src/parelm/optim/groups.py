"""A set of parameters with its own optimizer, schedule and clipping. Any part of a run may bring one."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from parelm.core.clock import Clock, Span
from parelm.core.patterns import select
from parelm.core.sharding import placed_like, whole
from parelm.optim.config import GroupConfig, OptimizerConfig, OptimizerKind
from parelm.optim.schedules import ScheduleConfig


class ParameterGroup:
    """`tables` names the matrices that are looked up by row; Muon leaves those, and vectors, to AdamW.

    `starts` names parameters whose schedule, warm-up included, begins later than that of the rest.
    """

    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        optimizer: OptimizerConfig,
        schedule: ScheduleConfig,
        clip: float | None = None,
        *,
        tables: Collection[str] = (),
        starts: Mapping[nn.Parameter, Span] | None = None,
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
        alike: dict[tuple[OptimizerKind, float, float, Span], list[nn.Parameter]] = defaultdict(list)
        for name, parameter in parameters.items():
            group = overrides.get(name, GroupConfig(match=[]))
            kind = group.kind or optimizer.chosen_kind(trained)
            if kind == "muon" and (parameter.ndim != 2 or name in tables):
                kind = "adamw"
            usual_decay = optimizer.weight_decay if parameter.ndim > 1 else 0.0
            decay = usual_decay if group.weight_decay is None else group.weight_decay
            start = (starts or {}).get(parameter, schedule.start)
            alike[kind, self._peak_rate if group.lr is None else group.lr, decay, start].append(parameter)
        self.optimizers = [
            optimizer.build(kind, found, lr, decay) for (kind, lr, decay, _), found in alike.items()
        ]
        self._schedules = [schedule.model_copy(update={"start": start}) for *_, start in alike]

    def set_rate(self, clock: Clock) -> None:
        self.rate = self._peak_rate * self._schedule.factor(clock, self._width)
        for optimizer, schedule in zip(self.optimizers, self._schedules, strict=True):
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * schedule.factor(clock, self._width)

    def clip_gradients(self) -> Tensor:
        """Returns their norm before clipping."""
        parameters = list(self.parameters.values())
        gradients = [each.grad for each in parameters if each.grad is not None]
        norm = whole(torch.nn.utils.get_total_norm(gradients))
        if self._clip is not None:
            torch.nn.utils.clip_grads_with_norm_(parameters, self._clip, norm)
        return norm

    def step(self) -> None:
        for optimizer in self.optimizers:
            if optimizer.param_groups[0]["lr"] > 0:  # One that has not started must not gather momentum.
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
                        key: placed_like(parameter, value) for key, value in saved.items()
                    }
