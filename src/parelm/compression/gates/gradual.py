"""Structured pruning by the gradual schedule: in each layer, the components with the smallest gates go."""

from typing import Any

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from parelm.compression.base import METHODS, MethodSetting
from parelm.compression.gates.base import Gating, GatingConfig
from parelm.compression.pruning.masks import pruned_count
from parelm.compression.pruning.schedule import SparsityScheduleConfig
from parelm.core.clock import Clock, Span
from parelm.layers.gates import PlainGate
from parelm.models.weights import weights_of
from parelm.optim.groups import ParameterGroup

_GATE_LR = 0.01
_DEAD_BELOW = 1e-6


@METHODS.register
class GradualGatesConfig(SparsityScheduleConfig, GatingConfig):
    kind: str = "gradual_gates"
    """Deterministic gates, pruned by magnitude on a cubic schedule. Every layer loses the same share."""
    l1: NonNegativeFloat = 0.0
    """The L1 penalty on the gates, until the sparsity is reached."""
    freeze: bool = False
    """Before `start`, only the gates and the vocabulary train. From then on, all but the gates do."""

    def preflight_components(self, components: int) -> int:
        return components - pruned_count(self.sparsity, components)

    def build(self, model: nn.Module, setting: MethodSetting) -> "GradualGates":
        return GradualGates(self, model, setting.clock)


class GradualGates(Gating):
    def __init__(self, config: GradualGatesConfig, model: nn.Module, clock: Clock) -> None:
        super().__init__(config, model, lambda layer: PlainGate(layer.components))
        self._config = config
        self._clock = clock
        self._start = 0 if config.freeze else config.start  # Of the gates' training.
        self._group = config.group(self.gate_parameters, config.optimizer, _GATE_LR, self._start, self.width)
        gates = set(self.gate_parameters.values())
        weights = weights_of(model).values()
        self._weights = [
            weight.parameter
            for weight in weights
            if not weight.in_vocabulary and weight.parameter not in gates
        ]
        self._live = {
            name: torch.ones_like(gate.logits, dtype=torch.bool) for name, gate in self.gates.items()
        }
        self._progress: float | None = None
        self.after_step()

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        return {"gates": self._group}

    def late_starters(self) -> dict[nn.Parameter, Span]:
        return dict.fromkeys(self._weights, self._config.start) if self._config.freeze else {}

    def penalty(self) -> Tensor | None:
        if self._config.l1 == 0 or self.settled or self._clock.step < self._clock.steps(self._start):
            return None
        return self._config.l1 * torch.cat(list(self.gate_parameters.values())).abs().sum()

    def mask_gradients(self) -> None:
        for name, gate in self.gate_parameters.items():
            if gate.grad is not None:
                gate.grad.mul_(self._live[name])
        if self._config.freeze:
            # With no gradient a parameter gathers no optimizer state, so it starts afresh when it thaws.
            for parameter in self._weights if self._progress is None else self.gate_parameters.values():
                parameter.grad = None

    @torch.no_grad()
    def after_step(self) -> None:
        progress = self._config.progress_at(self._clock)
        if progress is not None and (self._progress is None or progress > self._progress):
            self._prune_to(progress)
        for name, gate in self.gate_parameters.items():
            gate.mul_(self._live[name])

    def _prune_to(self, progress: float) -> None:
        config, self._progress = self._config, progress
        sparsity = config.initial_sparsity + (config.sparsity - config.initial_sparsity) * progress
        for name, layer in self.layers.items():
            live = self._live[name]
            scores = torch.where(live, self.gates[name].logits.detach().abs(), -1.0)
            # New gates are all equal, and then the weakest component should go first.
            weakest_first = layer.component_norms().argsort(stable=True)
            order = weakest_first[scores[weakest_first].argsort(stable=True)]
            live[order[: pruned_count(sparsity, len(live))]] = False

    @property
    def settled(self) -> bool:
        return self._progress == 1.0

    def finalize(self) -> None:
        self._prune_to(1.0)
        gates = self.gate_parameters
        self.compact(
            {name: gate * self._live[name] * (gate.abs() > _DEAD_BELOW) for name, gate in gates.items()}
        )

    def state_dict(self) -> dict[str, Any]:
        return {"progress": self._progress, "live": self._live}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._progress = state["progress"]
        for name, live in self._live.items():
            live.copy_(state["live"][name])
