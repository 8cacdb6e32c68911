"""Gates, and the layers whose components they can switch off."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

_STRETCH = 0.1  # A hard concrete sample is stretched to (−0.1, 1.1), then clamped to [0, 1].
_NOISE_MARGIN = 1e-6
_EVALUATION_SHARPNESS = 0.8


class Gate(nn.Module, ABC):
    """Calling it gives one factor for each component."""

    logits: nn.Parameter

    @abstractmethod
    def settled_values(self) -> Tensor:
        """The factors outside training. A component is dead where its factor is 0."""

    def expected_live(self) -> Tensor:
        return self.settled_values().count_nonzero()

    def forward(self, redraw: bool = True) -> Tensor:
        """Without `redraw`, a random gate repeats its last draw, for a second use in one forward pass."""
        return self.settled_values()


def parameters_without_gates(model: nn.Module) -> dict[str, nn.Parameter]:
    gates = {module.logits for module in model.modules() if isinstance(module, Gate)}
    return {name: parameter for name, parameter in model.named_parameters() if parameter not in gates}


class PlainGate(Gate):
    """An ordinary trained vector."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.ones(size))

    def settled_values(self) -> Tensor:
        return self.logits


class HardConcreteGate(Gate):
    """Louizos et al., 2018: a random factor that is exactly 0 or 1 with a probability that has a gradient."""

    def __init__(self, size: int, initial_drop: float = 0.5, temperature: float = 1.0) -> None:
        super().__init__()
        self.temperature = temperature
        self.logits = nn.Parameter(math.log((1 - initial_drop) / initial_drop) + 0.01 * torch.randn(size))
        self.fixed: Tensor | None = None  # Once set, these are the factors, in training too.
        self._noise: Tensor | None = None

    def forward(self, redraw: bool = True) -> Tensor:
        if self.fixed is not None or not self.training:
            return self.settled_values()
        if redraw or self._noise is None:
            self._noise = torch.empty_like(self.logits).uniform_(_NOISE_MARGIN, 1 - _NOISE_MARGIN).logit()
        relaxed = torch.sigmoid((self._noise + self.logits) / self.temperature)
        return (relaxed * (1 + 2 * _STRETCH) - _STRETCH).clamp(0, 1)

    def expected_live(self) -> Tensor:
        if self.fixed is not None:
            return super().expected_live()
        return torch.sigmoid(self.logits + self.temperature * math.log((1 + _STRETCH) / _STRETCH)).sum()

    def open_values(self) -> Tensor:
        return torch.sigmoid(_EVALUATION_SHARPNESS * self.logits / self.temperature)

    def settled_values(self) -> Tensor:
        if self.fixed is not None:
            return self.fixed
        dead = round(len(self.logits) - float(self.expected_live().detach()))
        return self.open_values().index_fill(0, self.logits.argsort(stable=True)[:dead], 0)


class Gateable(nn.Module, ABC):
    """A layer made of like components, any of which can be dropped."""

    gate: Gate | None

    def __init__(self) -> None:
        super().__init__()
        self.register_module("gate", None)

    @abstractmethod
    def component_norms(self) -> Tensor:
        """How much each component can add to the output."""

    @abstractmethod
    def component_costs(self) -> dict[str, int]:
        """The parameters in one component, by the part that holds them: layers, embedding or output."""

    @abstractmethod
    def fold(self, factors: Tensor) -> None:
        """Multiply each component by its factor, and drop those whose factor is 0."""

    @property
    @abstractmethod
    def components(self) -> int: ...

    def gated(self, x: Tensor, redraw: bool = True) -> Tensor:
        return x if self.gate is None else x * self.gate(redraw).to(x.dtype)
