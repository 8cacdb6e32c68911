"""Methods on any `nn.Module`, in the user's own training loop."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from parelm.compression.base import MethodConfig, MethodList, MethodSetting
from parelm.compression.stack import (
    check_order,
    check_timing,
    phase_reached,
    preflight_methods,
    sharing_weights,
    start_methods,
)
from parelm.core.clock import Clock
from parelm.core.config import Config, parse
from parelm.core.errors import UserError
from parelm.core.trees import all_finite
from parelm.models.base import LanguageModel
from parelm.optim.gradients import limit_gradients


class _Methods(Config):
    methods: MethodList


class Attachment:
    """Made by `parelm.attach`. Add `penalty()` to the loss, and call `step` in place of the optimizer's."""

    def __init__(
        self, model: nn.Module, methods: Sequence[dict[str, Any] | MethodConfig], clock: Clock
    ) -> None:
        self._model = model
        self._clock = clock
        before = set(model.parameters())
        if any(parameter.is_floating_point() and parameter.dtype != torch.float32 for parameter in before):
            raise UserError(
                "Methods need float32 weights. Call model.float(), and use torch.autocast for speed."
            )
        configs = parse(_Methods, {"methods": methods}, "methods").methods
        # Of any other module there is no telling.
        if isinstance(model, LanguageModel) or getattr(model, "name_or_path", None):
            configs = [config.for_trained_model() for config in configs]
        check_timing(configs, clock)
        check_order(configs, phase_reached(model))
        preflight_methods(configs, sharing_weights(model))
        self._stack = start_methods(model, configs, MethodSetting(clock))
        self._groups = self._stack.parameter_groups()
        self._not_the_users = before - set(model.parameters())
        self._not_the_users |= {
            parameter for group in self._groups.values() for parameter in group.parameters.values()
        }
        self._finalized = False

    def parameters(self) -> list[nn.Parameter]:
        """What your optimizer should train. Methods train their own parameters, such as gates."""
        return [parameter for parameter in self._model.parameters() if parameter not in self._not_the_users]

    def observe(self, hidden: Tensor, targets: Tensor) -> None:
        """Show the Hebbian update the states that the output layer read, and the tokens that came next."""
        self._stack.observe(hidden.detach(), targets)

    def penalty(self) -> Tensor | float:
        penalty = self._stack.penalty()
        return 0.0 if penalty is None else penalty

    def step(
        self,
        optimizer: torch.optim.Optimizer,
        clip: float | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> bool:
        """Mask the gradients, clip their norm to `clip`, step, apply the methods, and clear the gradients.

        With a `scaler`, it is unscaled and updated here. Returns False if a non-finite gradient skipped the step.
        """
        self._check(optimizer)
        groups = self._groups.values()
        if scaler is not None and scaler.is_enabled():
            for scaled in (optimizer, *(own for group in groups for own in group.optimizers)):
                scaler.unscale_(scaled)
            scaler.update()
        self._stack.mask_gradients()
        norms = [limit_gradients(self.parameters(), clip)]
        for group in groups:
            group.set_learning_rate(self._clock)
            norms.append(group.clip_gradients())
        self._clock.advance()
        if finite := all_finite(norms):
            self._stack.before_step()
            optimizer.step()
            for group in groups:
                group.step()
            self._stack.after_step()
        else:
            self._stack.skip_step()
        optimizer.zero_grad()
        for group in groups:
            group.zero_gradients()
        return finite

    def _check(self, optimizer: torch.optim.Optimizer) -> None:
        if self._finalized:
            raise UserError("These methods are finalized. Call parelm.attach again to train on.")
        if any(
            parameter in self._not_the_users
            for group in optimizer.param_groups
            for parameter in group["params"]
        ):
            raise UserError(
                "The optimizer holds gates, or parameters of layers that a method has replaced. "
                "Make it after parelm.attach, from attached.parameters()."
            )

    def evaluating(self) -> AbstractContextManager[None]:
        return self._stack.evaluating()

    def metrics(self) -> dict[str, float]:
        return self._stack.metrics()

    def finalize(self) -> nn.Module:
        """Reach every method's goal, and leave the model with ordinary modules."""
        if not self._finalized:
            self._stack.finalize()
            self._finalized = True
        return self._model

    def state_dict(self) -> dict[str, Any]:
        """Save it beside the model's and the optimizer's, and load it after attaching again."""
        groups = {name: group.state_dict() for name, group in self._groups.items()}
        return {"clock": self._clock.state_dict(), "methods": self._stack.state_dict(), "groups": groups}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._clock.load_state_dict(state["clock"])
        self._stack.load_state_dict(state["methods"])
        for name, group in self._groups.items():
            group.load_state_dict(state["groups"][name])
