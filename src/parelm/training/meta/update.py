"""Update rules that learn to adapt: MAML (Finn et al., 2017), its first-order form, Reptile (Nichol et al., 2018)."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from statistics import fmean
from typing import Any, TypeVar

import torch
from torch import Tensor

from parelm.compression.base import Method
from parelm.core.clock import Clock
from parelm.core.derivatives import keeping_activations, twice_differentiable
from parelm.data.batch import Batch
from parelm.layers.gates import parameters_without_gates
from parelm.models.base import LanguageModel
from parelm.models.record import record_of
from parelm.objectives.adversary import Adversary
from parelm.objectives.base import Objective
from parelm.optim.gradients import limit_gradients
from parelm.optim.groups import ParameterGroup
from parelm.optim.inner import InnerOptimizer, InnerOptimizerConfig
from parelm.training.distributed.base import Parallel, Whole
from parelm.training.meta.config import MetaConfig
from parelm.training.precision import Precision

T = TypeVar("T")
Weights = dict[str, Tensor]


class InnerLoop:
    """Runs a model with weights that stand in for its own, which never change."""

    def __init__(
        self, inner: InnerOptimizerConfig, model: LanguageModel, objective: Objective, precision: Precision
    ) -> None:
        self._inner, self.model, self.objective, self.precision = inner, model, objective, precision

    def start(self) -> tuple[Weights, InnerOptimizer]:
        named = parameters_without_gates(self.model).items()
        weights: Weights = {name: parameter for name, parameter in named if parameter.requires_grad}
        return weights, InnerOptimizer(self._inner)

    def using(self, weights: Weights, work: Callable[[], T]) -> T:
        named = {f"model.{name}": weight for name, weight in weights.items()}
        with keeping_activations():
            return torch.func.functional_call(Whole(self.model), named, (work,))

    def losses(self, weights: Weights, batch: Batch) -> dict[str, Tensor]:
        """`loss`, and the mean of each term."""
        batch = batch.to(self.model.device)
        with self.precision.autocast():
            terms = self.using(weights, lambda: self.objective(self.model, batch, None)).terms
        divisors = {name: term.total.detach() for name, term in terms.items()} | self.objective.counts(batch)
        means = {name: term.total / divisors[term.per].clamp_min(1) for name, term in terms.items()}
        weighted = [term.weight * means[name] for name, term in terms.items() if term.weight]
        return means | {"loss": torch.stack(weighted).sum()}

    def stepped(
        self, weights: Weights, optimizer: InnerOptimizer, gradients: Sequence[Tensor | None]
    ) -> Weights:
        """Pruned weights stay at 0."""
        masks = record_of(self.model).masks
        named = (
            (name, gradient)
            for name, gradient in zip(weights, gradients, strict=False)
            if gradient is not None
        )
        dense = {name: gradient.to_dense() for name, gradient in named}
        return optimizer.stepped(
            weights,
            {name: gradient * masks[name] if name in masks else gradient for name, gradient in dense.items()},
        )

    def adapted(self, batches: Iterable[Batch]) -> Weights:
        weights, optimizer = self.start()
        for batch in batches:
            gradients = torch.autograd.grad(
                self.losses(weights, batch)["loss"], list(weights.values()), allow_unused=True
            )
            weights = {
                name: weight.detach().requires_grad_()
                for name, weight in self.stepped(weights, optimizer, gradients).items()
            }
        return weights


class MetaLearning:
    """Every rule's gradient is a mean over tasks. The processes take the tasks in turns."""

    def __init__(
        self,
        config: MetaConfig,
        inner_loop: InnerLoop,
        methods: Method,
        parallel: Parallel,
        tasks: Sequence[str],
        clock: Clock,
    ) -> None:
        self._config, self._inner_loop, self._methods, self._parallel = config, inner_loop, methods, parallel
        self.adversary = (
            None if config.adversary is None else Adversary(config.adversary, inner_loop.model, tasks, clock)
        )
        groups = methods.parameter_groups() | inner_loop.objective.parameter_groups()
        brought = (parameter for group in groups.values() for parameter in group.parameters.values())
        self._trained = [
            parameter
            for parameter in dict.fromkeys([*inner_loop.model.parameters(), *brought])
            if parameter.requires_grad
        ]

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        return {} if self.adversary is None else {"discriminator": self.adversary.group}

    def __call__(self, batches: Sequence[Batch]) -> dict[str, Tensor]:
        """`loss` is that of each task's last batch, so after its adaptation."""
        group = self._parallel.group
        episodes = [list(own) for _, own in itertools.groupby(batches, lambda batch: batch.task_name)]
        # `autograd.grad` passes DDP by, so the gradients are averaged afterward.
        share = self._parallel.loss_scale / len(episodes)
        confusion = {} if self.adversary is None else self._confuse(self.adversary, episodes, share)
        with twice_differentiable() if self._config.kind == "maml" else nullcontext():
            logs = group.divided(lambda episode: self._learn_from(episode, share), episodes)
        values = _named_values([episode[0].task_name for episode in episodes], logs) | confusion
        if (penalty := self._methods.penalty()) is not None:
            penalty.backward()
            values["penalty"] = float(penalty.detach())
        self._parallel.reconcile()
        return {name: torch.tensor(value, device=self._trained[0].device) for name, value in values.items()}

    def _confuse(self, adversary: Adversary, episodes: list[list[Batch]], share: float) -> dict[str, float]:
        """At the shared weights. It comes before the rule, so that its gradient can be clipped alone."""

        def learn(batch: Batch) -> dict[str, float]:
            with self._inner_loop.precision.autocast():
                losses = adversary.losses(batch.to(self._inner_loop.model.device))
            (losses.pop("total") * share / adversary.config.batches).backward()
            return {name: float(loss.detach()) for name, loss in losses.items()}

        seen = [batch for episode in episodes for batch in episode[: adversary.config.batches]]
        logs = self._parallel.group.divided(learn, seen)
        means = {name: fmean(logged[name] for logged in logs) for name in logs[0]} | adversary.metrics()
        self._parallel.reconcile()  # The processes then hold one gradient, which a second averaging leaves alone.
        means["model_gradient_norm"] = float(limit_gradients(self._trained, adversary.config.model_clip))
        return {f"discriminator/{name}": value for name, value in means.items()}

    def _learn_from(self, episode: list[Batch], share: float) -> list[dict[str, float]]:
        kind, (weights, optimizer), logs = self._config.kind, self._inner_loop.start(), []
        learns_from_all = kind in ("reptile", "multitask")
        for number, batch in enumerate(episode, start=1):
            losses, last = self._inner_loop.losses(weights, batch), number == len(episode)
            logs.append({name: float(loss.detach()) for name, loss in losses.items()})
            adapts, teaches = not last and kind != "multitask", last or learns_from_all
            # Without a graph through its steps, an adapted weight passes its gradient back unchanged.
            inner, outer = list(weights.values()) * adapts, list(self._trained) * teaches
            gradients = torch.autograd.grad(
                losses["loss"], [*inner, *outer], create_graph=kind == "maml" and not last, allow_unused=True
            )
            scale = share / len(episode) if learns_from_all else share
            for parameter, gradient in zip(outer, gradients[len(inner) :], strict=True):
                if gradient is not None:
                    parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                    parameter.grad.add_(gradient, alpha=scale)
            if adapts:
                weights = self._inner_loop.stepped(weights, optimizer, gradients)
        return logs

    def forget(self) -> None:
        """No state is carried between episodes."""

    def state_dict(self) -> dict[str, Any]:
        return {} if self.adversary is None else self.adversary.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.adversary is not None:
            self.adversary.load_state_dict(state)


def _named_values(tasks: list[str | None], logs: list[list[dict[str, float]]]) -> dict[str, float]:
    """For each task and inner step, and as means over the tasks."""
    values: dict[str, float] = defaultdict(float)
    for task, steps in zip(tasks, logs, strict=True):
        for done, terms in enumerate(steps):
            values[f"inner_{done}/loss"] += terms["loss"] / len(tasks)
            values |= {f"task/{task}/inner_{done}/{name}": value for name, value in terms.items()}
        for name, value in steps[-1].items():
            values[name] += value / len(tasks)
    return values
