"""The Hessian of a linear layer's squared error: the mean of x·xᵀ over its inputs."""

import copy
import functools
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from parelm.compression.calibration.error_feedback import energies
from parelm.compression.calibration.regression import Gram
from parelm.core.errors import RunError, UserError
from parelm.layers.linear import linear
from parelm.models.weights import Weight, dense_parts, is_experts

log = logging.getLogger(__name__)


class Statistics(NamedTuple):
    """For each layer of `Weight.as_stack`, a Hessian and the tokens that it is from."""

    weight: Weight
    hessians: Sequence[Tensor]
    tokens: Sequence[float]
    output_hessian: Tensor | None = None  # How errors in its outputs add up or cancel, if that is known.


# With fewer tokens for each input than this, error feedback fits the tokens and harms all others.
_FEWEST_TOKENS_PER_INPUT = 0.25
_MOST_UNSEEN_INPUTS = 1 << 14  # More than any convolution has, so they are experts in some other layout.


def has_hessian(weight: Weight) -> bool:
    return weight.parameter.ndim <= 2 or weight.is_experts or weight.inputs <= _MOST_UNSEEN_INPUTS


def require_finite(hessian: Tensor, weight: Weight) -> None:
    if not energies(hessian).isfinite().all():  # No other entry can be larger.
        raise RunError(f"The inputs of {weight.name} are not finite. Check the model with `parelm eval`.")


class Hessians:
    """Watches the linear layers and experts that hold some weights."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self._weights = {weight.parameter: weight for weight in weights}
        # By parameter and expert. A plain layer is its own expert 0.
        self._grams: dict[tuple[Tensor, int], Gram] = {}
        self._followers: set[tuple[Tensor, int]] = set()
        self._last: tuple[Tensor, Gram] | None = None

    def watching(self, root: nn.Module) -> ExitStack:
        hooks = ExitStack()
        for module in root.modules():
            if is_experts(module) and not self._weights.keys().isdisjoint(module.parameters()):
                hooks.enter_context(module.register_forward_pre_hook(self._see_experts, with_kwargs=True))
            elif (
                dense_parts(module) is not None
                and (parameter := module.get_parameter("weight")) in self._weights
            ):
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(self._see, parameter)))
        return hooks

    def _see(self, parameter: Tensor, _: nn.Module, arguments: tuple[Any, ...]) -> None:
        self.add(parameter, arguments[0])

    def _see_experts(self, experts: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """Each sees the tokens routed to it, which count by the share of its output that they take."""
        hidden, chosen, shares = (*arguments, *keywords.values())[:3]
        up = experts.gate_up_proj if experts.has_gate else experts.up_proj
        activation = experts._apply_gate if experts.has_gate else experts.act_fn
        for expert in chosen.unique().tolist():
            tokens, places = torch.where(chosen == expert)
            x, share = hidden[tokens], shares[tokens, places, None]
            self.add(up, x * share, expert)
            inner = activation(linear(x, up[expert]))
            self.add(experts.down_proj, inner * share, expert)

    def add(self, parameter: Tensor, inputs: Tensor, expert: int = 0) -> None:
        if parameter not in self._weights:
            return
        key = parameter, expert
        last = self._last[1] if self._last is not None and self._last[0] is inputs else None
        # Queries, keys and values read one tensor, and so share the sum of the first, for as long as they do.
        if key not in self._grams:
            self._grams[key] = last or Gram()
            self._followers |= {key} if last else set()
        if key in self._followers:
            if self._grams[key] is last:
                return
            self._grams[key] = copy.deepcopy(self._grams[key])
            self._followers.remove(key)
        self._grams[key].add(inputs.detach().flatten(0, -2))
        self._last = inputs, self._grams[key]

    def results(self) -> Iterator[Statistics]:
        self._last = None
        counts = {key: gram.tokens for key, gram in self._grams.items()}
        for parameter, weight in self._weights.items():
            if not has_hessian(weight):
                raise UserError(
                    f"How the model uses {weight.name} is not known, so it cannot be calibrated. Exclude it."
                )
            layers = len(parameter) if weight.is_experts else 1
            fewest = _FEWEST_TOKENS_PER_INPUT * weight.inputs if weight.is_experts else 1
            seen = [counts.get((parameter, expert), 0) >= fewest for expert in range(layers)]
            if weight.is_experts and not all(seen):
                log.info(
                    "%s: %d of %d experts saw too few tokens to calibrate on, and are compressed plainly",
                    weight.name,
                    seen.count(False),
                    layers,
                )
            # Where nothing was seen, as of an untied embedding, all inputs count alike and no error is fed back.
            identity = torch.eye(0 if all(seen) else weight.inputs, device=parameter.device)
            yield Statistics(
                weight,
                [self._mean(weight, expert) if seen[expert] else identity for expert in range(layers)],
                [counts[parameter, expert] if seen[expert] else math.inf for expert in range(layers)],
            )

    def _mean(self, weight: Weight, expert: int) -> Tensor:
        gram = self._grams.pop((weight.parameter, expert))
        # It is the caller's to change, so one that another layer still needs is copied.
        hessian = (
            gram.total() / gram.tokens if gram in self._grams.values() else gram.total().div_(gram.tokens)
        )
        require_finite(hessian, weight)
        return hessian
