"""How a stage meta-learns."""

from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from parelm.core.config import KindConfig, Size
from parelm.objectives.adversary import AdversaryConfig
from parelm.optim.inner import InnerOptimizerConfig


class MetaConfig(KindConfig):
    kind: Literal["maml", "first_order_maml", "reptile", "multitask"]
    tasks: NonNegativeInt = 10  # In a step, or all if there are fewer. 0 is all.
    batches: Size = 2  # Of each task in a step.
    inner: InnerOptimizerConfig = InnerOptimizerConfig()
    adversary: AdversaryConfig | None = None
    adaptation_steps: PositiveInt = 10  # On a held-out task, with the inner optimizer.

    @model_validator(mode="after")
    def _check_batches(self) -> Self:
        if self.kind != "multitask" and self.batches < 2:
            raise ValueError(f"with one batch a task, {self.kind} would be multitask. Give it 2 or more")
        if self.adversary is not None and self.adversary.batches > self.batches:
            raise ValueError(
                f"the adversary cannot see more than an episode's {self.batches} batches. Lower its own"
            )
        return self

    def tasks_in_step(self, available: int) -> int:
        return min(available, self.tasks or available)
