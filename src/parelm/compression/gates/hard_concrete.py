"""FLOP (Wang et al., 2020): hard concrete gates, steered to a size by a Lagrangian."""

from typing import Any, Self

import torch
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor, nn

from parelm.compression.base import METHODS, MethodSetting
from parelm.compression.gates.base import Gating, GatingConfig
from parelm.core.clock import Clock, Span
from parelm.core.config import ProperFraction
from parelm.layers.gates import Gateable, HardConcreteGate
from parelm.optim.config import OptimizerConfig
from parelm.optim.groups import ParameterGroup
from parelm.optim.schedules import ScheduleConfig

# The default learning rates follow the gates' time to train, so that the gates can always travel as far.
_GATE_TRAVEL = 60.0
_HIGHEST_GATE_LR = 0.5
_MULTIPLIER_SPEEDUP = 10
_WIDEST_LOGIT = 4.6  # Odds of 100 to 1, the bound of Louizos et al.


@METHODS.register
class HardConcreteConfig(GatingConfig):
    kind: str = "hard_concrete"
    """FLOP's hard concrete gates (Louizos et al., 2018; Wang et al., 2020). An augmented Lagrangian drives the
    expected size to a target."""
    sparsity: ProperFraction
    """The share of the gated layers' parameters to remove."""
    start: Span = "10%"
    """When the target begins to rise. By default 10%, or 0 if only `end` is given or the model is trained."""
    end: Span = "60%"
    """When it reaches `sparsity`. By default 60%, or 30% on a trained model that is given no `start`."""
    fix: Span | None = None
    """From here the gates are fixed, and the model trains in its final shape. By default `end`, and never
    earlier."""
    floor: ProperFraction = 0.75
    """Each layer keeps at least this share of what equal pruning would leave it. With 0, a whole block can
    starve."""
    initial_drop: float = Field(0.001, gt=0, lt=1)
    """The probability that a gate is closed at the start."""
    temperature: PositiveFloat = 1.0
    """That of the hard concrete distribution."""
    multiplier_optimizer: OptimizerConfig = OptimizerConfig(kind="adam")
    """That of the Lagrangian's multipliers."""
    stiffness: PositiveFloat = 10.0
    """How much faster λ₂ rises than λ₁. At 1, as published, short runs overshoot."""
    schedule: ScheduleConfig = ScheduleConfig(kind="linear", warmup=0)
    """The schedule of both learning rates. The size oscillates around its target until they fall."""

    @model_validator(mode="before")
    @classmethod
    def _start_before_any_end(cls, values: Any) -> Any:
        return {"start": 0, **values} if isinstance(values, dict) and "end" in values else values

    def for_trained_model(self) -> Self:
        config = super().for_trained_model()
        return (
            config
            if "start" in self.model_fields_set
            else config.model_copy(update={"start": 0, "end": "30%"})
        )

    def timing(self, clock: Clock) -> tuple[int, int]:
        return clock.steps(self.start), max(clock.steps(self.end), clock.steps(self.fix or 0))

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
        start, fixed = config.timing(clock)
        lr = min(_HIGHEST_GATE_LR, _GATE_TRAVEL / max(1, fixed - start))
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
        if self.settled or self._clock.step < self._clock.steps(self._config.start):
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
            gate.logits[self._protected(gate)] = self._widest
        if self._clock.step >= self._config.timing(self._clock)[1]:
            self._fix()

    def _protected(self, gate: HardConcreteGate) -> Tensor:
        count = round(self._config.floor * (1 - self._config.sparsity) * len(gate.logits))
        return gate.logits.argsort(descending=True, stable=True)[:count]

    @property
    def settled(self) -> bool:
        return self._random_gates[0].fixed is not None

    def finalize(self) -> None:
        self._fix()
        self.compact({name: gate.settled_values() for name, gate in self.gates.items()})

    @torch.no_grad()
    def _fix(self) -> None:
        """The gates with the lowest logits close, until the target is met."""
        if self.settled:
            return
        gates = dict(zip(self.gates, self._random_gates, strict=True))
        logits = torch.cat([gate.logits for gate in gates.values()])
        costs = torch.cat(
            [torch.full_like(gate.logits, self.costs[name], dtype=torch.long) for name, gate in gates.items()]
        )
        order = logits.argsort(stable=True)
        live = torch.empty_like(logits, dtype=torch.bool)
        live[order] = costs[order].cumsum(0) - costs[order] >= round(self._config.sparsity * self.prunable)
        parts = live.split([len(gate.logits) for gate in gates.values()])
        for gate, part in zip(gates.values(), parts, strict=True):
            gate.fixed = gate.open_values() * part

    def metrics(self) -> dict[str, float]:
        linear, quadratic = self._multipliers.tolist()
        return super().metrics() | {
            "target_sparsity": self._target,
            "lambda_1": linear,
            "lambda_2": self._config.stiffness * quadratic,
        }

    def state_dict(self) -> dict[str, Any]:
        fixed = [gate.fixed for gate in self._random_gates] if self.settled else None
        return {"multipliers": self._multipliers.detach(), "fixed": fixed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._multipliers.data.copy_(state["multipliers"])
        fixed = state.get("fixed")  # Checkpoints from before 0.9 have none.
        for at, gate in enumerate(self._random_gates):
            gate.fixed = None if fixed is None else fixed[at].to(gate.logits.device)
