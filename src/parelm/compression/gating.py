"""What FLOP's two methods share: putting gates on layers, counting what is live, and compacting."""

from collections import Counter
from collections.abc import Callable
from typing import ClassVar, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from parelm.compression.base import Method, MethodConfig, Phase
from parelm.core.clock import Span
from parelm.core.config import Patterns
from parelm.core.errors import UserError
from parelm.core.patterns import matches, select
from parelm.layers.adaptive import Cluster
from parelm.layers.factorized import FactorizedLinear, SelectiveLinear, same_size_rank
from parelm.layers.gates import Gate, Gateable
from parelm.layers.linear import Linear
from parelm.models.structure import dense_parts
from parelm.models.weights import count_parameters, weights_of
from parelm.optim.config import OptimizerConfig
from parelm.optim.groups import ParameterGroup
from parelm.optim.schedules import ScheduleConfig

# PyTorch's own Transformer layers read their children's weights directly, so those cannot be replaced.
_READ_CHILDRENS_WEIGHTS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


class GatingConfig(MethodConfig):
    """By default every linear layer but the output head, and every projected cluster of an adaptive vocabulary."""

    phase: ClassVar[Phase] = Phase.RESTRUCTURE
    targets: Patterns | None = None  # Names of modules.
    exclude: Patterns = Field(default_factory=list)
    embeddings: bool = True
    factorize: bool = True  # Otherwise a whole matrix gets gates on its inputs.
    rank: PositiveInt | Literal["same_size", "full"] = "same_size"
    optimizer: OptimizerConfig = OptimizerConfig(kind="adam")
    schedule: ScheduleConfig = ScheduleConfig(kind="constant", warmup=0)

    def rehearse(self, model: nn.Module) -> None:
        self.prepare_layers(model, rehearsing=True)

    def prepare_layers(self, model: nn.Module, rehearsing: bool = False) -> dict[str, Gateable]:
        """Replace the chosen linear layers with ones that can take gates, keeping what they compute."""
        candidates = self._candidates(model)
        names = (
            list(candidates)
            if self.targets is None
            else select(candidates, self.targets, f"{self.kind}.targets")
        )
        select(candidates, self.exclude, f"{self.kind}.exclude")
        layers = {}
        for name in names:
            if not any(matches(name, pattern) for pattern in self.exclude):
                layers[name] = self._gateable(candidates[name], rehearsing).train(candidates[name].training)
                model.set_submodule(name, layers[name])
        if not layers:
            raise UserError(f"{self.kind} matches no layer of this model. Check its targets and exclude.")
        return layers

    def _candidates(self, model: nn.Module) -> dict[str, nn.Module]:
        tables = {weight.parameter for weight in weights_of(model).values() if weight.is_table}
        uses = Counter(each for _, each in model.named_parameters(remove_duplicate=False))
        found: dict[str, nn.Module] = {}

        def visit(parent: nn.Module, prefix: str) -> None:
            for name, module in (
                () if isinstance(parent, _READ_CHILDRENS_WEIGHTS) else parent.named_children()
            ):
                if isinstance(module, Gateable):
                    usable = not isinstance(module, Cluster) or (self.embeddings and module.widen is not None)
                    found.update({prefix + name: module} if usable and module.components else {})
                elif dense_parts(module) is None:
                    visit(module, f"{prefix}{name}.")
                elif (weight := module.get_parameter("weight")) not in tables and uses[weight] == 1:
                    found[prefix + name] = module

        visit(model, "")
        return found

    def _gateable(self, module: nn.Module, rehearsing: bool) -> Gateable:
        if isinstance(module, Gateable):
            return module
        dense = dense_parts(module)
        assert dense is not None
        matrix, bias = dense
        if not self.factorize:
            return SelectiveLinear(Linear.holding(matrix, bias))
        full = min(matrix.shape)
        rank = (
            same_size_rank(*matrix.shape)
            if self.rank == "same_size"
            else full
            if self.rank == "full"
            else min(self.rank, full)
        )
        if rehearsing:  # Only the shapes matter, and the decomposition is slow.
            return FactorizedLinear(Linear.holding(matrix[:rank]), Linear.holding(matrix[:, :rank], bias))
        return FactorizedLinear.from_matrix(matrix, bias, rank)

    def group(
        self,
        parameters: dict[str, nn.Parameter],
        optimizer: OptimizerConfig,
        rate: float,
        start: Span,
        width: int,
    ) -> ParameterGroup:
        """Never decayed or clipped. `rate` and `start` hold unless the optimizer and schedule give their own."""
        if optimizer.lr is None and self.schedule.kind != "noam":
            optimizer = optimizer.model_copy(update={"lr": rate})
        if optimizer.kind == "auto":
            optimizer = optimizer.model_copy(update={"kind": "adam"})
        schedule = self.schedule.model_copy(update={"start": self.schedule.start or start})
        return ParameterGroup(parameters, optimizer, schedule, width=width)


class Gating(Method):
    """Sparsity here is the share of the gated layers' parameters that is dead."""

    def __init__(self, config: GatingConfig, model: nn.Module, make_gate: Callable[[Gateable], Gate]) -> None:
        self.layers = config.prepare_layers(model)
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
            layer.fold(factors[name])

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
