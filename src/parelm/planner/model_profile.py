"""The original's size and pace, from which a plan's times are estimated."""

from dataclasses import dataclass

import torch

from parelm.models.base import LanguageModel
from parelm.models.task_model import TaskModel
from parelm.models.weights import weights_of
from parelm.planner.throughput import CHAT_TRAINING_PASSES, TRAINING_PASSES, Throughput, working_parameters

_TIMED_TOKENS = 256


@dataclass(frozen=True)
class ModelProfile:
    """What planning needs of the model, taken before sizing spoils its weights."""

    source: str
    parameters: int
    typical_weight: float
    context: int  # The tokens of a row: a window, or a typical example.
    device: torch.device
    throughput: Throughput
    cpu_throughput: Throughput
    is_task_model: bool
    reads_chats: bool = False
    reads_fresh_starts: bool = False  # Whether it reads a text well after the token that opens one.
    knows_text: bool = False  # Whether it has more to teach a specialist than the data has by itself.

    @property
    def training_passes(self) -> float:
        return CHAT_TRAINING_PASSES if self.reads_chats else TRAINING_PASSES

    @classmethod
    def measured(
        cls, source: str, model: LanguageModel, context: int, device: torch.device, reads_chats: bool = False
    ) -> "ModelProfile":
        matrices = [weight.matrix for weight in weights_of(model).values() if weight.parameter.ndim > 1]
        typical = torch.stack(
            [matrix.square().mean().sqrt() for matrix in matrices if matrix.numel()]
        ).median()
        is_task_model = isinstance(model, TaskModel)
        timed = (
            min(_TIMED_TOKENS, model.max_context or _TIMED_TOKENS)
            if is_task_model or reads_chats
            else context
        )
        cpu_throughput = Throughput.of(model, timed)
        throughput = cpu_throughput if device.type == "cpu" else Throughput.of(model.to(device), timed)
        return cls(
            source,
            working_parameters(model.cpu()),
            float(typical),
            context,
            device,
            throughput,
            cpu_throughput,
            is_task_model,
            reads_chats,
        )
