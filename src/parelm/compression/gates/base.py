"""What FLOP's two methods share: putting gates on layers, counting what is live, and compacting."""

from collections.abc import Callable
from typing import ClassVar

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from parelm.compression.base import Method, Phase
from parelm.compression.gates.targets import GateTargetsConfig
from parelm.core.clock import Span
from parelm.layers.gates import Gate, Gateable
from parelm.models.weights import count_parameters
from parelm.optim.config import OptimizerConfig
from parelm.optim.groups import ParameterGroup
from parelm.optim.schedules import ScheduleConfig

_IDLE_FACTOR = 1e-12  # Keeps a dead component in its matrices, without letting it matter.


class GatingConfig(GateTargetsConfig):
    phase: ClassVar[Phase] = Phase.RESTRUCTURE
    reshapes_at_end: ClassVar[bool] = True
    multiple: PositiveInt = 1
    """Each layer's rank is rounded up to a multiple of this. A later `qat` needs 32."""
    optimizer: OptimizerConfig = OptimizerConfig(kind="adam")
    """The gates', which get no weight decay or clipping. Unless it has `lr`, the method chooses one."""
    schedule: ScheduleConfig = ScheduleConfig(kind="constant", warmup=0)
    """That of their learning rate."""

    def rehearse(self, model: nn.Module) -> None:
        for layer in self.prepare_layers(model, in_preflight=True).values():
            kept = self.rounded_up(self.preflight_components(layer.components), layer.components)
            layer.fold((torch.arange(layer.components) < kept).float())

    def preflight_components(self, components: int) -> int:
        raise NotImplementedError

    def rounded_up(self, live: int, components: int) -> int:
        return min(components, -(-live // self.multiple) * self.multiple)

    def group(
        self,
        parameters: dict[str, nn.Parameter],
        optimizer: OptimizerConfig,
        lr: float,
        start: Span,
        width: int,
    ) -> ParameterGroup:
        """Never decayed or clipped. `lr` and `start` hold unless the optimizer and schedule give their own."""
        if optimizer.lr is None and self.schedule.kind != "noam":
            optimizer = optimizer.model_copy(update={"lr": lr})
        if optimizer.kind == "auto":
            optimizer = optimizer.model_copy(update={"kind": "adam"})
        schedule = self.schedule.model_copy(update={"start": self.schedule.start or start})
        return ParameterGroup(parameters, optimizer, schedule, width=width)


class Gating(Method):
    """Sparsity here is the share of the gated layers' parameters that is dead."""

    def __init__(self, config: GatingConfig, model: nn.Module, make_gate: Callable[[Gateable], Gate]) -> None:
        self.layers = config.prepare_layers(model)
        self._rounded_up = config.rounded_up
        self.costs = {name: sum(layer.component_costs().values()) for name, layer in self.layers.items()}
        self.prunable = sum(self.costs[name] * layer.components for name, layer in self.layers.items())
        self._ungated = count_parameters(model) - self.prunable
        self.width: int = getattr(model, "width", 1)
        self.gates: dict[str, Gate] = {}
        for name, layer in self.layers.items():
            gate = make_gate(layer).to(layer.component_norms().device).train(layer.training)
            self.gates[name] = layer.gate = gate

    @property
    def gate_parameters(self) -> dict[str, nn.Parameter]:
        return {name: gate.logits for name, gate in self.gates.items()}

    def sparsity_of(self, live: dict[str, Tensor]) -> Tensor:
        return (
            1 - torch.stack([self.costs[name] * count for name, count in live.items()]).sum() / self.prunable
        )

    def expected_live(self) -> dict[str, Tensor]:
        return {name: gate.expected_live() for name, gate in self.gates.items()}

    def actual_live(self) -> dict[str, Tensor]:
        return {name: gate.settled_values().count_nonzero() for name, gate in self.gates.items()}

    @torch.no_grad()
    def compact(self, factors: dict[str, Tensor]) -> None:
        for name, layer in self.layers.items():
            layer.gate = None
            live, dead = int(factors[name].count_nonzero()), (factors[name] == 0).nonzero()[:, 0]
            filling = dead[: self._rounded_up(live, layer.components) - live]
            layer.fold(factors[name].index_fill(0, filling, _IDLE_FACTOR))

    @torch.no_grad()
    def metrics(self) -> dict[str, float]:
        found: dict[str, float] = {}
        for label, live in (("expected", self.expected_live()), ("actual", self.actual_live())):
            sizes = dict.fromkeys(("layers", "embedding", "output"), 0.0)
            for name, layer in self.layers.items():
                for part, cost in layer.component_costs().items():
                    sizes[part] += cost * float(live[name])
            found |= {f"{label}_size_of_{part}": size for part, size in sizes.items()}
            found[f"{label}_size_of_model"] = self._ungated + sum(sizes.values())
            found[f"{label}_sparsity"] = float(self.sparsity_of(live))
        return found

    def histograms(self) -> dict[str, Tensor]:
        return {name: gate.settled_values() for name, gate in self.gates.items()}
