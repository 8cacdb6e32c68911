"""Finds the layers that can take gates, and puts them in a form that does."""

import logging
from collections import Counter
from typing import Literal, Self

from pydantic import Field, PositiveInt
from torch import nn

from parelm.compression.base import MethodConfig
from parelm.core.config import Patterns
from parelm.core.errors import UserError
from parelm.core.patterns import matches, select
from parelm.layers.adaptive import Cluster
from parelm.layers.factorized import FactorizedLinear, SelectiveLinear, same_size_rank
from parelm.layers.gates import Gateable
from parelm.layers.linear import Linear
from parelm.models.weights import dense_parts, weights_of

log = logging.getLogger(__name__)

_READ_CHILDRENS_WEIGHTS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


class GateTargetsConfig(MethodConfig):
    targets: Patterns | None = None
    """Patterns of modules. By default every linear layer but the output layer."""
    exclude: Patterns = Field(default_factory=list)
    """Patterns to skip."""
    embeddings: bool = True
    """Whether an adaptive vocabulary's projected clusters are gated."""
    factorize: bool = True
    """Whether a matrix becomes two factors with gates between. Otherwise its inputs are gated. By default true, and
    false on a trained model without `rank`."""
    rank: PositiveInt | Literal["same_size", "full"] = "same_size"
    """That of the factors. `same_size` keeps the number of parameters, and so halves a square matrix's rank."""

    def for_trained_model(self) -> Self:
        """Two factors of a matrix's own size hold half its rank, which would lose much before any gate closes."""
        if self.model_fields_set.isdisjoint(("factorize", "rank")):
            return self.model_copy(update={"factorize": False})
        return self

    def prepare_layers(self, model: nn.Module, in_preflight: bool = False) -> dict[str, Gateable]:
        """Replace the chosen linear layers with ones that can take gates, keeping what they compute."""
        candidates, passed_over = self._candidates(model)
        if passed_over and self.targets is None and not in_preflight:
            name, reason = next(iter(passed_over.items()))
            log.warning(
                "%s leaves %d layer(s) whole, such as %s, which %s", self.kind, len(passed_over), name, reason
            )
        names = select(candidates, self.targets, f"{self.kind}.targets") if self.targets else list(candidates)
        select(candidates, self.exclude, f"{self.kind}.exclude")
        layers = {}
        for name in names:
            if not any(matches(name, pattern) for pattern in self.exclude):
                layers[name] = self._gateable(candidates[name], in_preflight).train(candidates[name].training)
                model.set_submodule(name, layers[name])
        if not layers:
            raise UserError(f"{self.kind} matches no layer of this model. Check its targets and exclude.")
        return layers

    def _candidates(self, model: nn.Module) -> tuple[dict[str, nn.Module], dict[str, str]]:
        """The layers that can take gates, and for those that cannot, the reason."""
        embeddings = {weight.parameter for weight in weights_of(model).values() if weight.is_embedding}
        uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
        found: dict[str, nn.Module] = {}
        passed_over: dict[str, str] = {}

        def visit(module: nn.Module, name: str) -> None:
            if isinstance(module, _READ_CHILDRENS_WEIGHTS):
                passed_over[name] = "reads its layers' weights directly"
            elif isinstance(module, Gateable):
                usable = not isinstance(module, Cluster) or (self.embeddings and module.widen is not None)
                if usable and module.components:
                    found[name] = module
            elif dense_parts(module) is None:
                for child_name, child in module.named_children():
                    visit(child, f"{name}.{child_name}".lstrip("."))
            elif name and (weight := module.get_parameter("weight")) not in embeddings:
                if uses[weight] > 1 or not weight.requires_grad:
                    passed_over[name] = "is tied or frozen"
                elif isinstance(module, nn.Linear) and type(module).forward not in (
                    nn.Linear.forward,
                    Linear.forward,
                ):
                    passed_over[name] = "has a forward pass of its own"
                else:
                    found[name] = module

        visit(model, "")
        return found, passed_over

    def _gateable(self, module: nn.Module, in_preflight: bool) -> Gateable:
        if isinstance(module, Gateable):
            return module
        dense = dense_parts(module)
        assert dense is not None
        matrix, bias = dense
        if not self.factorize:
            return SelectiveLinear(Linear.holding(matrix, bias))
        rank = min(matrix.shape)
        if self.rank != "full":
            rank = same_size_rank(*matrix.shape) if self.rank == "same_size" else min(self.rank, rank)
        if in_preflight:  # Only the shapes matter, and the decomposition is slow.
            return FactorizedLinear(Linear.holding(matrix[:rank]), Linear.holding(matrix[:, :rank], bias))
        return FactorizedLinear.from_matrix(matrix, bias, rank)
