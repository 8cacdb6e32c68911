"""Methods on any `nn.Module`, in the user's own training loop."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from parelm.compression.base import MethodConfig, MethodList, MethodSetting
from parelm.compression.stack import MethodStack
from parelm.core.clock import Clock
from parelm.core.config import Config, parse
from parelm.core.errors import UserError


class _Methods(Config):
    methods: MethodList


class Attachment:
    """Made by `parelm.attach`. Add `penalty()` to the loss, and call `step` in place of the optimizer's."""

    def __init__(
        self, model: nn.Module, methods: Sequence[dict[str, Any] | MethodConfig], clock: Clock
    ) -> None:
        self._model = model
        self._clock = clock
        self._stack = MethodStack(
            model, parse(_Methods, {"methods": methods}, "methods").methods, MethodSetting(clock)
        )
        self._groups = self._stack.parameter_groups()
        self._finalized = False

    def parameters(self) -> list[nn.Parameter]:
        """What your optimizer should train. Methods train their own parameters, such as gates."""
        theirs = {each for group in self._groups.values() for each in group.parameters.values()}
        return [each for each in self._model.parameters() if each not in theirs]

    def observe(self, hidden: Tensor, targets: Tensor) -> None:
        """Show the Hebbian update the states that the output layer read, and the tokens that came next."""
        self._stack.observe(hidden.detach(), targets)

    def penalty(self) -> Tensor | float:
        penalty = self._stack.penalty()
        return 0.0 if penalty is None else penalty

    def step(self, optimizer: torch.optim.Optimizer, clip: float | None = None) -> None:
        """Mask the gradients, clip their norm to `clip`, step, apply the methods, and clear the gradients."""
        if self._finalized:
            raise UserError("These methods are finalized. Call parelm.attach again to train on.")
        self._stack.mask_gradients()
        if clip is not None:
            nn.utils.clip_grad_norm_(self.parameters(), clip)
        self._stack.before_step()
        optimizer.step()
        optimizer.zero_grad()
        for group in self._groups.values():
            group.set_rate(self._clock)
            group.clip_gradients()
            group.step()
            group.zero_gradients()
        self._clock.advance()
        self._stack.after_step()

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
