"""Holds the hidden states of all calibration batches, which can take far more room than a block does."""

import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

CACHED_ABOVE = 3e8  # Bytes.
_STREAMS = 5


def activation_bytes(tokens: int, width: int, widest: int) -> int:
    """The most that is held at once: some streams, and the inputs of the widest layer."""
    return 4 * tokens * (_STREAMS * width + widest)


@dataclass(frozen=True)
class ActivationCache:
    """With a folder, the tensors are mapped from nameless files there, which the system may page out."""

    folder: Path | None = None

    def keep(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return self.keep_each([tensor] for tensor in tensors)[0]

    def keep_each(self, batches: Iterable[Sequence[Tensor]]) -> list[list[Tensor]]:
        """From some tensors for each batch, to a list over the batches for each of them."""
        if self.folder is None:
            return [list(column) for column in zip(*batches, strict=True)]
        self.folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as opened:
            files: list[IO[bytes]] = []
            shapes = []
            for tensors in batches:
                files = files or [
                    opened.enter_context(tempfile.TemporaryFile(dir=self.folder)) for _ in tensors
                ]
                shapes.append([tensor.shape for tensor in tensors])
                for file, tensor in zip(files, tensors, strict=True):
                    file.write(tensor.float().contiguous().numpy().data)
            return list(map(_mapped, files, zip(*shapes, strict=True)))


def _mapped(file: IO[bytes], shapes: Sequence[torch.Size]) -> list[Tensor]:
    file.flush()
    parts = torch.from_numpy(np.memmap(file, np.float32)).split([shape.numel() for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
