"""Hogwild (Niu et al., 2011): each worker updates the same weights, in shared memory, with no lock."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from parelm.core.clock import Clock
from parelm.core.errors import RunError
from parelm.core.group import Group
from parelm.data.batch import Batch
from parelm.models.base import LanguageModel
from parelm.training.distributed.base import Parallel

T = TypeVar("T")

_STEPS_BETWEEN_MEETINGS = 32
_ALIGNMENT = 64
_MEMORY_FOLDER = Path("/dev/shm")


class Hogwild(Parallel):
    """In one step each worker makes an update of its own, from its rows, with its own optimizer state.

    Workers wait for each other only to validate, to save, and now and then to compare their watches.
    """

    shares_optimizers = False

    def __init__(self, model: LanguageModel, group: Group) -> None:
        super().__init__(model, group)
        self._measured = self._guessed = self._throughput = 0.0
        self._steps = 0

    @torch.no_grad()
    def connect(self, parameters: Sequence[nn.Parameter], decisions: Any = None) -> None:
        tensors = list(dict.fromkeys([*self.model.parameters(), *parameters, *self.model.buffers()]))
        sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
        path = self.group.on_rank_zero(lambda: _reserve(sum(sizes)))
        try:
            memory = torch.from_file(path, shared=True, size=sum(sizes), dtype=torch.uint8)
            for tensor, part in zip(tensors, memory.split(sizes), strict=True):
                shared = part[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                tensor.data = shared.copy_(tensor) if self.group.is_rank_zero else shared
            self.group.wait()
        finally:
            # The memory lasts as long as it is mapped, and no kill can leave it behind. Windows keeps the file.
            if self.group.is_rank_zero:
                with suppress(PermissionError):
                    Path(path).unlink()

    def counted(self, batch: Batch) -> Batch:
        return self.own(batch)

    @staticmethod
    def _meets_after(step: int) -> bool:
        """Often at first, while the pace is not yet known."""
        return step % _STEPS_BETWEEN_MEETINGS == 0 or step & (step - 1) == 0

    def seconds(self, measured: float, clock: Clock) -> float:
        if clock.time_limit is None:
            return measured
        self._measured, self._steps = self._measured + measured, self._steps + 1
        if not self._meets_after(clock.step + 1):
            self._guessed += self._throughput
            return self._throughput
        (longest,) = self.group.highest(self._measured)
        owed, self._throughput = longest - self._guessed, longest / self._steps
        self._measured, self._guessed, self._steps = 0.0, 0.0, 0
        return owed

    def anywhere(self, clock: Clock, *wishes: bool) -> list[bool]:
        return super().anywhere(clock, *wishes) if self._meets_after(clock.step) else [False] * len(wishes)

    def evaluated(self, work: Callable[[Group], T]) -> T:
        self.group.wait()
        return super().evaluated(work)

    def finished(self) -> LanguageModel:
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            tensor.data = tensor.data.clone()
        return self.model


def _reserve(size: int) -> str:
    """The file is filled now, because a full disk would later end a worker with a bus error."""
    for folder in (_MEMORY_FOLDER, None) if _MEMORY_FOLDER.is_dir() else (None,):
        try:
            with tempfile.NamedTemporaryFile(prefix="parelm-", dir=folder, delete=False) as file:
                try:
                    file.write(bytes(size))
                    file.flush()
                except OSError:
                    Path(file.name).unlink()
                    raise
                return file.name
        except OSError:
            continue
    raise RunError(
        f"There is no room for {size:,} bytes of shared weights. Make room in the temporary folder."
    )
