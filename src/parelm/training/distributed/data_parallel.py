"""Processes that make each update together: DDP, and FSDP2 for a model that outgrows a device."""

import copy
import inspect
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch import distributed as dist

from parelm.core.errors import RunError
from parelm.core.group import ALONE, Group
from parelm.core.sharding import whole
from parelm.core.trees import map_tensors
from parelm.models.base import LanguageModel
from parelm.models.blocks import every_block
from parelm.models.record import record_of, tuning_of
from parelm.training.distributed.base import Parallel, Whole

T = TypeVar("T")


class _Synchronous(Parallel):
    def __init__(self, model: LanguageModel, group: Group) -> None:
        super().__init__(model, group)
        self.loss_scale = group.size
        self._others: list[nn.Parameter] = []
        self._buffers: list[Tensor] = []

    def connect(self, parameters: Sequence[nn.Parameter], decisions: Any = None) -> None:
        in_model, stored = set(self.model.parameters()), self.model.state_dict()
        self._others = [parameter for parameter in parameters if parameter not in in_model]
        self._buffers = [buffer for name, buffer in self.model.named_buffers() if name in stored]

    def reconcile(self) -> None:
        self._average_other_gradients()
        for buffer in self._buffers:  # Such as the ranges of activations, which each tracks on its own rows.
            _take_from_first(buffer)

    def totals(self, sums: dict[str, Tensor]) -> dict[str, Tensor]:
        stacked = torch.stack(list(sums.values()))
        dist.all_reduce(stacked)
        return dict(zip(sums, stacked, strict=True))

    def _average_other_gradients(self) -> None:
        """Those that no wrapper sees, as of what an objective or a method trains outside the model."""
        used = (
            self.group.highest(*(parameter.grad is not None for parameter in self._others))
            if self._others
            else []
        )
        for parameter, anywhere in zip(self._others, used, strict=True):
            if anywhere:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                dist.all_reduce(parameter.grad.div_(self.group.size))


class DDP(_Synchronous):
    """`may_skip` is whether a batch may leave parameters unused. Looking for those costs a message a step."""

    def __init__(self, model: LanguageModel, group: Group, may_skip: bool = True) -> None:
        super().__init__(model, group)
        self._may_skip = may_skip

    def connect(self, parameters: Sequence[nn.Parameter], decisions: Any = None) -> None:
        super().connect(parameters)
        # Each process has calibrated for itself, and a GPU's sums are not the same from run to run.
        outlines = self.group.gather(map_tensors(lambda tensor: tensor.shape, [decisions, list(parameters)]))
        if any(outline != outlines[0] for outline in outlines):
            raise RunError(
                "The processes chose unlike shapes or formats. Give that method a stage of 0 steps."
            )
        map_tensors(_take_from_first, decisions)
        self._wrap(parameters)

    def _wrap(self, parameters: Sequence[nn.Parameter]) -> None:
        whole_model = Whole(self.model)
        if self._may_skip:  # DDP warns if it looks for an unused parameter and finds none.
            whole_model.unused = nn.Parameter(parameters[0].new_zeros(1))
        wrap: Any = nn.parallel.DistributedDataParallel
        # The other name is deprecated.
        is_recent = "forward_sync_buffers" in inspect.signature(wrap).parameters
        unsynced = {"forward_sync_buffers" if is_recent else "broadcast_buffers": False}
        self._wrapped = wrap(whole_model, find_unused_parameters=self._may_skip, **unsynced)

    def differentiate(
        self, forward: Callable[[], Tensor], backward: Callable[[Tensor], None], last: bool
    ) -> None:
        with nullcontext() if last else self._wrapped.no_sync():
            backward(self._wrapped(forward))

    def evaluated(self, work: Callable[[Group], T]) -> T:
        frozen = tuning_of(self.model).frozen
        for name, parameter in self.model.named_parameters():
            if name not in frozen:  # What a method adds up on a GPU can let the copies drift.
                _take_from_first(parameter)
        return super().evaluated(work)


class ByTask(DDP):
    """For meta-learning, whose gradients do not come from a backward pass that DDP could watch."""

    def _wrap(self, parameters: Sequence[nn.Parameter]) -> None:
        self._others = list(parameters)
        for parameter in parameters:
            _take_from_first(parameter)


def _take_from_first(tensor: Tensor) -> None:
    values = tensor.detach().contiguous()
    dist.broadcast(values, 0)
    tensor.detach().copy_(values)


class FSDP(_Synchronous):
    """Each block is gathered only while it runs. Sharding replaces the parameters, so methods attach after it."""

    meets_in_each_pass = True

    def __init__(self, model: LanguageModel, group: Group, device: torch.device) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        super().__init__(model, group)
        self._plain = copy.deepcopy(model) if group.is_rank_zero else None
        # Our blocks also return their keys and values, which are views, and which nothing changes in place.
        warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDP(GatedMlp)?Block\) returned a view")
        mesh = init_device_mesh(device.type, (group.size,))
        for block in every_block(model):
            fully_shard(block, mesh=mesh)
        self._wrapped: Any = fully_shard(Whole(model), mesh=mesh)

    def differentiate(
        self, forward: Callable[[], Tensor], backward: Callable[[Tensor], None], last: bool
    ) -> None:
        backward(self._wrapped(forward))

    def evaluated(self, work: Callable[[Group], T]) -> T:
        """Every block's pass needs every process, so all score the same text."""
        results: list[T] = []
        with torch.no_grad():
            self._wrapped(lambda: results.append(work(ALONE)))
        self._wrapped.reshard()
        return results[0]

    @torch.no_grad()
    def finished(self) -> LanguageModel:
        for name, tensor in self.model.state_dict().items():
            values = whole(tensor)
            if self._plain is not None:
                self._plain.state_dict()[name].copy_(values)
        if self._plain is None:
            return self.model
        vars(record_of(self._plain)).update(vars(record_of(self.model)))
        return self._plain.eval()
