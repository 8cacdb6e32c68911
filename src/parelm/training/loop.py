"""The one training loop. It yields steps; logging, validation and saving consume them."""

import itertools
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from parelm.compression.base import Method
from parelm.core.clock import Clock, Span
from parelm.core.devices import random_state, restore_random_state
from parelm.core.errors import RunError
from parelm.core.sharding import assign
from parelm.data.streams import Stream
from parelm.models.base import LanguageModel
from parelm.models.blocks import depths_of
from parelm.models.record import tuning_of
from parelm.models.weights import weights_of
from parelm.objectives.base import Objective
from parelm.optim.groups import ParameterGroup
from parelm.training.config import TrainingConfig
from parelm.training.distributed.base import Parallel
from parelm.training.meta.update import InnerLoop, MetaLearning
from parelm.training.precision import Precision
from parelm.training.preconditioning import Preconditioner
from parelm.training.update import Backpropagation

log = logging.getLogger(__name__)

MOST_FAILED_STEPS = 5
DIVERGENCE_REMEDY = (
    "Lower optimizer.lr, lengthen schedule.warmup or set precision=fp32, in a new --out folder. To change a plan of "
    "shrink or distill, give its recipe.yaml to `parelm train`."
)


@dataclass(frozen=True)
class Step:
    values: dict[str, Tensor]  # Losses and gradient norms.
    tokens: int
    seconds: float
    skipped: bool


class Trainer:
    """The run state: all that a checkpoint holds."""

    def __init__(
        self,
        config: TrainingConfig,
        model: LanguageModel,
        objective: Objective,
        methods: Method,
        stream: Stream,
        clock: Clock,
        precision: Precision,
        trained: bool,
        parallel: Parallel | None = None,
        tasks: Sequence[str] = (),
    ) -> None:
        self.parallel = parallel or Parallel(model)
        self.model = model
        self.objective = objective
        self.methods = methods
        self.clock = clock
        self.precision = precision
        self.tokens = 0
        self.skipped_steps = 0
        self._stream = stream
        self.last_gradients: dict[str, Tensor] | None = None  # Set it to {} to have them kept, as clipped.
        self._batches_in_step = config.batches_in_step(len(tasks))
        self._failures_in_a_row = 0
        self._update: Backpropagation | MetaLearning
        if config.meta is None:
            self._update = Backpropagation(model, objective, methods, precision, self.parallel)
        else:
            inner_loop = InnerLoop(config.meta.inner, model, objective, precision)
            self._update = MetaLearning(config.meta, inner_loop, methods, self.parallel, tasks, clock)
        first_batches = map(stream.batch_at, itertools.count())
        self._preconditioner = Preconditioner(model, first_batches, config.precondition if clock.total else 0)
        brought = methods.parameter_groups() | objective.parameter_groups() | self._update.parameter_groups()
        self.groups = {
            "model": main_group(config, model, trained, brought, methods.late_starters()),
            **brought,
        }
        trained_here = [
            parameter for group in self.groups.values() for parameter in group.parameters.values()
        ]
        self.parallel.connect(trained_here, methods.state_dict())

    def steps(self) -> Iterator[Step]:
        device, counted_until = self.model.device, time.perf_counter()
        while not self.clock.finished:
            began = time.perf_counter()
            self.model.train()
            batches = [next(self._stream) for _ in range(self._batches_in_step)]
            values = self._update(batches)
            self.precision.unscale(
                optimizer for group in self.groups.values() for optimizer in group.optimizers
            )
            self._preconditioner.whiten_gradients()
            self.methods.mask_gradients()
            for name, group in self.groups.items():
                group.set_learning_rate(self.clock)
                values["gradient_norm" if name == "model" else f"{name}/gradient_norm"] = (
                    group.clip_gradients().to(device)
                )
            finite = bool(torch.stack(list(values.values())).isfinite().all())

            now = time.perf_counter()
            self.clock.advance(self.parallel.seconds(now - counted_until, self.clock))
            counted_until = now
            if finite:
                self._failures_in_a_row = 0
                self.methods.before_step()
                with self._preconditioner.whitening_updates():
                    for group in self.groups.values():
                        group.step()
                self.methods.after_step()
            else:
                self._skip(loss_is_finite=bool(values["loss"].isfinite()))
            if self.last_gradients is not None:
                named = self.model.named_parameters()
                self.last_gradients = {name: one.grad for name, one in named if one.grad is not None}
            for group in self.groups.values():
                group.zero_gradients()

            tokens = sum(batch.tokens for batch in batches)
            self.tokens += tokens
            yield Step(values, tokens, time.perf_counter() - began, skipped=not finite)

    def _skip(self, loss_is_finite: bool) -> None:
        self.skipped_steps += 1
        self.methods.skip_step()
        if loss_is_finite and self.precision.loss_scale > 1:
            return  # fp16 finds its loss scale by overflowing.
        self._update.forget()
        self._failures_in_a_row += 1
        log.warning("Step %d had a non-finite loss or gradient, so its update was skipped", self.clock.step)
        if self._failures_in_a_row >= min(MOST_FAILED_STEPS, max(2, self.clock.total)):
            raise RunError(
                f"Training diverged: {self._failures_in_a_row} steps in a row, up to step {self.clock.step}, "
                f"were not finite. {DIVERGENCE_REMEDY}"
            )

    def _parts(self) -> dict[str, Any]:
        return {
            "clock": self.clock,
            "stream": self._stream,
            "objective": self.objective,
            "update": self._update,
            "precision": self.precision,
            **{f"optimizer/{name}": group for name, group in self.groups.items()},
        }

    def weights_state(self) -> dict[str, Any]:
        """The model and what its methods hold of it, without what only training needs."""
        tensors = self.model.state_dict()
        named = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        distinct = named.keys() - tuning_of(self.model).frozen
        return {
            "model": {name: tensors[name] for name in tensors if name in distinct},
            "methods": self.methods.state_dict(),
        }

    def load_weights_state(self, state: dict[str, Any]) -> None:
        tensors = self.model.state_dict()
        for name in self.weights_state()["model"]:
            assign(tensors[name], state["model"][name])
        self.methods.load_state_dict(state["methods"])

    def state_dict(self) -> dict[str, Any]:
        counters = {"tokens": self.tokens, "skipped": self.skipped_steps, "failures": self._failures_in_a_row}
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        return {**self.weights_state(), **parts, **counters, "random": random_state(self.model.device)}

    def own_state(self) -> dict[str, Any]:
        """The part of `state_dict` in which processes differ."""
        state, names = self.state_dict(), ["random", "update", "objective"]
        if not self.parallel.shares_optimizers:
            names += ["precision", "skipped", "failures", *(f"optimizer/{name}" for name in self.groups)]
        return {name: state[name] for name in names}

    def regroup(self) -> None:
        """After loading what another number of processes saved, whose rows were dealt out in another way."""
        self._update.forget()
        torch.manual_seed(hash((torch.initial_seed(), self.clock.step, self.parallel.group.rank)) % (1 << 32))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self.load_weights_state(state)
        self.tokens, self.skipped_steps, self._failures_in_a_row = (
            state["tokens"],
            state["skipped"],
            state["failures"],
        )
        restore_random_state(state["random"], self.model.device)


def main_group(
    config: TrainingConfig,
    model: LanguageModel,
    trained: bool,
    others: dict[str, ParameterGroup],
    starts: dict[nn.Parameter, Span] | None = None,
) -> ParameterGroup:
    """The model's parameters that no other group has taken, so that none is stepped twice."""
    taken = {parameter for group in others.values() for parameter in group.parameters.values()}
    weights = weights_of(model)
    by_layer = config.optimizer.layer_decay < 1 or config.schedule.unfreeze is not None
    return ParameterGroup(
        {
            name: parameter
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and parameter not in taken
        },
        config.optimizer,
        config.schedule,
        config.clip,
        embeddings=[name for name, weight in weights.items() if weight.is_embedding],
        starts=starts,
        depths=depths_of(model) if by_layer else None,
        clip_value=config.clip_value,
        trained=trained,
        width=model.width,
    )
