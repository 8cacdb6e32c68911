"""How a stage meta-learns."""

from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from parelm.core.config import KindConfig, Size
from parelm.objectives.adversary import AdversaryConfig
from parelm.optim.inner import InnerOptimizerConfig


class MetaConfig(KindConfig):
    kind: Literal["maml", "first_order_maml", "reptile", "multitask"]
    """MAML (Finn et al., 2017), its first-order form, Reptile (Nichol et al., 2018), or plain multi-task
    training."""
    tasks: NonNegativeInt = 10
    """The tasks in a step. 0 is all."""
    batches: Size = 2
    """The batches of each task in a step. MAML adapts on all but the last."""
    inner: InnerOptimizerConfig = InnerOptimizerConfig()
    """The optimizer that adapts to a task, starting afresh each time."""
    adversary: AdversaryConfig | None = None
    """A discriminator that tells tasks apart by their hidden states, and that the model learns to confuse."""
    adaptation_steps: PositiveInt = 10
    """The inner steps on a held-out task, and in `adapt`."""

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
