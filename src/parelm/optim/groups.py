"""A set of parameters with its own optimizer, schedule and clipping. Any part of a run may bring one."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from parelm.core.clock import Clock, Span
from parelm.core.errors import UserError
from parelm.core.patterns import select
from parelm.core.sharding import placed_like, whole
from parelm.optim.config import GroupConfig, OptimizerConfig, OptimizerKind
from parelm.optim.gradients import limit_gradients
from parelm.optim.schedules import ScheduleConfig

_LEAST_MAGNITUDE = 1e-3  # As in Adafactor, so that a tensor of zeros moves too.
_MOST_SAMPLED = 1 << 16


def _magnitude(parameter: nn.Parameter) -> float:
    """The median, since a trained tensor has outliers. Pruned weights do not count."""
    values = whole(parameter.detach()).flatten()
    values = values[:: len(values) // _MOST_SAMPLED | 1].float().cpu().abs()
    return max(_LEAST_MAGNITUDE, float(values[values > 0].median().nan_to_num()))


class ParameterGroup:
    """`embeddings` names the matrices that are looked up by row; Muon leaves those, and vectors, to AdamW.

    `starts` names parameters whose schedule, warm-up included, begins later than that of the rest.
    `depths` counts the layers above each parameter.
    """

    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        optimizer: OptimizerConfig,
        schedule: ScheduleConfig,
        clip: float | None = None,
        *,
        embeddings: Collection[str] = (),
        starts: Mapping[nn.Parameter, Span] | None = None,
        depths: Mapping[nn.Parameter, int] | None = None,
        clip_value: float | None = None,
        trained: bool = False,
        width: int = 1,
    ) -> None:
        self.parameters = parameters
        self.lr = 0.0
        self._schedule = schedule
        self._limits = clip, clip_value
        self._width = width
        # Noam's formula holds the whole learning rate but for a factor, which is usually 1 or 2.
        noam_default = schedule.kind == "noam" and optimizer.lr is None
        self._peak_lr = 1.0 if noam_default else optimizer.chosen_learning_rate(trained, width)

        overrides: dict[str, GroupConfig] = {}
        for group in reversed(optimizer.groups):
            overrides |= dict.fromkeys(select(parameters, group.match, "optimizer.groups"), group)
        alike: dict[tuple[OptimizerKind, float, float, Span, int], list[nn.Parameter]] = defaultdict(list)
        for name, parameter in parameters.items():
            group = overrides.get(name, GroupConfig(match=[]))
            kind = group.kind or optimizer.chosen_kind(trained)
            if kind == "muon" and (parameter.ndim != 2 or name in embeddings):
                kind = "adamw"
            usual_decay = optimizer.weight_decay if parameter.ndim > 1 else 0.0
            decay = usual_decay if group.weight_decay is None else group.weight_decay
            start = (starts or {}).get(parameter, schedule.start)
            depth = (depths or {}).get(parameter, 0)
            lr = self._peak_lr * optimizer.layer_decay**depth if group.lr is None else group.lr
            lr *= _magnitude(parameter) if optimizer.relative else 1
            alike[kind, lr, decay, start, depth].append(parameter)
        self.optimizers = [
            optimizer.build(kind, found, lr, decay) for (kind, lr, decay, *_), found in alike.items()
        ]
        self._schedules = [schedule.model_copy(update={"start": start}) for *_, start, _ in alike]
        self._depths = [depth for *_, depth in alike]
        if schedule.momentum and not any(optimizer.defaults.get("momentum") for optimizer in self.optimizers):
            raise UserError(
                "schedule.momentum needs an optimizer with momentum. Use sgd or muon, or drop it."
            )

    def set_learning_rate(self, clock: Clock) -> None:
        """A layer that is still frozen loses its gradient, so that it counts in no norm."""
        sizes = self._width, 1 + max(self._depths, default=0)
        self.lr = self._peak_lr * self._schedule.factor(clock, *sizes)
        for optimizer, schedule, depth in zip(self.optimizers, self._schedules, self._depths, strict=True):
            settings = optimizer.param_groups[0]
            settings["lr"] = optimizer.defaults["lr"] * schedule.factor(clock, *sizes)
            if schedule.momentum and "momentum" in settings:
                settings["momentum"] = optimizer.defaults["momentum"] * schedule.momentum.factor(clock)
            if depth >= self._schedule.open_layers(clock):
                optimizer.zero_grad()

    def clip_gradients(self) -> Tensor:
        """Returns their norm before clipping."""
        return limit_gradients(self.parameters.values(), *self._limits)

    def step(self) -> None:
        for parameter in self.parameters.values():
            if parameter.grad is not None and parameter.grad.is_sparse:  # These optimizers keep dense state.
                parameter.grad = parameter.grad.to_dense()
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
            names[parameter]: state
            for optimizer in self.optimizers
            for parameter, state in optimizer.state.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer in self.optimizers:
            owned = set(optimizer.param_groups[0]["params"])
            for name, saved in state.items():
                if (parameter := self.parameters[name]) in owned:
                    optimizer.state[parameter] = {
                        key: placed_like(parameter, value) for key, value in saved.items()
                    }
