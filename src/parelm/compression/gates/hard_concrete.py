"""FLOP (Wang et al., 2020): hard concrete gates, steered to a size by a Lagrangian."""

from typing import Any, Self

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from parelm.compression.base import METHODS, MethodSetting
from parelm.compression.gates.base import Gating, GatingConfig
from parelm.core.clock import Clock, Span
from parelm.core.config import ProperFraction
from parelm.layers.gates import Gateable, HardConcreteGate
from parelm.optim.config import OptimizerConfig
from parelm.optim.groups import ParameterGroup
from parelm.optim.schedules import ScheduleConfig

# The default learning rates follow the length of the stage, so that the gates can always travel as far.
_GATE_TRAVEL = 60.0
_HIGHEST_GATE_LR = 0.5
_MULTIPLIER_SPEEDUP = 10
_WIDEST_LOGIT = 4.6  # Odds of 100 to 1, the bound of Louizos et al.
_HARMLESS_DROP = 0.001  # Gates that start so are open in all but a few draws.
_TOLERANCE = 0.02  # How near the target counts as reaching it.


@METHODS.register
class HardConcreteConfig(GatingConfig):
    kind: str = "hard_concrete"
    sparsity: ProperFraction
    start: Span = 0
    end: Span = "50%"  # The target rises linearly from `start` to here.
    initial_drop: float = Field(0.5, gt=0, lt=1)
    temperature: PositiveFloat = 1.0
    multiplier_optimizer: OptimizerConfig = OptimizerConfig(kind="adam")
    # How much faster λ₂ rises than λ₁. At 1, as published, short runs overshoot.
    stiffness: PositiveFloat = 10.0
    # Descent against ascent circles around the target, until the falling learning rates let it rest there.
    schedule: ScheduleConfig = ScheduleConfig(kind="linear", warmup=0)

    def for_trained_model(self) -> Self:
        config = super().for_trained_model()
        if "initial_drop" in self.model_fields_set:
            return config
        return config.model_copy(update={"initial_drop": _HARMLESS_DROP})

    def timing(self, clock: Clock) -> tuple[int, int]:
        return clock.steps(self.start), clock.steps(self.end)

    def preflight_components(self, components: int) -> int:
        """Training decides, so assume a count with no more divisors than `multiple` promises."""
        return min(components, self.multiple * (round(components * (1 - self.sparsity) / self.multiple) | 1))

    def build(self, model: nn.Module, setting: MethodSetting) -> "HardConcrete":
        return HardConcrete(self, model, setting.clock)


class HardConcrete(Gating):
    """Adds λ₁·gap + λ₂·gap² to the loss, where gap is the expected sparsity less the target."""

    def __init__(self, config: HardConcreteConfig, model: nn.Module, clock: Clock) -> None:
        self._config = config
        self._clock = clock
        self._random_gates: list[HardConcreteGate] = []
        super().__init__(config, model, self._make_gate)
        self._widest = max(_WIDEST_LOGIT, *(gate.logits.max().item() for gate in self._random_gates))
        self._multipliers = nn.Parameter(self._random_gates[0].logits.new_zeros(2))
        multipliers = {"multipliers": self._multipliers}
        lr = min(_HIGHEST_GATE_LR, _GATE_TRAVEL / max(1, clock.total - clock.steps(config.start)))
        self._groups = {
            "gates": config.group(self.gate_parameters, config.optimizer, lr, config.start, self.width),
            "multipliers": config.group(
                multipliers, config.multiplier_optimizer, _MULTIPLIER_SPEEDUP * lr, config.start, self.width
            ),
        }

    @torch.no_grad()
    def _make_gate(self, layer: Gateable) -> HardConcreteGate:
        """A trained layer is disturbed least if its weakest components start lowest, and its scale is kept."""
        gate = HardConcreteGate(layer.components, self._config.initial_drop, self._config.temperature)
        norms = layer.component_norms()
        gate.logits[norms.argsort(stable=True).cpu()] = gate.logits.sort().values
        layer.fold(1 / gate.open_values().to(norms.device))
        self._random_gates.append(gate)
        return gate

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        return self._groups

    @property
    def _target(self) -> float:
        return self._config.sparsity * self._clock.progress(self._config.start, self._config.end)

    def penalty(self) -> Tensor | None:
        if self._clock.step < self._clock.steps(self._config.start):
            return None
        gap = self.sparsity_of(self.expected_live()) - self._target
        # Equal to the multipliers, with the opposite gradient, so that their optimizer ascends.
        linear, quadratic = 2 * self._multipliers.detach() - self._multipliers
        return linear * gap + self._config.stiffness * quadratic * gap**2

    @torch.no_grad()
    def after_step(self) -> None:
        """A gate that opened without bound would lose its gradient, and be too slow to shut when asked."""
        for gate in self._random_gates:
            gate.logits.clamp_(max=self._widest)

    @property
    def _reached(self) -> float:
        return float(self.sparsity_of(self.actual_live()))

    @property
    def settled(self) -> bool:
        return self._target == self._config.sparsity and abs(self._reached - self._target) <= _TOLERANCE

    @torch.no_grad()
    def finalize(self) -> None:
        if abs(self._reached - self._config.sparsity) <= _TOLERANCE:
            self.compact({name: gate.settled_values() for name, gate in self.gates.items()})
        else:
            self.compact(self._cut_at_target())

    def _cut_at_target(self) -> dict[str, Tensor]:
        gates = dict(zip(self.gates, self._random_gates, strict=True))
        logits = torch.cat([gate.logits for gate in gates.values()])
        costs = torch.cat(
            [torch.full_like(gate.logits, self.costs[name], dtype=torch.long) for name, gate in gates.items()]
        )
        order = logits.argsort(stable=True)
        live = torch.empty_like(logits, dtype=torch.bool)
        live[order] = costs[order].cumsum(0) - costs[order] >= round(self._config.sparsity * self.prunable)
        parts = live.split([len(gate.logits) for gate in gates.values()])
        return {
            name: gate.open_values() * part for (name, gate), part in zip(gates.items(), parts, strict=True)
        }

    def metrics(self) -> dict[str, float]:
        linear, quadratic = self._multipliers.tolist()
        return super().metrics() | {
            "target_sparsity": self._target,
            "lambda_1": linear,
            "lambda_2": self._config.stiffness * quadratic,
        }

    def state_dict(self) -> dict[str, Any]:
        return {"multipliers": self._multipliers.detach()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._multipliers.data.copy_(state["multipliers"])
