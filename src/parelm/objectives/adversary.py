"""A discriminator that tells tasks apart by a model's states, and the loss by which the model confuses it."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from parelm.core.clock import Clock
from parelm.core.config import Config, Size
from parelm.data.batch import IGNORED, Batch, real_tokens
from parelm.layers.linear import Linear
from parelm.models.base import LanguageModel, normalized
from parelm.optim.config import OptimizerConfig
from parelm.optim.groups import ParameterGroup
from parelm.optim.schedules import ScheduleConfig

_WINDOW = 3


class AdversaryConfig(Config):
    weight: NonNegativeFloat | Literal["ramp"] = 0.1
    """That of its loss on the model. `ramp` rises from 0 to 1 over the stage."""
    loss: Literal["uniform", "reversed"] = "uniform"
    """The KL divergence from a uniform guess, or gradient reversal."""
    batches: Size = 1
    """It sees the first so many of each task's episode."""
    every: PositiveInt = 5
    """Steps between the discriminator's own updates."""
    filters: Size = 128
    """Those of its convolution."""
    optimizer: OptimizerConfig = OptimizerConfig(kind="sgd", lr=0.01, nesterov=True, weight_decay=0)
    """The discriminator's."""
    clip: PositiveFloat | None = 5.0
    """The most that the norm of its own gradient may be."""
    clip_value: PositiveFloat | None = None
    """The most that each of its values may be."""
    model_clip: PositiveFloat | None = 5.0
    """The most that the norm of the gradient that it gives the model may be."""

    def weight_at(self, progress: float) -> float:
        """The schedule of `ramp` is Ganin and Lempitsky's (2015)."""
        return 2 / (1 + math.exp(-10 * progress)) - 1 if self.weight == "ramp" else self.weight


class Discriminator(nn.Module):
    """A convolution over the positions, its highest values, and a linear layer."""

    def __init__(self, width: int, filters: int, tasks: int) -> None:
        super().__init__()
        self.filters, self.tasks = Linear(_WINDOW * width, filters), Linear(filters, tasks)

    def forward(self, states: Tensor, real: Tensor) -> Tensor:
        padded = nn.functional.pad(states * real[..., None], (0, 0, _WINDOW // 2, _WINDOW // 2))
        features = self.filters(padded.unfold(1, _WINDOW, 1).flatten(2)).relu()
        return normalized(self.tasks((features * real[..., None]).amax(1)))


class Adversary:
    def __init__(
        self, config: AdversaryConfig, model: LanguageModel, tasks: Sequence[str], clock: Clock
    ) -> None:
        self.config, self._model, self._tasks, self._clock = config, model, list(tasks), clock
        self.discriminator = Discriminator(model.width, config.filters, len(tasks)).to(model.device)
        steady = ScheduleConfig(kind="constant", warmup=0)
        self.group = ParameterGroup(
            dict(self.discriminator.named_parameters()),
            config.optimizer,
            steady,
            config.clip,
            clip_value=config.clip_value,
        )

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """`total` is to be differentiated. Neither side's part of it has a gradient on the other's weights."""
        output = self._model.read(batch)
        states, batch = output.hidden, batch.repeated(output.samples)
        of_words = batch.words is not None and batch.distractors is None
        real = batch.targets != IGNORED if of_words else real_tokens(batch.inputs, batch.present)
        task = self._tasks.index(batch.task_name or "")
        frozen = {name: parameter.detach() for name, parameter in self.discriminator.named_parameters()}
        guesses = torch.func.functional_call(self.discriminator, frozen, (states, real))
        own_loss = -guesses[:, task].mean()
        confusion = (
            -guesses.mean() - math.log(len(self._tasks)) if self.config.loss == "uniform" else -own_loss
        )
        total = self.config.weight_at(self._clock.fraction) * confusion
        if self._clock.step % self.config.every == 0:
            total = total - self.discriminator(states.detach(), real)[:, task].mean()
        return {
            "total": total,
            "confusion": confusion,
            "loss": own_loss,
            "accuracy": (guesses.argmax(1) == task).float().mean(),
        }

    def metrics(self) -> dict[str, float]:
        norm = nn.utils.get_total_norm(parameter.detach() for parameter in self.discriminator.parameters())
        return {"weight": self.config.weight_at(self._clock.fraction), "weight_norm": float(norm)}

    def state_dict(self) -> dict[str, Any]:
        return dict(self.discriminator.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.discriminator.load_state_dict(state)
